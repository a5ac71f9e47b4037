"""The most rollouts that a search can take, which is known before it samples any."""

from cuelab.studies.search import pilot, shorter
from cuelab.studies.search.confirm import Size
from cuelab.studies.search.race import default_rules
from cuelab.studies.search.saving import Saving
from cuelab.studies.search.settings import SCREENED, SearchSettings, Selection
from cuelab.studies.search.stages import GROWTH_BUDGET, MOST_GROWTH


def most_for_choosing(
    settings: SearchSettings, select: Selection, *, listed: int, problems: int
) -> int:
    """`listed` is the most candidates in a stage, apart from the model's own openings."""
    if settings.budget is not None:
        return settings.budget
    if settings.is_for_shorter:
        rules = default_rules(
            1 + listed * len(settings.vary) + min(shorter.OWN_CUES, settings.nominees),
            select,
            problems=problems,
            rollouts=settings.rollouts,
            thorough=settings.thorough,
            saving=Saving(max_loss=settings.max_loss, confirming=settings.confirming),
        )
        return pilot.USUAL_SIZE + rules.most
    total = 0
    for part in settings.vary:
        arms = 1 + listed
        if part == "cue":
            arms += settings.nominees
        if part in ("cue", "examples"):
            total += 2 * pilot.USUAL_SIZE
        if settings.exhaustive:
            total += arms * min(settings.problems or SCREENED, problems) * settings.rollouts
        else:
            rules = default_rules(
                arms,
                select,
                problems=problems,
                rollouts=settings.rollouts,
                thorough=settings.thorough,
            )
            total += rules.most
    if "cue" in settings.vary:
        total += MOST_GROWTH * GROWTH_BUDGET * (3 if settings.thorough else 1)
    return total


def most_for_confirming(settings: SearchSettings, size: Size, *, plain_prompts: int) -> int:
    """The baseline, a step for each stage, and the plain prompts."""
    return (1 + len(settings.vary) + plain_prompts) * size.problems * size.rollouts
