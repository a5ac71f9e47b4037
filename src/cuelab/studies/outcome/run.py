"""`cuelab outcome`: where in a response it is decided whether the answer will be right.

Keeping the start of a response and sampling the rest again leaves mean accuracy as it was, at any
length. So the study takes one right and one wrong response to the same problem, and follows the
gap between the accuracies after their prefixes. The gap is 0 when nothing is kept and 100 points
when all is, and it rises where the outcome is decided.

A quarter of the problems choose the lengths at which to measure. The others give the figures, so
a jump that was only noise in the first group is not reported.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Unpack

import numpy as np

from cuelab.core import stats
from cuelab.core.errors import CuelabError, require_count
from cuelab.core.settings import public
from cuelab.core.stats import Array
from cuelab.core.types import Cue, Problem
from cuelab.core.wording import counted
from cuelab.engines.load import EngineSettings, Model, open_model
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.sampler import Rollouts, Sampler
from cuelab.evaluation.scores import accuracies, scored_in_all
from cuelab.evaluation.settings import RunOptions, RunSettings
from cuelab.evaluation.tasks import TaskArgument, load_task
from cuelab.runs.log import Record
from cuelab.studies.branching import Start, go_on
from cuelab.studies.cue_effects.insert import GPU_LIMIT
from cuelab.studies.cue_effects.places import whole_characters
from cuelab.studies.outcome.refine import largest_rise, refine
from cuelab.studies.outcome.result import Jump, Kept, OutcomeMap, describe_map
from cuelab.studies.study import Study, subject

_SCOUT_EVERY = 4  # problems
_LEAST_MIXED = 4
_OFTEN_CUT_OFF = 0.2


@dataclass(frozen=True, slots=True, kw_only=True)
class _Pair:
    """A right and a wrong response to one problem."""

    problem: Problem
    right: Record
    wrong: Record


@dataclass(frozen=True, kw_only=True)
class _Resampled:
    """Each pair's rollouts at one length. `ended` is the share of responses that are shorter."""

    after_right: Rollouts
    after_wrong: Rollouts
    ended: float

    def gaps(self) -> Array:
        return accuracies(self.after_right) - accuracies(self.after_wrong)


@dataclass(frozen=True, kw_only=True)
class _Resampler:
    """`samples` are the indices of the continuations, which no first response has."""

    experiment: Experiment
    sampler: Sampler
    samples: range

    def _prefix(self, record: Record, length: int) -> Cue | None:
        """None if the response has ended by then, or has begun its stop string."""
        if record.tokens <= length:
            return None
        tokenizer = self.experiment.prompter.tokenizer
        rollout = self.sampler.run.read(record)
        ids = whole_characters(rollout.token_ids[:length], tokenizer)
        text = tokenizer.decode_continuation(ids)
        if len(text) > len(rollout.text):
            return None
        return Cue(text, ids)

    def at(self, length: int, pairs: Sequence[_Pair]) -> _Resampled:
        rows: list[list[Record]] = []
        starts = []
        continued = []  # the rows that are sampled again
        for pair in pairs:
            for record in (pair.right, pair.wrong):
                if prefix := self._prefix(record, length):
                    continued.append(len(rows))
                    for sample in self.samples:
                        starts.append(Start(pair.problem, prefix, sample, len(prefix.token_ids)))
                rows.append([record])

        self.sampler.progress.plan(f"Keeping {counted(length, 'token')}")
        records = [new for new in go_on(self.experiment, self.sampler, starts) if new is not None]
        assert len(records) == len(starts), "a response went on from each of these prefixes"
        size = len(self.samples)
        for index, row in enumerate(continued):
            rows[row] = records[index * size : (index + 1) * size]
        ended = 1 - len(continued) / len(rows)
        return _Resampled(after_right=rows[0::2], after_wrong=rows[1::2], ended=ended)


def _mixed_pairs(problems: Sequence[Problem], responses: Rollouts) -> list[_Pair]:
    """The first right and the first wrong response, for each problem that has both."""
    pairs = []
    for problem, records in zip(problems, responses, strict=True):
        right = [record for record in records if record.correct]
        wrong = [record for record in records if record.correct is False]
        if right and wrong:
            pairs.append(_Pair(problem=problem, right=right[0], wrong=wrong[0]))
    if len(pairs) < _LEAST_MIXED:
        raise CuelabError(
            f"Only {len(pairs)} of {counted(len(problems), 'problem')} got both a right and a "
            f"wrong response, and the map needs {_LEAST_MIXED}. Raise --problems or --rollouts."
        )
    return pairs


def _point(length: int, resampled: _Resampled) -> Kept:
    right, wrong = scored_in_all(
        accuracies(resampled.after_right), accuracies(resampled.after_wrong)
    )
    if not len(right):
        raise CuelabError(f"The grader scored no continuation of {counted(length, 'token')}.")
    return Kept(
        tokens=length,
        after_right=float(right.mean()),
        after_right_interval=stats.mean_interval(right),
        after_wrong=float(wrong.mean()),
        after_wrong_interval=stats.mean_interval(wrong),
        gap=float((right - wrong).mean()),
        gap_interval=stats.gain_interval(right, wrong),
        ended=resampled.ended,
    )


def _jump(start: int, end: int, resampled: dict[int, _Resampled]) -> Jump:
    before, after = scored_in_all(resampled[start].gaps(), resampled[end].gaps())
    return Jump(
        start=start,
        end=end,
        rise=float((after - before).mean()),
        interval=stats.gain_interval(after, before),
    )


def _cautions(pairs: Sequence[_Pair]) -> list[str]:
    cut_off = np.mean([pair.wrong.finish == "length" for pair in pairs])
    if cut_off < _OFTEN_CUT_OFF:
        return []
    return [
        f"{cut_off:.0%} of the wrong responses were cut off, so the map also shows where running "
        "out of tokens is decided. Raise --max-tokens to tell the two apart."
    ]


@public(RunSettings, EngineSettings)
def map_outcome(
    model: Model,
    task: TaskArgument,
    *,
    problems: int = 200,
    rollouts: int = 4,
    continuations: int = 4,
    opening_tokens: int = 2,
    points: int = 10,
    **options: Unpack[RunOptions],
) -> OutcomeMap:
    """Find where a response is won or lost, by keeping its start and sampling the rest again.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        task: A benchmark, word-problems, a file, hf:OWNER/NAME or module:Class.
        problems: Problems to try. Those that get both a right and a wrong response are used.
        rollouts: Responses to each problem, among which to find those two.
        continuations: Times that the rest of a response is sampled again, at each length.
        opening_tokens: The length of the opening, which is always measured.
        points: The most lengths at which to measure.
    """
    require_count("--problems", problems, least=_LEAST_MIXED)
    require_count("--rollouts", rollouts, least=2)
    require_count("--continuations", continuations, most=100_000)
    require_count("--opening-tokens", opening_tokens)
    require_count("--points", points, least=3, most=100)
    settings = RunSettings.take(options)
    if not settings.temperature:
        raise CuelabError("At --temperature 0 all responses to a problem are the same. Raise it.")
    loaded = load_task(task)
    loaded.require_labels("Mapping the outcome")
    engine = open_model(model, EngineSettings.take(options))
    study = Study("outcome", [loaded.name], settings, subject([engine], [loaded]))
    experiment = study.experiment("rollouts", engine, loaded, gpu_limit=GPU_LIMIT)
    chosen = experiment.unseen()[:problems]
    experiment.check_room(chosen, [experiment.baseline])

    with study.open() as run, experiment.open() as sampler:
        sampler.progress.plan("Sampling")
        pairs = _mixed_pairs(chosen, sampler.table(chosen, experiment.baseline, rollouts))
        scouts = pairs[::_SCOUT_EVERY]
        scored = [pair for index, pair in enumerate(pairs) if index % _SCOUT_EVERY]
        samples = range(rollouts, rollouts + continuations)
        resampler = _Resampler(experiment=experiment, sampler=sampler, samples=samples)

        def scouted_gap(length: int) -> float:
            if length == 0:  # Both sides then have the same continuations.
                return 0.0
            return float(np.nanmean(resampler.at(length, scouts).gaps()))

        longest = max(max(pair.right.tokens, pair.wrong.tokens) for pair in pairs)
        opening = min(opening_tokens, longest)
        scouted = refine(scouted_gap, sorted({0, opening, longest}), most=points)

        resampled = {length: resampler.at(length, scored) for length in scouted}
        found = {length: _point(length, own) for length, own in resampled.items()}
        jump = _jump(*largest_rise(scouted), resampled)
        for length, own in resampled.items():
            study.cite(f"{length} / right", own.after_right)
            study.cite(f"{length} / wrong", own.after_wrong)
        study.notes += _cautions(scored)
        run.write_table("points", map(asdict, found.values()))
        result = OutcomeMap(
            model=engine.info.model,
            task=loaded.name,
            problems=len(chosen),
            mixed=len(pairs),
            scored=len(scored),
            points=list(found.values()),
            opening=found[opening],
            jump=jump,
            message=describe_map(list(found.values()), found[opening], jump),
            notes=study.all_notes(experiment),
            generated_tokens=sampler.generated_tokens,
            run=str(study.folder),
        )
        return study.finish(result)
