"""How well a marker stands for a revision: P(revision | marker) and P(marker | revision).

An audit labels a stratified sample of sentences. Here each stratum is split again by whether the
sentence holds the marker. Reading the responses once more gives the exact size of each part, and
the labels give the share of revisions within it.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cuelab.core import rates, strata
from cuelab.core.errors import CuelabError
from cuelab.core.stats import Array, Interval
from cuelab.io.files import PathLike
from cuelab.runs import Run
from cuelab.studies.audit.draw import open_audit
from cuelab.studies.audit.labels import MISSING, YES, from_folder
from cuelab.studies.audit.population import blocks_of
from cuelab.studies.audit.score import majority_vote
from cuelab.studies.audit.verdicts import read_verdicts
from cuelab.studies.lineage.result import Indices
from cuelab.studies.lineage.stages import Part
from cuelab.text.lexicon import Marker, row_names
from cuelab.text.scan import scan

PEOPLE = "people"
_MOST_UNLABELLED = 0.1  # of the sentences, that may lie in parts with no label


@dataclass(frozen=True, slots=True, kw_only=True)
class _Label:
    """One rater's label for one sentence."""

    group: str
    stratum: str
    place: str
    is_revision: bool


@dataclass(frozen=True, kw_only=True)
class Sentences:
    """Those with the marker, or those without: arrays of counts, with one entry a stratum."""

    sizes: Array
    labelled: Array
    revisions: Array

    def share(self) -> float | None:
        """Of revisions. It is None if too many sentences are in strata with no label."""
        known = self.labelled > 0
        if not known.any() or self.sizes[~known].sum() > _MOST_UNLABELLED * self.sizes.sum():
            return None
        shares = self.revisions[known] / self.labelled[known]
        return float(np.average(shares, weights=self.sizes[known]))

    def count_bounds(self, seed: int) -> Array:
        """Draws [2, draws] of a lower and an upper bound on the number of revisions."""
        total = self.sizes.sum()
        if not total:
            return np.zeros((2, strata.DRAWS))
        return total * strata.share_bounds(self.sizes, self.labelled, self.revisions, seed)


def _around(estimate: float, bounds: Array) -> Interval:
    low, high = strata.bounded(bounds)
    return min(low, estimate), max(high, estimate)


def estimate_indices(stage: str, rater: str, marked: Sentences, unmarked: Sentences) -> Indices:
    marked_total = int(marked.sizes.sum())
    unmarked_total = int(unmarked.sizes.sum())
    marked_bounds = marked.count_bounds(seed=0)
    given_marker = marked.share()
    given_marker_interval = None
    if given_marker is not None:
        given_marker_interval = _around(given_marker, marked_bounds / marked_total)

    given_revision = None
    given_revision_interval = None
    marked_share = given_marker if marked_total else 0.0
    unmarked_share = unmarked.share() if unmarked_total else 0.0
    if marked_share is not None and unmarked_share is not None and marked_share + unmarked_share:
        with_marker = marked_share * marked_total
        given_revision = with_marker / (with_marker + unmarked_share * unmarked_total)
        # The ratio is lowest with the fewest marked revisions and the most unmarked ones.
        others = unmarked.count_bounds(seed=1)[::-1]
        ratios = rates.quotient(marked_bounds, marked_bounds + others)
        ratios = np.where(np.isnan(ratios), [[0.0], [float(marked_total > 0)]], ratios)
        given_revision_interval = _around(given_revision, ratios)
    return Indices(
        stage=stage,
        rater=rater,
        sentences=marked_total + unmarked_total,
        marked=marked_total,
        marked_labels=int(marked.labelled.sum()),
        revision_given_marker=given_marker,
        revision_given_marker_interval=given_marker_interval,
        marker_given_revision=given_revision,
        marker_given_revision_interval=given_revision_interval,
    )


def open_revision_audit(path: PathLike) -> Run:
    audit = open_audit(path)
    if audit.settings["question"].strip().lower() != "revision":
        raise CuelabError(f"{path} asks another question. Draw an audit with --question revision.")
    return audit


def _labels_by_rater(audit: Run) -> dict[str, list[_Label]]:
    """The people's consensus on the sample, and all that each judge labelled."""
    raters: dict[str, list[_Label]] = defaultdict(list)
    labels = from_folder(audit)
    if labels.people:
        consensus, _ = majority_vote(labels)
        for item, value in zip(audit.table("items"), consensus.tolist(), strict=False):
            if value != MISSING:
                where = {name: item[name] for name in ("group", "stratum", "place")}
                raters[PEOPLE].append(_Label(**where, is_revision=value == YES))
    for path in sorted(audit.path.glob("judges/*.jsonl")):
        latest = {verdict.place: verdict for verdict in read_verdicts(path)[1]}
        for verdict in latest.values():
            if verdict.verdict is not None:
                raters[f"judge {path.stem}"].append(
                    _Label(
                        group=verdict.group,
                        stratum=verdict.stratum,
                        place=verdict.place,
                        is_revision=verdict.verdict,
                    )
                )
    if not raters:
        raise CuelabError(f"{audit.path} has no labels yet. Use `cuelab audit label` or `judge`.")
    return raters


def _marked_sentences(
    audit: Run, markers: tuple[Marker, ...]
) -> tuple[set[str], Counter[tuple[str, str]]]:
    """The places of the sentences that hold a marker, and their number by group and stratum."""
    pooled_marker = len(row_names(markers)) - 1
    places = set()
    counts: Counter[tuple[str, str]] = Counter()
    checksum = 0
    for block in blocks_of(audit.settings):
        checksum = block.checksum(checksum)
        _, found = scan(block.batch.texts, markers)
        found = found.where((found.marker == pooled_marker) & ~found.in_maths)
        for index in np.intersect1d(found.sentence, block.own).astype(int).tolist():
            item = block.item(index)
            places.add(item["place"])
            counts[item["group"], item["stratum"]] += 1
    if checksum != audit.manifest.checksum:
        raise CuelabError(f"The sources of {audit.path} have changed since it was drawn.")
    return places, counts


def _stages_of_groups(audit: Run, parts: Sequence[Part]) -> dict[str, str]:
    """A group stands for the stage whose sources it was drawn from."""
    stage_of = {Path(part.source.name).resolve(): part.stage for part in parts}
    found = defaultdict(set)
    for group, path in audit.settings["sources"]:
        found[group].add(stage_of.get(Path(path).resolve()))
    stages = {}
    for group, own in found.items():
        stage = own.pop()
        if stage is not None and not own and not audit.settings["by"]:
            stages[group] = stage
    if not stages:
        sources = " ".join(f"{part.stage}={part.source.name}" for part in parts)
        raise CuelabError(
            f"No group of {audit.path} was drawn from a stage of this lineage. "
            f"Draw one with: cuelab audit draw {sources}"
        )
    return stages


def _sentences(sizes: Mapping[str, int], labels: Sequence[_Label]) -> Sentences:
    labelled = Counter(label.stratum for label in labels)
    revisions = Counter(label.stratum for label in labels if label.is_revision)
    return Sentences(
        sizes=np.array(list(sizes.values())),
        labelled=np.array([labelled[stratum] for stratum in sizes]),
        revisions=np.array([revisions[stratum] for stratum in sizes]),
    )


def measure_indices(
    audit: Run, parts: Sequence[Part], markers: tuple[Marker, ...]
) -> list[Indices]:
    """For each rater, at each stage that the audit sampled."""
    stages = _stages_of_groups(audit, parts)
    raters = _labels_by_rater(audit)
    places, marked_counts = _marked_sentences(audit, markers)
    marked_sizes: dict[str, dict[str, int]] = defaultdict(dict)
    unmarked_sizes: dict[str, dict[str, int]] = defaultdict(dict)
    for row in audit.table("strata"):
        count = marked_counts[row["group"], row["stratum"]]
        marked_sizes[row["group"]][row["stratum"]] = count
        unmarked_sizes[row["group"]][row["stratum"]] = row["stratum_size"] - count

    found = []
    for rater, labels in raters.items():
        for group, stage in stages.items():
            own = [label for label in labels if label.group == group]
            marked = [label for label in own if label.place in places]
            unmarked = [label for label in own if label.place not in places]
            found.append(
                estimate_indices(
                    stage,
                    rater,
                    marked=_sentences(marked_sizes[group], marked),
                    unmarked=_sentences(unmarked_sizes[group], unmarked),
                )
            )
    return found


def cautions_on(indices: Sequence[Indices]) -> list[str]:
    notes = []
    if indices and all(found.rater != PEOPLE for found in indices):
        notes.append("No person has labelled the audit, so its indices rest on unchecked judges.")
    for found in indices:
        if found.marked and found.revision_given_marker is None:
            notes.append(
                f"{found.stage}: too few of the sentences with the marker have a label from "
                f"{found.rater}. Draw the audit with a larger --size."
            )
    return notes
