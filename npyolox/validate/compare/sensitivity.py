"""Measure how much each detection of the reference moves when its input is slightly noisy.

A few anchors are 50 times more sensitive than the rest, so no fixed tolerance suits them all. The
reference is therefore run several times with seeded noise. That gives two things:

- The *spread* of each box, which is how far it typically moves. It is the unit of its tolerance.
- The *borderline* detections, which appear or disappear with noise. To find them for a port of any
  precision, the noise in the outputs is amplified, which needs no further inference.

The size of any noise is its *noise level*. The noise of these runs has the level 1.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from npyolox._base.arrays import Array
from npyolox.conventions.recipes import NORMALIZATIONS
from npyolox.detections import Detections
from npyolox.ops.boxes import box_iou
from npyolox.validate.compare.hypothesis import Hypothesis
from npyolox.validate.compare.pairing import pair_boxes
from npyolox.validate.compare.replay import ComparedPhoto

# This is the change in an input tensor's value for one grey level of the photo, by normalisation.
GREY_STEPS = {name: 1 / min(stds) for name, (_, stds) in NORMALIZATIONS.items()}
NUM_RUNS = 6
# This is the standard deviation of the noise on the input, in grey levels of 0 to 255.
_INPUT_NOISE = 0.5
# The outputs also get this noise, which is about the rounding error of float16. It is relative to
# each value, but a logit near 0 counts as 1, because it is a sum of much larger terms.
_OUTPUT_NOISE = 3e-4


class Borderline(NamedTuple):
    """What amplified noise does to the ``N`` detections of the reference.

    Attributes:
        can_vanish: ``[N]`` whether each one is absent from some noisy result.
        max_moves: ``[N, 2]`` the largest change of a corner, in photo pixels, and of the score.
        new_boxes: The detections of the noisy results that are near none of the reference's.
        can_be_exchanged: ``[N]`` whether NMS keeps another anchor or class in place of each one.
        substitutes: The detections of the noisy results that have such another anchor or class.
        max_level: The noise level that the noise was amplified to.
    """

    can_vanish: Array
    max_moves: Array
    new_boxes: list[Detections]
    can_be_exchanged: Array
    substitutes: list[Detections]
    max_level: float

    def can_appear(self, detections: Detections) -> Array:
        """Return for each of these detections whether noise can add it to the reference's."""
        return _overlaps_any(detections, self.new_boxes, min_iou=0.5)

    def can_substitute(self, detections: Detections) -> Array:
        """Return for each detection whether noise can put it in place of one of the reference's."""
        return _overlaps_any(detections, self.substitutes, min_iou=0.9)


class NoisyRuns:
    """The noisy runs of one photo. Each inference is made only when it is first needed."""

    def __init__(self, photo: ComparedPhoto, hypothesis: Hypothesis) -> None:
        self._photo = photo
        self._hypothesis = hypothesis
        self._clean_outputs = photo.port_outputs or photo.model_outputs(hypothesis)
        self._changes: dict[int | None, list[Array]] = {}

    @classmethod
    def of(cls, photo: ComparedPhoto, hypothesis: Hypothesis) -> NoisyRuns:
        """Return the photo's runs. They are shared by hypotheses that have the same input."""
        runs: NoisyRuns | None = photo.noisy_runs
        if runs is None or runs._hypothesis.input_faults != hypothesis.input_faults:
            runs = photo.noisy_runs = cls(photo, hypothesis)
        return runs

    def outputs(self, run: int, level: float = 1) -> list[Array]:
        """Return the model's outputs in one run, with that run's noise scaled to this level."""
        if self._photo.comparison.pipeline.info.layout.columns:
            # The rows of a table that an exported NMS has made cannot be subtracted.
            return self._photo.port_outputs or self._infer(run, level)
        if run not in self._changes:
            noisy_outputs = self._photo.port_outputs or self._infer(run, 1)
            min_magnitude = 0 if self._photo.comparison.pipeline.info.layout.activated else 1
            self._changes[run] = []
            for noisy, clean in zip(noisy_outputs, self._clean_outputs, strict=True):
                rounding = _OUTPUT_NOISE * abs(clean).clip(min_magnitude)
                self._changes[run].append(noisy - clean + rounding * _unit_noise(clean.shape, run))
        return [
            clean + np.float32(level) * change
            for clean, change in zip(self._clean_outputs, self._changes[run], strict=True)
        ]

    def spreads(self, hypothesis: Hypothesis, reference: Detections, num_runs: int) -> Array:
        """Return ``[N, 2]``: the RMS change of each detection's corners and of its score."""
        noisy_results = [
            self._photo.detect(hypothesis, self.outputs(run)) for run in range(num_runs)
        ]
        changes = np.array([changes_by_anchor(reference, noisy) for noisy in noisy_results])
        counts = np.isfinite(changes[..., :1]).sum(axis=0)
        variances = np.nansum(changes**2, axis=0) / counts.clip(1)
        return np.asarray(np.sqrt([variances[:, :4].mean(axis=1), variances[:, 4]]).T)

    def find_borderline(
        self, hypothesis: Hypothesis, reference: Detections, max_level: float, num_runs: int
    ) -> Borderline:
        """Replay the runs with their noise amplified up to this level, in both directions."""
        found = Borderline(
            can_vanish=np.zeros(len(reference), bool),
            max_moves=np.zeros((len(reference), 2)),
            new_boxes=[],
            can_be_exchanged=np.zeros(len(reference), bool),
            substitutes=[],
            max_level=max_level,
        )
        for run in range(num_runs):
            # The lower levels are needed because stronger noise can undo a change again.
            for fraction in (1, -1, 1 / 3, -1 / 3):
                noisy = self._photo.detect(hypothesis, self.outputs(run, fraction * max_level))
                rows, noisy_rows = pair_boxes(reference, noisy, loosely=False)
                box_moves = abs(noisy.xyxy[noisy_rows] - reference.xyxy[rows]).max(axis=1)
                score_moves = abs(noisy.confidence[noisy_rows] - reference.confidence[rows])
                moves = np.column_stack([box_moves, score_moves])
                found.max_moves[rows] = np.maximum(found.max_moves[rows], moves)
                found.can_vanish[np.delete(np.arange(len(reference)), rows)] = True
                if len(noisy_rows) < len(noisy):
                    found.new_boxes.append(noisy[np.delete(np.arange(len(noisy)), noisy_rows)])
                found.can_be_exchanged[~np.isin(_ids(reference), _ids(noisy))] = True
                found.substitutes.append(noisy[~np.isin(_ids(noisy), _ids(reference))])
        return found

    def _infer(self, run: int, level: float) -> list[Array]:
        tensor = self._photo.input(self._hypothesis)
        grey_step = GREY_STEPS[self._hypothesis.recipe.normalization]
        noise = _unit_noise(tensor.shape, run) * np.float32(level * _INPUT_NOISE * grey_step)
        return self._photo.comparison.pipeline.infer(tensor + noise, threads=1)


@functools.lru_cache(maxsize=8 * NUM_RUNS)
def _unit_noise(shape: tuple[int, ...], seed: int) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _overlaps_any(detections: Detections, results: list[Detections], min_iou: float) -> Array:
    """Return for each detection whether any of the results has a box of its class in its place."""
    overlaps = np.zeros(len(detections), bool)
    for result in filter(len, results):
        same_class = detections.class_id[:, None] == result.class_id
        overlaps |= (same_class & (box_iou(detections.xyxy, result.xyxy) > min_iou)).any(axis=1)
    return overlaps


def _ids(detections: Detections) -> Array:
    """Return a number for each detection that is the same for the same anchor and class."""
    return np.asarray((detections.anchor_index.astype(np.int64) << 20) + detections.class_id)


def changes_by_anchor(reference: Detections, changed: Detections) -> Array:
    """Return ``[N, 5]``: how the corners and the score of each reference detection have changed.

    A row is NaN if ``changed`` has no detection with the same anchor and class.
    """
    _, rows, changed_rows = np.intersect1d(_ids(reference), _ids(changed), return_indices=True)
    changes = np.full((len(reference), 5), np.nan)
    changes[rows, :4] = changed.xyxy[changed_rows] - reference.xyxy[rows]
    changes[rows, 4] = changed.confidence[changed_rows] - reference.confidence[rows]
    return changes
