"""`find_cue`: the search from start to end."""

import logging
from dataclasses import asdict
from functools import partial
from typing import Unpack

from cuelab.core.errors import CuelabError, require_between, require_choice, require_count
from cuelab.core.settings import public
from cuelab.engines.load import EngineSettings, Model, open_model
from cuelab.evaluation.evaluate import Cues, asked_conditions
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.scores import score
from cuelab.evaluation.settings import RunOptions, RunSettings
from cuelab.evaluation.tasks import TaskArgument, TaskLike, load_task
from cuelab.studies.search.confirm import confirm, plan_looks
from cuelab.studies.search.contest import Contest
from cuelab.studies.search.nominate import Entry, beam_entries, known_entries
from cuelab.studies.search.race import Effort, plan_rounds, race
from cuelab.studies.search.result import NO_WINNER, Search, describe
from cuelab.studies.search.review import (
    limit_notes,
    list_candidates,
    overlooked,
    pasting_notes,
    silence_notes,
)
from cuelab.studies.search.screen import Selection
from cuelab.studies.search.split import NOMINATING, SCREENED, split_problems
from cuelab.text.escapes import pasteable

log = logging.getLogger(__name__)

_PUBLISHED_LIMIT = 16_384


@public(RunSettings, EngineSettings)
def find_cue(
    model: Model,
    task: TaskArgument,
    cues: Cues = (),
    *,
    problems: int | None = None,
    rollouts: int = 16,
    nominees: int = 20,
    known: bool = True,
    select: Selection = "entropy",
    thorough: bool = False,
    exhaustive: bool = False,
    confirm_task: TaskLike | None = None,
    confirm_size: int | None = None,
    min_gain: float = 0.1,
    **options: Unpack[RunOptions],
) -> Search:
    r"""Find a model's cue, and confirm its gain on problems that the search never saw.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        task: A benchmark, word-problems, a file, hf:OWNER/NAME or module:Class.
        cues: A candidate of your own; \n is a newline. Repeatable.
        problems: Problems to race the candidates on (30).
        rollouts: The most rollouts of each candidate on each problem.
        nominees: How many of the model's own likely openings to race.
        known: Race the published cues too.
        select: By the agreement of answers, which needs no labels, or by accuracy.
        thorough: Keep close candidates in the race for longer, at about twice the cost.
        exhaustive: Run the published procedure: every candidate gets every rollout.
        confirm_task: Confirm on this task, not on the rest of --task.
        confirm_size: The most rollouts of the winner in the confirmation.
        min_gain: Stop confirming once a gain of this size is ruled out; 0.1 is ten points.
    """
    require_choice("--select", select, ("entropy", "accuracy"))
    require_count("--problems", problems, 2)
    require_count("--rollouts", rollouts, 2 if select == "entropy" else 1, 1024)
    require_count("--nominees", nominees, 0, 1000)
    require_count("--confirm-size", confirm_size, 2)
    require_between("--min-gain", min_gain, 0, 1, above=True)
    settings = RunSettings.take(options)
    tasks = [load_task(given) for given in (task, confirm_task) if given]
    tasks[0].require_labels("A search")
    effort: Effort = "exhaustive" if exhaustive else "thorough" if thorough else "usual"
    if select == "entropy" and not settings.temperature:
        raise CuelabError("At --temperature 0 every cue has entropy 0. Use --select accuracy.")
    engine = open_model(model, EngineSettings.take(options))
    experiment = Experiment("search", engine, tasks, settings, gpu_limit=_PUBLISHED_LIMIT)
    seen, held_out = split_problems(experiment, problems)
    screening, prompter = seen[: problems or SCREENED], experiment.prompter
    pairs = confirm_size or (problems or SCREENED) * rollouts
    looks = plan_looks(pairs, len(held_out), max(rollouts, 16) if settings.temperature else 1)
    given = [Entry(experiment.condition(c), "user") for c in asked_conditions(cues)]
    baseline, usual = Entry(experiment.baseline, "none"), known_entries(experiment) if known else []
    used = seen + held_out[: looks[-1].problems]
    two_tokens = Entry(experiment.condition(cue_ids=(0, 0)), "beam")
    experiment.check_room(used, [entry.condition for entry in (two_tokens, *given, *usual)])

    with experiment.open() as sampler:
        run, by_text = sampler.run, dict[str, Entry]()
        run.update(selected_on=[problem.fingerprint for problem in seen])
        for entry in (
            baseline,
            *given,
            *beam_entries(experiment, sampler, seen[:NOMINATING], nominees),
            *usual,
        ):
            by_text.setdefault(entry.condition.cue or "", entry)
        entries = list(by_text.values())
        conditions = [entry.condition for entry in entries]
        if len(entries) == 1:
            raise CuelabError("There is no candidate to race. Give a --cue, or raise --nominees.")
        rounds = plan_rounds(len(entries) - 1, len(screening), rollouts, effort)
        contest = Contest(
            sampler, conditions, screening, held_out, rounds, looks, adaptive=not exhaustive
        )
        arm, standings = race(contest.measure_round, rounds, select, published=exhaustive)
        run.write_table(
            "race", (asdict(s) | {"condition": conditions[s.arm].id} for s in standings)
        )
        candidates = list_candidates(entries, standings, contest, exhaustive)

        winner, outcome, scores, message = None, None, [], NO_WINNER
        notes = experiment.notes + limit_notes(candidates, experiment.limit)
        notes += silence_notes(candidates) if exhaustive and select == "entropy" else []
        if arm is not None:
            winner = conditions[arm]
            log.info("Confirming %s on unseen problems.", pasteable(winner.cue or ""))
            outcome = confirm(partial(contest.measure_look, arm), looks, min_gain)
            uncued, cued = contest.confirmed
            scores = [
                score(conditions[0], uncued),
                score(winner, cued, uncued, outcome.look.level),
            ]
            message = describe((winner.cue or ""), outcome, len(held_out), min_gain)
            if select == "entropy" and outcome.verdict != "helps":
                message += overlooked(candidates, (winner.cue or ""))
            notes += pasting_notes(experiment, seen[0], winner)
        notes += [
            n for e in given for n in prompter.cautions(seen[0], e.condition) if n not in notes
        ]
        run.write_table(
            "confirmation",
            (
                {"problem": row[0].problem, "rollouts": len(row)}
                for t in contest.confirmed[:1]
                for row in t
            ),
        )
        result = Search(
            verdict=outcome.verdict if outcome else "inconclusive",
            message=message,
            cue=(winner.cue or "") if winner and outcome and outcome.verdict == "helps" else None,
            winner=(winner.cue or "") if winner else None,
            winner_ids=list(winner.cue_ids or ()) if winner else None,
            gain=outcome.gain if outcome else None,
            interval=outcome.interval if outcome else None,
            problems_needed=outcome.problems_needed if outcome else None,
            confirmation=scores,
            candidates=candidates,
            model=experiment.info.model,
            task=tasks[0].name,
            kind=sampler.kind,
            template=experiment.baseline.loaded_template.name,
            max_tokens=experiment.limit,
            select=select,
            notes=notes,
            generated_tokens=sampler.generated_tokens,
            sampling_seconds=sampler.sampling_seconds,
            run=str(run.path),
        )
        run.write_result(result.to_dict())
        return result
