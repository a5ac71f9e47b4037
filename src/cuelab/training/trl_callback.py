"""cuelab's measures inside TRL's GRPOTrainer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformers import TrainerCallback

from cuelab.engines import Engine
from cuelab.engines.embedded.engine import EmbeddedEngine
from cuelab.traces.messages import model_text, prompt_text
from cuelab.training.measures import cue_probabilities, flat, text_measures

_CACHE = 1.0  # GB, to score cues


class TrlCallback(TrainerCallback):
    """Give it to TRL both as a reward function, in place of `reward`, and as a callback.

    `solutions` are the worked examples' and `cues` are those to watch. A `cuelab.Reward` knows
    both.
    """

    def __init__(
        self, reward: Callable[..., Any], *, solutions: Sequence[str] = (), cues: Sequence[str] = ()
    ) -> None:
        known = getattr(reward, "settings", {})
        self._reward = reward
        self.__name__ = getattr(reward, "__name__", "reward")
        self._solutions = solutions or known.get("solutions", ())
        self._cues = cues or known.get("cues", ())
        self._engine: Engine | None = None

    def on_train_begin(self, *_: Any, model: Any, processing_class: Any, **__: Any) -> None:
        # Sharded weights cannot be run by one process alone.
        whole = all(type(p.data).__name__ == "Tensor" and p.numel() for p in model.parameters())
        if self._cues and whole:
            self._engine = EmbeddedEngine.from_model(model, processing_class, memory=_CACHE)

    def _watch(self, prompts: Sequence[Any], forced: Sequence[str]) -> dict[str, float]:
        if not self._engine:
            return {}
        tokenizer = self._engine.tokenizer
        bare = dict.fromkeys(
            tokenizer.encode_prompt(prompt.removesuffix(cue))
            if isinstance(prompt, str)
            else tokenizer.encode(tokenizer.render_chat(prompt))
            for prompt, cue in zip(prompts, forced, strict=True)
        )
        ids = list(map(tokenizer.encode_continuation, self._cues))
        found = cue_probabilities(self._engine, list(bare), ids).mean(0).tolist()
        return dict(zip(self._cues, found, strict=True))

    def __call__(self, **given: Any) -> Any:
        prompts = given["prompts"]
        rows: Sequence[Mapping[str, Any]] = given.get("extra_info") or [{}] * len(prompts)
        forced = [row.get("cue", "") for row in rows]
        measures = text_measures(
            forced,
            [model_text(completion) or "" for completion in given["completions"]],
            [
                row.get("problem") or prompt_text(p) or ""
                for row, p in zip(rows, prompts, strict=True)
            ],
            [len(ids) for ids in given["completion_ids"]],
            self._solutions,
        )
        measures["markers"] = {name: measures["markers"][name] for name in ("wait", "any")}
        # Every process must log the same names.
        measures["variety"] = measures["variety"] or 0.0
        for name, value in flat(
            measures | {"cue_probability": self._watch(prompts, forced)}
        ).items():
            given["log_metric"](f"cuelab/{name}", value)
        return self._reward(**given)
