"""`find_cue`: the search from start to end."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_between, require_choice, require_count
from cuelab.core.types import Cue
from cuelab.engines import Engine
from cuelab.evaluation.options import Options
from cuelab.evaluation.scores import score
from cuelab.evaluation.setup import Setup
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
from cuelab.tasks import Task
from cuelab.text.escapes import pasteable

log = logging.getLogger(__name__)

_PUBLISHED_LIMIT = 16_384


def find_cue(
    engine: Engine,
    task: Task,
    cues: Sequence[str] = (),
    *,
    problems: int | None = None,
    rollouts: int = 16,
    nominees: int = 20,
    known: bool = True,
    select: Selection = "entropy",
    thorough: bool = False,
    exhaustive: bool = False,
    confirm_task: Task | None = None,
    confirm_size: int | None = None,
    min_gain: float = 0.1,
    **options: Any,
) -> Search:
    """Find the opening that helps a model most on a task, and test it on unseen problems.

    The candidates are `cues`, the beam's top `nominees` and, if `known`, the published cues. They
    race on at most `problems` (30) by `rollouts`; a `thorough` race drops them later, and an
    `exhaustive` one never. The winner then gets up to `confirm_size`
    rollouts (by default that product) against as many uncued ones, which ends early once a gain
    is shown or one of `min_gain` is ruled out. `options` are the fields of `Options`.
    """
    require_choice("--select", select, ("entropy", "accuracy"))
    require_count("--problems", problems, 2)
    require_count("--rollouts", rollouts, 2 if select == "entropy" else 1, 1024)
    require_count("--nominees", nominees, 0, 1000)
    require_count("--confirm-size", confirm_size, 2)
    require_between("--min-gain", min_gain, 0, 1, above=True)
    settings = Options(**options)
    effort: Effort = "exhaustive" if exhaustive else "thorough" if thorough else "usual"
    if select == "entropy" and not settings.temperature:
        raise CuelabError("At --temperature 0 every cue has entropy 0. Use --select accuracy.")
    setup = Setup(
        engine, [task, *([confirm_task] if confirm_task else [])], settings, _PUBLISHED_LIMIT
    )
    seen, held_out = split_problems(setup, problems)
    screening, prompter = seen[: problems or SCREENED], setup.prompter
    pairs = confirm_size or (problems or SCREENED) * rollouts
    looks = plan_looks(pairs, len(held_out), max(rollouts, 16) if settings.temperature else 1)
    given = [Entry(prompter.condition(c), "user") for c in listed(cues)]
    baseline, usual = Entry(prompter.condition(""), "none"), known_entries(setup) if known else []
    used = seen + held_out[: looks[-1].problems]
    two_tokens = Entry(prompter.condition(Cue("", (0, 0))), "beam")
    setup.check_room(used, [entry.condition for entry in (two_tokens, *given, *usual)])

    with setup.open("search", used) as sampler:
        run, by_text = sampler.run, dict[str, Entry]()
        run.update(selected_on=[problem.id for problem in seen])
        for entry in (
            baseline,
            *given,
            *beam_entries(sampler, seen[:NOMINATING], nominees),
            *usual,
        ):
            by_text.setdefault(entry.condition.cue.text, entry)
        entries = list(by_text.values())
        conditions = [entry.condition for entry in entries]
        if len(entries) == 1:
            raise CuelabError("There is no candidate to race. Give a --cue, or raise --nominees.")
        sampler.register(conditions)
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
        notes = limit_notes(candidates, setup.limit)
        notes += silence_notes(candidates) if exhaustive and select == "entropy" else []
        if arm is not None:
            winner = conditions[arm].cue
            log.info("Confirming %s on unseen problems.", pasteable(winner.text))
            outcome = confirm(partial(contest.measure_look, arm), looks, min_gain)
            uncued, cued = contest.confirmed
            scores = [
                score("", (), uncued),
                score(winner.text, winner.token_ids, cued, uncued, outcome.look.level),
            ]
            message = describe(winner.text, outcome, len(held_out), min_gain)
            if select == "entropy" and outcome.verdict != "helps":
                message += overlooked(candidates, winner.text)
            notes += pasting_notes(setup, seen[0], winner)
        notes += [
            n for e in given for n in prompter.cautions(seen[0], e.condition.cue) if n not in notes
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
            cue=winner.text if winner and outcome and outcome.verdict == "helps" else None,
            winner=winner.text if winner else None,
            winner_ids=list(winner.token_ids) if winner else None,
            gain=outcome.gain if outcome else None,
            interval=outcome.interval if outcome else None,
            problems_needed=outcome.problems_needed if outcome else None,
            confirmation=scores,
            candidates=candidates,
            model=setup.info.model,
            task=task.name,
            template=setup.template.name,
            max_tokens=setup.limit,
            select=select,
            notes=notes,
            generated_tokens=sampler.generated_tokens,
            sampling_seconds=sampler.sampling_seconds,
            run=str(run.path),
        )
        run.write_result(result.to_dict())
        return result
