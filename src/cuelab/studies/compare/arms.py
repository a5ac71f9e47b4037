"""The accuracies of a comparison's arms, and how much of training's gain a cue recovers."""

from cuelab.core import rates, stats
from cuelab.core.conditions import Condition
from cuelab.evaluation.sampler import Rollouts
from cuelab.evaluation.scores import passing, score, scored_in_all
from cuelab.studies.compare.result import Arm, Recovery


def arm(rollouts: Rollouts, base: Rollouts) -> Arm:
    found = score(Condition(), rollouts, None if rollouts is base else base)
    return Arm(
        accuracy=found.accuracy,
        interval=found.interval,
        gain=found.gain,
        gain_interval=found.gain_interval,
        capped=found.capped,
        tokens_change=found.tokens_change,
        tokens_change_interval=found.tokens_change_interval,
    )


def recovery(k: int, base: Rollouts, cued: Rollouts, tuned: Rollouts) -> Recovery | None:
    """(cued - base) / (tuned - base) in pass@k. None if no problem has the scores for it."""
    before, with_cue, after = scored_in_all(passing(k, base), passing(k, cued), passing(k, tuned))
    if not len(before):
        return None
    share = interval = None
    if stats.gain_interval(after, before)[0] > 0:
        gain = float((after - before).mean())
        share = float((with_cue - before).mean()) / gain
        draws = rates.resampled(with_cue - before) / rates.resampled(after - before).clip(1e-9)
        # The bootstrap shows no doubt where the cue matches either model on every problem, so the
        # interval also spans that of the cue's difference from the nearer model.
        nearer_share, nearer = (1, after) if share > 0.5 else (0, before)
        low, high = stats.gain_interval(with_cue, nearer)
        if drawn := rates.percentiles(draws, len(before)):
            interval = (
                min(drawn[0], nearer_share + low / gain),
                max(drawn[1], nearer_share + high / gain),
            )
    return Recovery(
        k=k,
        base=float(before.mean()),
        cued=float(with_cue.mean()),
        tuned=float(after.mean()),
        share=share,
        interval=interval,
    )
