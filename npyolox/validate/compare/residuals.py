"""How far a port's boxes lie from our nearest anchors, before any filter or NMS.

These residuals depend only on the input and the decoding. Once those are right, they are the noise
of the port's arithmetic.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from npyolox._base.arrays import Array
from npyolox.detections import Detections
from npyolox.validate.compare.photo import ComparedPhoto, without_nms
from npyolox.validate.compare.setups import Setup
from npyolox.validate.matching import Tolerance

_THEIR_BEST, _OUR_BEST = 24, 700  # boxes of a photo that are held against each other
EXACT = 1e-4  # a relative residual that float32 on another CPU may have
_SMALLEST_SIZE = 16  # input pixels, added to a box's size: a centre's noise does not shrink with it
_BOX_WEIGHT = 2  # four corners say more than one score

# Bounds on the median relative score residual. docs/validating.md has what was measured.
_MEASURABLE, _MOST_FLOAT32, MOST_AGREEING, MOST_NOISE = 1e-5, 2e-4, 0.004, 0.06
# Noise moves both: boxes by about a quarter as much as scores, and never by more or less than this.
_MOST_BOX_PER_SCORE, _LEAST_BOX_PER_SCORE = 2, 0.01

LOW_PRECISION = "bf16 or int8"


class Noise(NamedTuple):
    """A port's median residuals.

    Attributes:
        pixels, score: As measured, on the worst corner and in the photo's pixels.
        relative_box, relative_score: Beyond rounding, as shares of `box_sizes` and `score_sizes`.
        rounding: What printing has added to their numbers.
        boxes: How many were measured.
    """

    pixels: float
    score: float
    relative_box: float
    relative_score: float
    rounding: Tolerance
    boxes: int

    @property
    def level(self) -> float:
        """The part of the residual that arithmetic can account for, relative to a score."""
        hidden = min(4 * self.relative_box, self.rounding.score / 2)  # by printing
        if self.rounding.box >= 0.5:
            hidden = self.rounding.score / 8
        return min(max(self.relative_score, hidden), MOST_NOISE)

    @property
    def box_level(self) -> float:
        """Likewise for boxes. Boxes that are off while the scores are right are no noise."""
        return min(max(self.relative_box, self.level / 3), _MOST_BOX_PER_SCORE * self.level)

    @property
    def measurable(self) -> bool:
        return self.level > _MEASURABLE

    @property
    def is_numeric(self) -> bool:
        """Whether arithmetic, of any precision, could have left these residuals."""
        box, score = self.relative_box, self.relative_score
        if box > max(_MOST_BOX_PER_SCORE * (score + self.rounding.score), 10 * EXACT):
            return False
        hidden = self.rounding.box / 20
        return score < MOST_NOISE and (
            score < 10 * EXACT or box + hidden > _LEAST_BOX_PER_SCORE * score
        )

    @property
    def looks_like(self) -> str:
        if not self.is_numeric:
            return "no numeric noise"
        if self.relative_score > MOST_AGREEING:
            return LOW_PRECISION
        kinds = ["whole-number boxes"] if self.rounding.box >= 0.5 else []
        if self.relative_score > _MOST_FLOAT32:
            kinds.append("TF32, fp16 or another JPEG decoder")
        return " and ".join(kinds) or "float32"

    def at_most_agreeing(self) -> Noise:
        """Return the noise that a port which agrees could have."""
        return self._replace(relative_score=min(self.relative_score, MOST_AGREEING))


def box_sizes(xyxy: Array, scale: float) -> Array:
    """Return ``[N]`` lengths in the photo's pixels, with which each box's noise grows."""
    sides = abs(xyxy[:, 2:] - xyxy[:, :2]).sum(1) / 2
    return np.asarray(sides + _SMALLEST_SIZE / scale)


def score_sizes(scores: Array) -> Array:
    """Return how much each score moves with its logits, next to a score of 0.5."""
    held = abs(scores).clip(0.002, 0.9)
    return np.asarray(np.where(scores > 1, scores, 4 * held * (1 - held)))


def costs(photo: ComparedPhoto, setup: Setup, rounding: Tolerance) -> Array:
    """Return ``[N]``: for each of their best boxes, the least sum of log residuals of any anchor.

    Halving both residuals gains 2.1. An exact match costs 0.
    """
    box, score, other_class, _, _ = _against_anchors(photo, setup, rounding)
    return np.asarray((_BOX_WEIGHT * np.log1p(box) + np.log1p(score) + other_class).min(1))


def measure_noise(photos: Sequence[ComparedPhoto], setup: Setup, rounding: Tolerance) -> Noise:
    """Pool the residuals of all photos."""
    rows = []
    for photo in photos:
        _, _, other_class, plain, relative = _against_anchors(photo, setup, rounding)
        # Nearest by a plain sum: by logs, an anchor with a lucky score would hide some noise.
        nearest = (relative[0] + relative[1] / 2 + 0.02 * other_class).argmin(1)
        rows.append(np.array([*plain, *relative])[:, np.arange(len(nearest)), nearest])
    table = np.concatenate(rows, axis=1)
    if not table.size:
        return Noise(0, 0, 0, 0, rounding, 0)
    pixels, score, relative_box, relative_score = np.median(table, axis=1).tolist()
    return Noise(pixels, score, relative_box, relative_score, rounding, table.shape[1])


def rounding_of(results: Iterable[Detections]) -> Tolerance:
    """Return the error that printing has added, judged by the decimals that the numbers have."""
    table = np.concatenate([np.c_[found.xyxy, found.confidence] for found in results])
    table = table[np.isfinite(table).all(1)].astype(np.float64)

    def half_step(values: Array, least: int) -> float:
        for decimals in range(least, 7) if values.size else ():
            if (abs(values - values.round(decimals)) <= 2e-7 * abs(values)).all():
                return float(0.5 / 10**decimals) if decimals else 1.0  # integers may be truncated
        return 0.0

    return Tolerance(half_step(table[:, :4], 0), half_step(table[:, 4], 2))


def _against_anchors(
    photo: ComparedPhoto, setup: Setup, rounding: Tolerance
) -> tuple[Array, Array, Array, tuple[Array, Array], tuple[Array, Array]]:
    """Hold their N best boxes against our M best anchors. Every array is ``[N, M]``.

    Returns:
        The box and the score residuals in units of what cannot be measured, and whether the classes
        differ; then both residuals as measured; then both as relative.
    """
    assert photo.found is not None
    found, preset = photo.found, setup.preset
    finite = np.flatnonzero(np.isfinite(found.xyxy).all(1) & np.isfinite(found.confidence))
    best = finite[np.argsort(-found.confidence[finite], kind="stable")[:_THEIR_BEST]]
    boxes, scores = found.xyxy[best].astype(np.float32), found.confidence[best].astype(np.float32)
    if not len(best):
        nothing = np.empty((0, 1))
        return nothing, nothing, nothing, (nothing, nothing), (nothing, nothing)

    lowest = min(float(scores[-1]), preset.conf) / 2
    anchors = photo.detect(setup, without_nms(preset, max(lowest, 1e-4), "best", "none"))
    parts = [(anchors.xyxy, anchors.confidence, anchors.class_id)]
    if preset.merge == "weighted":  # a merged box is no anchor's
        merged = photo.detect(setup)
        parts.append((merged.xyxy, merged.confidence, merged.class_id))
    parts.append((np.full((1, 4), np.inf), np.full(1, np.inf), np.full(1, -1)))  # never empty
    ours, our_scores, classes = (
        np.concatenate([array[:_OUR_BEST] for array in column])
        for column in zip(*parts, strict=True)
    )

    corners = ours.T.astype(np.float32)[:, None]
    gaps = abs(corners - boxes.T[..., None])  # [4, N, M]
    # A corner on the photo's edge may have been clipped. Whether it should be is a later question.
    height, width = photo.shape(setup.upright)
    limits = np.array([width, height] * 2)[:, None, None]
    own = boxes.T[..., None]
    clipped = (own == 0) & (corners < 0) | (own >= limits - 1) & (own <= limits) & (corners > own)
    gaps[clipped & np.isfinite(corners)] = 0
    score_gaps = abs(our_scores.astype(np.float32) - scores[:, None])

    sizes = box_sizes(boxes, min(photo.letterbox(setup).scale))[:, None]
    slopes = score_sizes(scores)[:, None]
    # fmin also turns NaN into the worst.
    box = np.fmin(np.maximum(gaps - rounding.box, 0).mean(0) / sizes, 1)
    score = np.fmin(np.maximum(score_gaps - rounding.score, 0) / slopes, 1)
    return (
        box / (EXACT + rounding.box / 32 / sizes),
        score / (EXACT + rounding.score / 4 / slopes),
        1.5 * (classes != found.class_id[best, None]),
        (np.fmin(gaps.max(0), 1e9), np.fmin(score_gaps, 1e9)),
        (box, score),
    )
