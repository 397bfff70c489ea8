"""Tell a box that noise could have flipped from a real error.

Where the results differ, theirs are held against the rules themselves, with some slack: each of
their boxes must be a candidate that no other of them suppresses, and each candidate that they lack
must be suppressed by one of them, or have been close to the threshold.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from npyolox._base.arrays import Array
from npyolox.conventions.presets import clip_inset
from npyolox.detections import Detections
from npyolox.ops.boxes import box_iou, clip_boxes
from npyolox.validate.compare.photo import ComparedPhoto, without_nms
from npyolox.validate.compare.residuals import Noise, box_sizes, score_sizes
from npyolox.validate.compare.setups import Seen, Setup
from npyolox.validate.compare.suspects import ANY_CLASS
from npyolox.validate.matching import Matching, match_detections

_INPUT_PIXELS, _SCORE, _HAIR = 0.25, 1e-3, 5e-4  # the least that is allowed, even without noise
TIGHT, LOOSE = 7, 16  # times the median noise: a box beyond is unusual, or surely wrong
# An anchor that is torn between two answers moves up to 100 times as far as the median one. So
# where there is any noise, LOOSE pairs boxes that are this close, and takes the noise for no less.
_TORN_BOX, _TORN_SCORE, _LEAST_LOOSE_LEVEL = 0.04, 0.025, 5e-4
_MOST_SLACK = 0.2  # in score or in IoU
_MOST_FLIPS = 300  # in a photo; more unpaired boxes than this are not looked into

ON_SCORE, ON_IOU, TIE = "score on the threshold", "IoU on the threshold", "tie"


@dataclass(frozen=True)
class Slack:
    """How far a port's numbers may be off: some multiple of its noise, or what the user said."""

    noise: Noise
    times: float
    box_tol: float | None = None
    score_tol: float | None = None

    def pixels(self, xyxy: Array, scale: float) -> Array:
        """Return ``[N]``: for each corner of ``[N, 4]`` boxes."""
        if self.box_tol is not None:
            return np.full(len(xyxy), self.box_tol)
        share = max(self.times * self.noise.box_level, _TORN_BOX if self._lenient else 0)
        noisy = share * box_sizes(xyxy, scale)
        return np.asarray(
            np.maximum(noisy, _INPUT_PIXELS / min(scale, 1)) + self.noise.rounding.box
        )

    def scores(self, scores: Array) -> Array:
        """Return ``[N]``: for each of these scores."""
        if self.score_tol is not None:
            return np.full(len(scores), self.score_tol)
        torn = _TORN_SCORE * score_sizes(scores) if self._lenient else 0
        return np.asarray(
            np.maximum(self._noisy(scores), np.maximum(torn, _SCORE)) + self.noise.rounding.score
        )

    def hairs(self, scores: Array) -> Array:
        """Return ``[N]``: how far each score may have moved before it was printed."""
        if self.score_tol is not None:
            return np.full(len(scores), max(self.score_tol - self.noise.rounding.score, _HAIR))
        return np.asarray(np.maximum(self._noisy(scores), np.minimum(_HAIR, abs(scores) / 2)))

    @property
    def iou(self) -> float:
        noisy = min(self.times * max(self.noise.box_level, self._level / 3), _MOST_SLACK)
        return max(noisy, _HAIR, (self.score_tol or 0) - self.noise.rounding.score)

    @property
    def _lenient(self) -> bool:
        return self.times == LOOSE and self.noise.measurable

    @property
    def _level(self) -> float:
        return max(self.noise.level, _LEAST_LOOSE_LEVEL if self._lenient else 0)

    def _noisy(self, scores: Array) -> Array:
        return np.asarray(min(self.times * self._level, _MOST_SLACK) * score_sizes(scores))


@dataclass
class Judgement:
    """One photo's detections, compared. The dicts say why an unpaired box is excused."""

    ours: Detections
    matching: Matching
    flipped_missing: dict[int, str] = field(default_factory=dict)
    flipped_extra: dict[int, str] = field(default_factory=dict)

    @property
    def missing(self) -> list[int]:
        return [i for i in self.matching.missing.tolist() if i not in self.flipped_missing]

    @property
    def extra(self) -> list[int]:
        return [i for i in self.matching.extra.tolist() if i not in self.flipped_extra]

    @property
    def errors(self) -> int:
        unpaired = len(self.matching.missing) + len(self.matching.extra)
        return unpaired - len(self.flipped_missing) - len(self.flipped_extra)


def pair(photo: ComparedPhoto, setup: Setup, slack: Slack) -> Judgement:
    """Match their detections with ours, and excuse nothing."""
    assert photo.found is not None
    ours, theirs = photo.detect(setup), photo.found
    scale = min(photo.letterbox(setup).scale)
    tolerance = slack.pixels(ours.xyxy, scale), slack.scores(ours.confidence)
    matching = match_detections(_as_compared(ours, setup), _as_compared(theirs, setup), tolerance)
    if slack.box_tol is None and slack.noise.measurable:
        # So much slack could hide clipping, which shows in the numbers themselves.
        wrong = _clipped_otherwise(
            ours.xyxy[matching.expected_index],
            theirs.xyxy[matching.actual_index],
            photo,
            setup,
            slack,
        )
        if wrong.any():
            missing = np.union1d(matching.missing, matching.expected_index[wrong])
            extra = np.union1d(matching.extra, matching.actual_index[wrong])
            mine, other, _, _, box_error, score_error = matching
            kept = ~wrong
            matching = Matching(
                mine[kept], other[kept], missing, extra, box_error[kept], score_error[kept]
            )
    return Judgement(ours, matching)


def judge(photo: ComparedPhoto, setup: Setup, slack: Slack) -> Judgement:
    """Match their detections with ours, and excuse what a flip explains."""
    judgement = pair(photo, setup, slack)
    if 0 < judgement.errors <= _MOST_FLIPS:
        _Candidates(photo, setup, slack, judgement).excuse()
    return judgement


class _Candidates:
    """Every candidate that noise could have let through, in the form of a final detection."""

    def __init__(
        self, photo: ComparedPhoto, setup: Setup, slack: Slack, judgement: Judgement
    ) -> None:
        self._photo, self._setup, self._slack, self._judgement = photo, setup, slack, judgement
        preset, ours, seen = setup.preset, judgement.ours, Seen()
        hair = float(slack.hairs(np.array([preset.conf]))[0])
        # Two classes of one anchor can trade places. With a sigmoid too many, all would pass.
        labels = "all" if len(ours) < 2 * _MOST_FLIPS else preset.labels
        clip = "none" if preset.merge == "weighted" else preset.clip
        self.all = photo.detect(setup, without_nms(preset, preset.conf - hair, labels, clip), seen)
        self.measured = seen["nms-boxes"]
        self.groups = seen["candidates"].class_id * (not preset.agnostic)
        self.scores, self.hairs = self.all.confidence, slack.hairs(self.all.confidence)
        self._keys = _keys(self.all)
        self._order = self._keys.argsort()

        passing = photo.detect(setup, without_nms(preset, preset.conf + hair, preset.labels, clip))
        self.sure = np.zeros(len(self.all), bool)
        self.sure[self._index(passing)] = True
        self.possible = np.ones(len(self.all), bool)
        if preset.labels == "best" and labels == "all":
            # Rows come best first, so an anchor's first row is its best class.
            _, first, anchor = np.unique(
                self.all.anchor_index, return_index=True, return_inverse=True
            )
            self.possible = self.scores >= self.scores[first[anchor]] - self.hairs
            self.sure &= np.bincount(anchor, self.possible)[anchor] == 1

    def excuse(self) -> None:
        """Fill in the judgement's flips."""
        judgement, preset = self._judgement, self._setup.preset
        own, matching = self._index(judgement.ours), judgement.matching
        if len(own) < len(judgement.ours):  # a cap on candidates has cut elsewhere
            return
        kept, added = own[matching.expected_index], {}
        for index in matching.extra.tolist():
            if (candidate := self._identify(index, kept)) is not None:
                kept = np.append(kept, candidate)
                added[index] = candidate

        cap = self._setup.cap or self._photo.pipeline.max_det
        assert self._photo.found is not None
        last = (
            self.scores[kept].min()
            if cap and len(self._photo.found) >= cap and len(kept)
            else -np.inf
        )
        needed = self.sure & (self.scores > last + self.hairs)
        needed[kept] = False
        for index in matching.missing.tolist():
            # With a leader gone, the boxes that it had claimed need another.
            leader = own[index]
            group = needed & (self._overlaps([leader])[0] > preset.iou)
            group[leader] = needed[leader]
            members = np.flatnonzero(group)
            better = self.scores[kept] >= (self.scores - self.hairs)[members, None]
            if (
                (better & (self._overlaps(members, kept) > preset.iou - self._slack.iou))
                .any(1)
                .all()
            ):
                judgement.flipped_missing[index] = self._reason(leader, kept)
        for index, candidate in added.items():
            if not cap or len(self._photo.found) <= cap:
                judgement.flipped_extra[index] = self._reason(candidate, own)

    def _identify(self, index: int, kept: Array) -> int | None:
        """Return the candidate that one of their boxes is, if the rules let it stand."""
        found, preset, slack = self._photo.found, self._setup.preset, self._slack
        assert found is not None
        box, scale = found.xyxy[index], min(self._photo.letterbox(self._setup).scale)
        score_gaps = abs(self.scores - found.confidence[index]) / np.maximum(abs(self.scores), 1)
        alike = self.possible & (score_gaps <= slack.scores(self.scores))
        if ANY_CLASS not in self._setup.guess:
            alike &= self.all.class_id == found.class_id[index]
        alike[kept] = False
        rows = np.flatnonzero(alike)
        gaps = abs(self.all.xyxy[rows] - box).max(1)
        for row in rows[np.argsort(gaps)[:5]].tolist():
            ours, reach = self.all.xyxy[row][None], np.zeros(4)
            if preset.merge == "weighted":
                ours, reach = self._merged(row, kept)
            fits = (abs(ours - box) <= slack.pixels(ours, scale) + reach).all()
            if not fits or (self._overlaps([row], kept) > preset.iou + slack.iou).any():
                continue
            if (
                np.any(reach)
                or not _clipped_otherwise(ours, box[None], self._photo, self._setup, slack)[0]
            ):
                return int(row)
        return None

    def _merged(self, leader: int, kept: Array) -> tuple[Array, Array]:
        """Return a leader's ``[1, 4]`` merged box, and how far doubtful members could pull it."""
        preset, slack = self._setup.preset, self._slack
        overlaps = self._overlaps([leader])[0]
        near = self.possible & (overlaps > preset.iou - slack.iou)
        near[leader] = True
        rows = np.flatnonzero(near)
        rivals = self._overlaps(rows, kept)
        lead = self.scores[kept] - self.scores[leader]
        taken = ((rivals > preset.iou + slack.iou) & (lead > self.hairs[leader])).any(1)
        contested = ((rivals > preset.iou - slack.iou) & (lead > -self.hairs[leader])).any(1)
        sure = self.sure[rows] & (overlaps[rows] > preset.iou + slack.iou) & ~contested
        sure |= rows == leader
        boxes, weights = self.all.xyxy[rows], self.all.objectness[rows]
        total = weights[sure].sum() + 1e-30
        merged = (weights[sure] @ boxes[sure] / total)[None]
        doubtful = ~sure & ~taken
        reach = weights[doubtful] @ abs(boxes[doubtful] - merged) / total
        if preset.clip != "none":
            limits = np.subtract(self._photo.shape(self._setup.upright), clip_inset(preset))
            merged = clip_boxes(merged, limits)
        return merged, reach

    def _reason(self, row: int, others: Array) -> str:
        """Say why a box is in one result only, given the boxes of the other."""
        if not self.sure[row]:
            return ON_SCORE
        overlaps, threshold = self._overlaps([row], others)[0], self._setup.preset.iou
        return TIE if (overlaps > threshold + self._slack.iou).any() else ON_IOU

    def _overlaps(self, rows: Array | list[int], others: Array | slice = slice(None)) -> Array:
        """Return the IoU as NMS sees it, with -1 between classes that it keeps apart."""
        same = self.groups[rows][:, None] == self.groups[others]
        return np.where(same, box_iou(self.measured[rows], self.measured[others]), -1)

    def _index(self, found: Detections) -> Array:
        """Return the rows of those of these detections that are among the candidates."""
        keys = _keys(found)
        rows = (
            self._order.take(self._keys.searchsorted(keys, sorter=self._order), mode="clip")
            if len(self.all)
            else keys[:0]
        )
        return np.asarray(rows[self._keys[rows] == keys[: len(rows)]])


def _keys(found: Detections) -> Array:
    return np.asarray(found.anchor_index.astype(np.int64) * (1 << 20) + found.class_id)


def _as_compared(found: Detections, setup: Setup) -> Detections:
    return replace(found, class_id=found.class_id * 0) if ANY_CLASS in setup.guess else found


def _clipped_otherwise(
    ours: Array, theirs: Array, photo: ComparedPhoto, setup: Setup, slack: Slack
) -> Array:
    """Return ``[N]``: whether just one of two paired boxes was stopped at the photo's edge."""
    if slack.noise.rounding.box >= 0.5 or slack.box_tol is not None:
        return np.zeros(len(ours), bool)
    height, width = photo.shape(setup.upright)
    limits, least = np.array([width, height] * 2), slack.noise.rounding.box + _INPUT_PIXELS

    def stopped(one: Array, other: Array) -> Array:
        at_end = (one == limits) | (one == limits - 1)
        return np.asarray(
            (one == 0) & (other < -least)
            | at_end & (other > np.maximum(one + least, limits - least))
        )

    return np.asarray((stopped(theirs, ours) | stopped(ours, theirs)).any(1))
