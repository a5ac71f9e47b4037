"""Everything that shapes a training run, and the published recipes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from cuelab.core.arguments import listed
from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError, require_between, require_choice, require_count
from cuelab.core.identity import Identity, identity_of
from cuelab.core.settings import Option, option_name, setting
from cuelab.core.types import Problem
from cuelab.core.user_code import code_digest, import_named, names_code
from cuelab.evaluation.condition_files import Conditions
from cuelab.evaluation.settings import RunOptions, RunSettings

STEPWISE = "Think the problem through step by step, and end with your final answer stated clearly."

RewardFunction = Callable[[Problem, str], float]

_CHOICES = {
    "cut_off": ("zero", "grade", "mask"),
    "scale": ("none", "group", "batch"),
    "normalise": ("tokens", "sequences", "constant", "none"),
}
_COUNTS = ("steps", "problems", "rollouts", "updates", "passes", "save_every", "batch_tokens")
_CUES = Option(cue=True)


@dataclass(frozen=True, kw_only=True)
class TrainSettings(RunSettings):
    """Prompt, sampling and training."""

    temperature: float = setting(
        1.0, "The sampling temperature. The loss uses the probabilities at the same temperature."
    )
    top_p: float = setting(
        1.0, "Must be 1, so that rollouts come from the distribution that is trained."
    )
    max_tokens: int | None = setting(
        None,
        "The length limit of a rollout. The default is 256 tokens on a CPU, and 1,024 on a GPU.",
    )
    instruction: str | None = setting(None, "A line to add after the problem.")
    ban: str | Sequence[str] = setting(
        (),
        "Words that rollouts may never hold, with commas between them, or `markers`. The loss "
        "uses the same mask.",
    )
    think_budget: int | None = setting(
        None, "Close the thinking after this many tokens. The forced tokens get no loss."
    )
    think_longer: int | None = setting(
        None, 'Replace the end of the thinking with "Wait", up to this often. It gets no loss.'
    )
    conditions: Conditions = setting(
        (),
        "A file of conditions to train under, such as a search's. Each problem gets one at random.",
        identity=False,
    )
    cue: str | Sequence[str] = setting(
        (),
        "An opening to force, which gets no loss. With several, each problem gets one at random.",
        option=_CUES,
    )
    cued_share: float = setting(1.0, "The share of problems that get a cue.")
    primed_share: float = setting(1.0, "The share of problems whose prompt has the examples.")
    steps: int | None = setting(
        None,
        "How many batches to train on. The default is 50, or one epoch with --sft or --corpus.",
        identity=False,
    )
    problems: int = setting(
        8, "The number of problems in a batch. With --sft or --corpus, of traces or documents."
    )
    rollouts: int = setting(8, "Rollouts of each problem: the size of a GRPO group.")
    lora_rank: int = setting(32, "The rank of the LoRA adapter. 0 trains all the weights.")
    lora_alpha: float | None = setting(
        None, "The LoRA update is scaled by this over the rank. The default is the rank."
    )
    lr: float = setting(1e-5, "AdamW's learning rate.")
    warmup: int = setting(0, "Steps over which the learning rate rises.")
    decay: bool = setting(
        False, "Let the learning rate fall linearly to 0. The run then cannot be lengthened."
    )
    max_grad_norm: float = setting(1.0, "Gradients are clipped to this norm. 0 turns clipping off.")
    reward: str | RewardFunction = setting(
        "task",
        "task (the grader's score), random (a coin toss, as a control), or file.py:function for "
        "your own function(problem, response).",
        identity=False,
    )
    wrong_reward: float = setting(0.0, "The reward for an answer that is well formed but wrong.")
    cut_off: Literal["zero", "grade", "mask"] | None = setting(
        None,
        "What a rollout gets if it reaches the length limit. zero gives it reward 0, grade scores "
        "it as if it had ended, and mask gives it reward 0 and no loss. The default is zero, or "
        "grade with your own reward.",
    )
    scale: Literal["none", "group", "batch"] = setting(
        "none",
        "The standard deviation that advantages are divided by: none (Dr. GRPO), the group's "
        "(GRPO), or the batch's.",
    )
    normalise: Literal["tokens", "sequences", "constant", "none"] = setting(
        "tokens",
        "What the summed loss is divided by: the batch's tokens (DAPO), each sequence's length "
        "(GRPO), a constant, which is the length limit (Dr. GRPO), or none.",
    )
    kl: float = setting(
        0.0,
        "The weight (beta) of a KL penalty towards the reference policy, which is the model at "
        "the start.",
    )
    updates: int = setting(1, "Split each batch into this many optimiser steps.")
    passes: int = setting(1, "The number of PPO epochs over each batch.")
    clip: float = setting(0.2, "The lower PPO clip range.")
    clip_high: float | None = setting(
        None, "The upper PPO clip range (DAPO's clip-higher). The default is --clip."
    )
    test_problems: int | None = setting(
        None,
        "How many problems to hold out, and score before and after training. The default is a "
        "tenth of the task, and at most 100.",
    )
    watch: str | Sequence[str] = setting(
        (),
        "A cue whose probability is logged at each step, without being forced. Repeatable.",
        identity=False,
        option=_CUES,
    )
    save_every: int | None = setting(
        None,
        "Keep a checkpoint every so many steps. One to resume from is always kept.",
        identity=False,
    )
    batch_tokens: int | None = setting(
        None,
        "Tokens in one forward pass, which does not change the update (what fits, up to 1,024 on a "
        "CPU and else 8,192).",
        identity=False,
    )
    gradient_checkpointing: bool = setting(
        False,
        "Recompute activations in the backward pass, even if memory allows keeping them.",
        identity=False,
    )
    log_with: str | Sequence[str] = setting(
        (), "Also log each step to tensorboard or wandb. Repeatable.", identity=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("cue", "ban", "watch", "log_with"):
            object.__setattr__(self, name, tuple(listed(getattr(self, name))))
        if isinstance(self.reward, str) and not names_code(self.reward):
            require_choice("--reward", self.reward, ("task", "random", "file.py:function"))
        if self.cut_off is None:
            is_built_in = self.reward in ("task", "random")
            object.__setattr__(self, "cut_off", "zero" if is_built_in else "grade")

        for name, choices in _CHOICES.items():
            require_choice(option_name(name), getattr(self, name), choices)
        for name in _COUNTS:
            require_count(option_name(name), getattr(self, name))
        for name in ("lora_rank", "warmup", "test_problems"):
            require_count(option_name(name), getattr(self, name), 0, 10**5)
        for name in ("cued_share", "primed_share", "lr", "wrong_reward", "clip"):
            require_between(option_name(name), getattr(self, name), 0, 1)
        for name in ("lora_alpha", "max_grad_norm", "kl", "clip_high"):
            require_between(option_name(name), getattr(self, name) or 0, 0, 10**4)
        for tracker in self.log_with:
            require_choice("--log-with", tracker, ("tensorboard", "wandb"))
        if self.top_p != 1 or not self.temperature:
            raise CuelabError(
                "Training needs --top-p 1 and a --temperature above 0. Otherwise the rollouts "
                "would not come from the distribution whose gradient is taken."
            )
        if self.updates > self.problems:
            raise CuelabError("--updates cannot exceed --problems: a group is never split.")

    @property
    def prompt(self) -> Condition:
        return replace(
            super().prompt,
            instruction=self.instruction,
            ban=tuple(self.ban) or None,
            think_budget=self.think_budget,
            think_longer=self.think_longer,
        )

    @property
    def run_settings(self) -> RunSettings:
        """For sampling a trained model as training did."""
        return RunSettings.take(vars(self))

    def reward_function(self) -> RewardFunction | None:
        """The user's own, if there is one."""
        if self.reward in ("task", "random"):
            return None
        function = self.reward
        if isinstance(function, str):
            function = import_named(function, "the reward")
        try:
            inspect.signature(function).bind(None, None)
        except TypeError as error:
            raise CuelabError(
                "A reward is a function of two arguments: the cuelab.Problem, and the response's "
                "text. It returns a number."
            ) from error
        return function

    def training_identity(self) -> Identity:
        """What must stay the same for a run to go on, beside its model, task and prompt."""
        function = self.reward_function()
        reward = f"function {code_digest(function)}" if function else self.reward
        shared = [entry.name for entry in fields(RunSettings)]
        in_the_prompt = ["instruction", "ban", "think_budget", "think_longer"]
        return identity_of(self, without=[*shared, *in_the_prompt], reward=reward)


class TrainOptions(RunOptions, total=False):
    """The fields of `TrainSettings` and `EngineSettings`, as keyword arguments."""

    instruction: str | None
    ban: str | Sequence[str]
    think_budget: int | None
    think_longer: int | None
    conditions: Conditions
    cue: str | Sequence[str]
    cued_share: float
    primed_share: float
    steps: int | None
    problems: int
    rollouts: int
    lora_rank: int
    lora_alpha: float | None
    lr: float
    warmup: int
    decay: bool
    max_grad_norm: float
    reward: str | RewardFunction
    wrong_reward: float
    cut_off: Literal["zero", "grade", "mask"] | None
    scale: Literal["none", "group", "batch"]
    normalise: Literal["tokens", "sequences", "constant", "none"]
    kl: float
    updates: int
    passes: int
    clip: float
    clip_high: float | None
    test_problems: int | None
    watch: str | Sequence[str]
    save_every: int | None
    batch_tokens: int | None
    gradient_checkpointing: bool
    log_with: str | Sequence[str]


Preset = Literal["cues", "priming", "random-rewards"]
PRESETS: dict[str, TrainOptions] = {
    "cues": TrainOptions(
        template="rlzero",
        join="text",
        max_tokens=4096,
        cut_off="zero",
        steps=300,
        problems=32,
        rollouts=16,
        clip_high=0.28,
        lora_rank=64,
        lora_alpha=128.0,
        lr=1e-5,
        warmup=5,
    ),
    "priming": TrainOptions(
        template="chat",
        system=STEPWISE,
        max_tokens=1024,
        cut_off="grade",
        steps=256,
        problems=64,
        rollouts=8,
        wrong_reward=0.05,
        lora_rank=32,
        lr=1e-5,
        normalise="none",
        max_grad_norm=0.0,
    ),
    "random-rewards": TrainOptions(
        reward="random",
        max_tokens=3072,
        problems=64,
        rollouts=16,
        updates=8,
        scale="group",
        clip=0.2,
        lora_rank=0,
        lr=5e-7,
    ),
}


def make_recipe(preset: str | None, options: Mapping[str, Any]) -> TrainSettings:
    """The options override the preset's."""
    if preset is None:
        return TrainSettings.take(options)
    require_choice("--preset", preset, PRESETS)
    return TrainSettings.take({**PRESETS[preset], **options})
