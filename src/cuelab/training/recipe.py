"""Everything that shapes a training run, and the published recipes."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_type_hints

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_between, require_choice, require_count
from cuelab.evaluation.options import Options

STEPWISE = "Think the problem through step by step, and end with your final answer stated clearly."


@dataclass(frozen=True, kw_only=True)
class Recipe(Options):
    temperature: float = 1.0
    """Of sampling, and of the probabilities that are trained."""
    top_p: float = 1.0
    """Training needs 1."""
    max_tokens: int | None = None
    """Most tokens in a rollout (256 on a CPU, else 1,024)."""
    cue: Sequence[str] = ()
    """An opening to force, which gets no loss. With several, each problem gets one at random."""
    cued_share: float = 1.0
    """The share of problems that get a cue."""
    primed_share: float = 1.0
    """The share of problems whose prompt has the examples."""
    steps: int | None = None
    """Batches to train on (50; with --sft or --corpus, one pass)."""
    problems: int = 8
    """Problems in a step, or else traces or documents."""
    rollouts: int = 8
    """Rollouts of each problem: the size of a group."""
    lora_rank: int = 32
    """0 trains all the weights."""
    lora_alpha: float | None = None
    """The update is scaled by this over the rank. The default is the rank."""
    lr: float = 1e-5
    """AdamW's learning rate."""
    warmup: int = 0
    """Steps over which the learning rate rises."""
    decay: bool = False
    """Let the learning rate fall in a straight line to 0. The run then cannot be lengthened."""
    max_grad_norm: float = 1.0
    """Gradients are clipped to this norm; 0 leaves them."""
    reward: Literal["task", "random"] = "task"
    """1 for a right answer, or a coin toss as a control."""
    wrong_reward: float = 0.0
    """For an answer that is well formed but wrong."""
    cut_off: Literal["zero", "grade", "mask"] = "zero"
    """A rollout at the cap scores 0, is graded as if it had ended, or scores 0 and gets no loss."""
    scale: Literal["none", "group", "batch"] = "none"
    """Divide advantages by nothing, or by the spread of the group's or the batch's rewards."""
    normalise: Literal["tokens", "sequences", "constant", "none"] = "tokens"
    """Divide the loss by all the tokens (DAPO), each rollout's (GRPO), or the cap (Dr. GRPO)."""
    kl: float = 0.0
    """The weight of a KL penalty towards the weights at the start."""
    updates: int = 1
    """Split each batch into this many updates."""
    passes: int = 1
    """Go over each batch this many times."""
    clip: float = 0.2
    """How far below 1 a token's probability ratio may go, over a batch's updates."""
    clip_high: float | None = None
    """How far above 1. The default is --clip."""
    test_problems: int | None = None
    """Problems held out, and scored before and after (a tenth of the task, at most 100)."""
    watch: Sequence[str] = ()
    """A cue whose probability to log, beside those that are forced. Repeatable."""
    save_every: int | None = None
    """Keep a checkpoint every so many steps. One to resume from is always kept."""
    batch_tokens: int | None = None
    """Tokens in one forward pass (1,024 on a CPU, else 8,192). It does not change the update."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    log_with: Sequence[str] = ()
    """tensorboard or wandb. Repeatable."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("cue", "watch", "log_with", "example"):
            value = getattr(self, name)
            object.__setattr__(self, name, tuple(listed(value)))
        hints = get_type_hints(Recipe)
        for name in ("reward", "cut_off", "scale", "normalise"):
            require_choice(_option(name), getattr(self, name), get_args(hints[name]))
        for name in (
            "steps",
            "problems",
            "rollouts",
            "updates",
            "passes",
            "save_every",
            "batch_tokens",
        ):
            require_count(_option(name), getattr(self, name))
        for name in ("lora_rank", "warmup", "test_problems"):
            require_count(_option(name), getattr(self, name), 0, 10**5)
        for name in ("cued_share", "primed_share", "lr", "wrong_reward", "clip"):
            require_between(_option(name), getattr(self, name), 0, 1)
        for name in ("lora_alpha", "max_grad_norm", "kl", "clip_high"):
            require_between(_option(name), getattr(self, name) or 0, 0, 10**4)
        for tracker in self.log_with:
            require_choice("--log-with", tracker, ("tensorboard", "wandb"))
        if self.top_p != 1 or not self.temperature:
            raise CuelabError(
                "Training needs --top-p 1 and a --temperature above 0. Otherwise the rollouts "
                "would not come from the distribution whose gradient is taken."
            )
        if self.updates > self.problems:
            raise CuelabError("--updates cannot exceed --problems: a group is never split.")

    def prompt_options(self, **changes: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Options)} | changes

    def identity(self) -> dict[str, Any]:
        """What must stay the same, beside the prompt, for a run to go on."""
        free = {*self.prompt_options(), "steps", "save_every", "batch_tokens", "watch", "log_with"}
        return {k: v for k, v in vars(self).items() if k not in {*free, "gradient_checkpointing"}}


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")


PRESETS: dict[str, dict[str, Any]] = {
    "cues": {
        **{"template": "rlzero", "join": "text", "max_tokens": 4096, "cut_off": "zero"},
        **{"steps": 300, "problems": 32, "rollouts": 16, "clip_high": 0.28},
        **{"lora_rank": 64, "lora_alpha": 128.0, "lr": 1e-5, "warmup": 5},
    },
    "priming": {
        **{"template": "chat", "system": STEPWISE, "max_tokens": 1024, "cut_off": "grade"},
        **{"steps": 256, "problems": 64, "rollouts": 8, "wrong_reward": 0.05},
        **{"lora_rank": 32, "lr": 1e-5, "normalise": "none", "max_grad_norm": 0.0},
    },
    "random-rewards": {
        **{"reward": "random", "max_tokens": 3072, "problems": 64, "rollouts": 16},
        **{"updates": 8, "scale": "group", "clip": 0.2, "lora_rank": 0, "lr": 5e-7},
    },
}


def make_recipe(preset: str | None, settings: dict[str, Any]) -> Recipe:
    if preset:
        require_choice("--preset", preset, PRESETS)
    return Recipe(**(PRESETS[preset] if preset else {}) | settings)
