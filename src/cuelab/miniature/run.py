"""`cuelab miniature`."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cuelab.core.identity import identity_of
from cuelab.core.settings import public
from cuelab.core.types import Result
from cuelab.corpus.edit import Edit
from cuelab.corpus.rewrite import edit_corpus
from cuelab.engines import load_engine
from cuelab.evaluation.evaluate import evaluate
from cuelab.evaluation.settings import RunSettings
from cuelab.io.files import PathLike
from cuelab.miniature import findings, world
from cuelab.studies.compare.run import compare
from cuelab.studies.counterfactual.run import counterfactual
from cuelab.studies.lineage.trace import trace_lineage
from cuelab.studies.priming.run import study_priming
from cuelab.studies.probe.result import NothingToProbe
from cuelab.studies.probe.run import probe
from cuelab.studies.search.find import find_cue
from cuelab.studies.study import Study
from cuelab.training.train import train

log = logging.getLogger(__name__)

CAVEAT = (
    "This is a miniature, not a replication: the corpus was built to contain these regularities. "
    "It shows that the instruments find them, and says nothing about large models."
)


@dataclass(frozen=True, slots=True)
class _Sizes:
    documents: int
    pretraining: int  # steps, and so are the next two
    midtraining: int
    grpo: int
    problems: int  # to test on


_FULL, _QUICK = _Sizes(50_000, 1200, 1000, 40, 500), _Sizes(5_000, 60, 20, 2, 24)
_ENGINE: dict[str, Any] = {"engine": "embedded", "dtype": "float32"}
_UNTEMPERED = {"temperature": 1.0, "top_p": 1.0}  # for training, and for rates of rare words
_NEXT_TOKEN = {
    "lora_rank": 0,
    "problems": 24,
    "warmup": 20,
    "decay": True,
    "max_tokens": 256,
    "batch_tokens": 4096,
}
_GRPO = _UNTEMPERED | {
    "lora_rank": 0,
    "problems": 16,
    "rollouts": 8,
    "lr": 1e-4,
    "batch_tokens": 4096,
}


@dataclass(frozen=True)
class Miniature(Result):
    seed: int
    quick: bool
    findings: list[findings.Finding]
    message: str
    run: str


def _study(folder: Path, sizes: _Sizes, seed: int) -> list[findings.Finding]:
    def step(what: str) -> None:
        log.info("\n%s", what)

    def options(name: str, **own: Any) -> dict[str, Any]:
        return {"template": "qa", "max_tokens": 64, "seed": seed, "out": folder / name} | own

    def grpo(model: str, name: str) -> str:
        own = options(name, **_GRPO, steps=sizes.grpo, watch=" Okay", test_problems=0)
        return train(model, seen, **_ENGINE, **own).adapter

    made = world.make_world(folder, sizes.documents, seed)
    seen, unseen = (
        world.task("training sums", 2000, held_out=False),
        world.task("sums", sizes.problems + 100, held_out=True),
    )

    step('1 of 7: pre-training, on the corpus without "Wait"')
    edit_corpus(made.corpus, folder / "without-wait.jsonl", Edit(remove="wait"), workers=1)
    schedule: dict[str, Any] = {**_NEXT_TOKEN, "steps": sizes.pretraining, "lr": 2e-3, "seed": seed}
    pretrained = train(
        made.model,
        corpus=folder / "without-wait.jsonl",
        **_ENGINE,
        out=folder / "pretraining",
        **schedule,
    ).adapter

    step('2 of 7: mid-training, on the whole corpus, and with "Okay" replaced by "Chicken"')
    edited = counterfactual(
        pretrained,
        made.corpus,
        unseen,
        Edit(replace="Okay=Chicken"),
        sentences=world.everyday(held_out=True),
        problems=sizes.problems,
        rollouts=2,
        steps=sizes.midtraining,
        lr=1e-3,
        documents=24,
        window=256,
        warmup=20,
        decay=True,
        batch_tokens=4096,
        **_ENGINE,
        **options("counterfactual"),
    )
    assert edited
    base = edited.arms[0].models[0]

    step("3 of 7: the search, which is told no cue")
    engine = load_engine(base, engine="embedded", dtype="float32")
    uncued = evaluate(engine, unseen, problems=sizes.problems, rollouts=4, **options("uncued"))
    search = find_cue(engine, unseen, known=False, select="accuracy", **options("search"))
    unlabelled = find_cue(engine, unseen, known=False, select="agreement", **options("unlabelled"))

    step("4 of 7: GRPO, and what it changed")
    tuned, tuned_without = grpo(base, "grpo"), grpo(pretrained, "grpo-without-wait")
    compared = compare(
        base,
        tuned,
        unseen,
        problems=sizes.problems,
        **_ENGINE,
        **options("compare"),
    )

    step('5 of 7: where "Wait" came from')
    shared: dict[str, Any] = _UNTEMPERED | {
        "problems": sizes.problems,
        "rollouts": 8,
        "occurrences": 200,
        **_ENGINE,
    }
    arrival = trace_lineage(
        {"pretrained": pretrained, "base": base, "rl": tuned},
        unseen,
        **shared,
        **options("lineage"),
    )
    without = trace_lineage(
        {"pretrained": pretrained, "rl": tuned_without},
        unseen,
        **shared,
        **options("lineage-without-wait"),
    )

    step("6 of 7: whether it follows errors")
    try:
        probed = probe(
            {"base": base},
            unseen,
            words="wait",
            continuation_tokens=32,
            **_ENGINE,
            **options("probe"),
        )
    except NothingToProbe as error:
        log.warning("%s", error)
        probed = None

    step("7 of 7: GRPO with and without a worked example")
    own = options(
        "priming",
        **_GRPO,
        steps=sizes.grpo,
        template=str(made.template),
        test_problems=sizes.problems,
    )
    primed = study_priming(
        base,
        replace(unseen, training=lambda: seen),
        ["zero-shot", str(made.example)],
        **_ENGINE,
        **own,
    )
    return [
        findings.cue_is_found(uncued, search, unlabelled),
        findings.cue_matches_rl(compared),
        findings.rl_changes_the_opening(compared),
        findings.the_edit_moves_the_cue(edited),
        findings.the_marker_comes_from_data(arrival, probed, without),
        findings.an_example_primes(primed),
    ]


@public()
def run_miniature(*, seed: int = 0, quick: bool = False, out: PathLike | None = None) -> Miniature:
    """Train a tiny model from scratch, and test six published findings on it, with no download.

    Args:
        seed: The seed of the corpus, the model's first weights and all sampling.
        quick: Run every step, but too briefly for the model to learn.
        out: The run's folder. The default is under ./runs.
    """
    identity = identity_of(seed=seed, quick=quick)
    study = Study("miniature", [f"seed{seed}"], RunSettings(out=out), identity, fixed=identity)
    with study.open():
        found = _study(study.folder, _QUICK if quick else _FULL, seed)
        sentences = [f"{sum(finding.holds for finding in found)} of {len(found)} findings hold."]
        if quick:
            sentences.append("This quick run trains too little for them to.")
        message = " ".join([*sentences, CAVEAT])
        return study.finish(
            Miniature(
                seed=seed, quick=quick, findings=found, message=message, run=str(study.folder)
            )
        )
