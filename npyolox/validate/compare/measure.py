"""Step 1: pair the port's boxes with the reference's, and judge each against its own tolerance.

A sample of photos first gives the port's `Noise`. A box's tolerance is then a multiple of that
noise level times the box's spread (see `sensitivity`), plus the port's rounding. The result is one
table with a row for each box, which `describe` searches for patterns.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npyolox._base.arrays import Array
from npyolox.detections import Detections
from npyolox.ops.grid import make_grid
from npyolox.validate.compare.hypothesis import Hypothesis
from npyolox.validate.compare.pairing import Rounding, box_scales, pair_boxes, score_scales
from npyolox.validate.compare.replay import ComparedPhoto
from npyolox.validate.compare.sensitivity import NUM_RUNS, Borderline, NoisyRuns

# On four networks, TF32 and fp16 had noise levels of 0.2 to 0.9, and bf16 had 2.2 to 6.3.
MAX_AGREEING_NOISE = 1.5
# Above this level, the noise is more than bf16 caused on any of those networks.
HIGH_NOISE = 8
# Healthy int8 models stay below this level. Above it, the network or its input is another one.
MAX_NUMERIC_NOISE = 25
# Below this level a result is exact up to float32, so noise can hardly change which boxes it has.
EXACT_NOISE = 0.1
# Among 100 boxes, noise moves none by more than this many standard deviations.
_TOLERANCE_IN_STDS = 8
# Noise moves boxes and scores alike. On those networks, their levels were within this factor.
_MAX_LEVEL_RATIO = 2
# The median of the absolute value of a normal variable is this many standard deviations.
_NORMAL_MEDIAN = 0.6745
# To save time, a photo gets more than this many noisy runs only if some box seems to be wrong.
_FIRST_RUNS = 2
# No borderline boxes are looked for in a photo with more wrong boxes than this, if most are wrong.
_HOPELESS_ERRORS = 20
# After each chunk of a large folder, the verdict may be certain, which ends the noisy runs.
_PHOTOS_PER_CHUNK = 200


class Status(enum.IntEnum):
    """How a box fared. All after ``BORDERLINE`` are errors."""

    MATCHED = 0
    BORDERLINE = 1  # The box is absent from one result, or differs, and noise explains that.
    MOVED = 2  # A corner or the score is outside the tolerance.
    WRONG_CLASS = 3
    MISSING = 4
    EXTRA = 5
    INVALID = 6  # The port's box contains NaN or infinity.


# The table has a row for each box of the reference, and one for each unpaired box of the port.
BOX_ROW = np.dtype(
    [
        ("photo", np.int32),  # This is an index into the list of photos.
        ("status", np.int8),
        ("reference_index", np.int32),  # This and the next are -1 where there is no such box.
        ("port_index", np.int32),
        ("xyxy", np.float64, 4),  # These three are the reference's, except for an extra box.
        ("score", np.float64),
        ("class_id", np.int64),
        ("stride", np.int32),  # This is 0 if the stride is unknown.
        ("photo_size", np.float64, 2),  # This is the width and the height.
        ("residual", np.float64, 5),  # This is the port's corners and score minus the reference's.
        ("scale", np.float64, 2),  # The last three each have a value for corners and for the score.
        ("spread", np.float64, 2),
        ("tolerance", np.float64, 2),
    ]
)


@dataclass(frozen=True)
class Noise:
    """How precise a port is.

    Attributes:
        level: Its typical residual, in spreads.
        highest_level: The highest of the three separate levels of position, size and score.
        typical_spread: ``[2]`` the median spread of corners and of scores, relative to their scale.
        rounding: The step between the numbers that it prints.
        corner_offset: -0.5 if its corners are truncated to whole numbers, and otherwise 0.
    """

    level: float
    highest_level: float
    typical_spread: Array
    rounding: Rounding
    corner_offset: float

    @property
    def allowed_level(self) -> float:
        """The level that tolerances use. Level 1 is always allowed, as for another JPEG decoder."""
        return min(max(self.level, 1), MAX_NUMERIC_NOISE)

    @property
    def name(self) -> str:
        """What the noise looks like, for the report."""
        if self.level > MAX_AGREEING_NOISE:
            return "bf16 or int8" if self.level <= MAX_NUMERIC_NOISE else "no numeric noise"
        names = ["whole-number boxes"] if self.rounding.box == 1 else []
        if self.level > EXACT_NOISE:
            names.append("TF32, fp16 or another JPEG decoder")
        return " and ".join(names) or "float32"

    def residuals(self, rows: Array) -> Array:
        """Return the ``[N, 5]`` residuals of paired rows, without the bias of truncation."""
        residuals: Array = rows["residual"].copy()
        residuals[:, :4] -= self.corner_offset * np.sign(rows["xyxy"])
        return residuals

    def errors_and_stds(self, rows: Array, level: float) -> tuple[Array, Array, Array]:
        """Return three ``[N, 5]`` arrays for the x shift, y shift, width, height and score.

        They are each pair's error in those quantities, and the standard deviations of that error
        which noise of this level and the port's rounding cause.
        """
        x1, y1, x2, y2, score = self.residuals(rows).T
        errors = np.column_stack([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, score])
        factors = np.array([0.5**0.5, 0.5**0.5, 2**0.5, 2**0.5, 1])
        from_noise = level * rows["spread"][:, [0, 0, 0, 0, 1]] * factors
        from_rounding = np.array(self.rounding)[[0, 0, 0, 0, 1]] / 12**0.5 * factors
        return errors, from_noise, np.broadcast_to(from_rounding, errors.shape)


@dataclass
class Measurement:
    """The result of this step.

    Attributes:
        rows: The table of boxes, whose columns are those of `BOX_ROW`.
        names, references, port_results: Each photo's name, and its two sets of detections.
        user_tolerances: Which of ``box`` and ``score`` were judged by the user's tolerance.
    """

    rows: Array
    noise: Noise
    names: list[str]
    references: list[Detections]
    port_results: list[Detections]
    user_tolerances: set[str]

    @property
    def is_precise(self) -> bool:
        """Whether the noise is small enough to agree. A user's tolerance accepts any noise."""
        return bool(self.user_tolerances) or self.noise.level <= MAX_AGREEING_NOISE


def is_paired(rows: Array) -> Array:
    return np.asarray((rows["reference_index"] >= 0) & (rows["port_index"] >= 0))


def is_comparable(rows: Array) -> Array:
    """Return which rows are pairs of one class, with finite numbers and no borderline box."""
    return np.isin(rows["status"], (Status.MATCHED, Status.MOVED))


def is_error(rows: Array) -> Array:
    return np.asarray(rows["status"] > Status.BORDERLINE)


def measure(
    sample: Sequence[ComparedPhoto],
    hypothesis: Hypothesis,
    all_names: Iterable[str] = (),
    load: Callable[[str], ComparedPhoto] | None = None,
) -> Measurement:
    """Find the port's noise on a sample of photos, and judge the boxes of all photos.

    Args:
        all_names, load: The photos of a folder that may be larger than the sample, and a function
            that loads one. Those outside the sample get noisy runs only if they need them.
    """
    comparison = sample[0].comparison
    sampled_names = {photo.name for photo in sample}
    other_photos = [name for name in all_names if name not in sampled_names]
    pairings = comparison.map(lambda photo: _PairedPhoto(photo, hypothesis), sample)
    comparison.map(lambda pairing: pairing.measure_spreads(_FIRST_RUNS), pairings)
    noise = _noise_of_pairs(pairings)
    mean_boxes = np.mean([len(pairing.rows) for pairing in pairings])
    # Residuals divided by spreads have a t distribution, whose extremes grow with this power.
    num_boxes = mean_boxes * (len(sample) + len(other_photos))
    limit = _TOLERANCE_IN_STDS * max(num_boxes / 100, 1) ** (1 / NUM_RUNS)
    comparison.map(lambda pairing: pairing.judge(noise, limit, [_FIRST_RUNS, NUM_RUNS]), pairings)

    def judge_lazily(run_counts: Sequence[int], name: str) -> _PairedPhoto:
        assert load is not None
        pairing = _PairedPhoto(load(name), hypothesis)
        pairing.judge(noise, limit, run_counts)
        pairing.photo.release_tensors()
        return pairing

    for start in range(0, len(other_photos), _PHOTOS_PER_CHUNK):
        # Once many photos are wrong, the verdict is certain and the rest are only counted.
        is_decided = sum(pairing.has_errors for pairing in pairings) >= len(sample)
        run_counts = [0] if is_decided else [0, 1, NUM_RUNS]
        chunk = other_photos[start : start + _PHOTOS_PER_CHUNK]
        pairings += comparison.map(functools.partial(judge_lazily, run_counts), chunk)

    for index, pairing in enumerate(pairings):
        pairing.rows["photo"] = index
    return Measurement(
        rows=np.concatenate([pairing.rows for pairing in pairings]),
        noise=noise,
        names=[pairing.photo.name for pairing in pairings],
        references=[pairing.reference for pairing in pairings],
        port_results=[pairing.port for pairing in pairings],
        user_tolerances=comparison.tolerances.keys() & {"box", "score"},
    )


def estimate_noise(sample: Sequence[ComparedPhoto], hypothesis: Hypothesis, known: Noise) -> Noise:
    """Return the noise under another hypothesis, roughly and without any noisy runs."""
    pairings = sample[0].comparison.map(lambda photo: _PairedPhoto(photo, hypothesis), sample)
    for pairing in pairings:
        pairing.rows["spread"] = known.typical_spread * pairing.rows["scale"]
    rows = np.concatenate([pairing.rows for pairing in pairings])
    has_only_unpaired_boxes = len(rows) > 0 and not is_paired(rows).any()
    if has_only_unpaired_boxes:
        return replace(known, level=np.inf, highest_level=np.inf)
    return _noise_of_pairs(pairings)


class _PairedPhoto:
    """The rows of the table for one photo. Pairing happens at once, and `judge` completes them."""

    def __init__(self, photo: ComparedPhoto, hypothesis: Hypothesis) -> None:
        self.has_errors = False
        self._num_runs = 0
        self.photo = photo
        self.reference = photo.detect(hypothesis)
        self.port = photo.port_result(hypothesis)
        self._hypothesis = hypothesis

        reference_rows, port_rows = pair_boxes(self.reference, self.port, loosely=True)
        extra_rows = np.delete(np.arange(len(self.port)), port_rows)
        count = len(self.reference)
        rows = self.rows = np.zeros(count + len(extra_rows), BOX_ROW)
        rows["reference_index"] = np.concatenate([np.arange(count), np.full(len(extra_rows), -1)])
        rows["port_index"] = np.concatenate([np.full(count, -1), extra_rows])
        rows["port_index"][reference_rows] = port_rows
        for column, field in (("xyxy", "xyxy"), ("score", "confidence"), ("class_id", "class_id")):
            extra_values = getattr(self.port, field)[extra_rows]
            rows[column] = np.concatenate([getattr(self.reference, field), extra_values])
        port_values = np.column_stack([self.port.xyxy, self.port.confidence])[port_rows]
        reference_values = np.column_stack([rows["xyxy"], rows["score"]])[reference_rows]
        rows["residual"][reference_rows] = port_values - reference_values

        letterbox = photo.letterbox(hypothesis)
        rows["photo_size"] = letterbox.image_shape[::-1]
        rows["scale"][:, 0] = box_scales(rows["xyxy"], min(letterbox.scale))
        rows["scale"][:, 1] = score_scales(rows["score"])
        if strides := photo.comparison.pipeline.info.strides:
            grid = make_grid(letterbox.input_shape, strides)
            rows["stride"][:count] = grid[2, self.reference.anchor_index]

    def measure_spreads(self, num_runs: int) -> None:
        if num_runs > self._num_runs and len(self.reference) > 0:
            runs = NoisyRuns.of(self.photo, self._hypothesis)
            spreads = runs.spreads(self._hypothesis, self.reference, num_runs)
            self.rows["spread"][: len(self.reference)] = spreads
            self._num_runs = num_runs

    def judge(self, noise: Noise, limit: float, run_counts: Sequence[int]) -> None:
        """Set each row's status, allowing ``limit`` standard deviations.

        Each number of noisy runs is tried in turn, until no box seems to be wrong.
        """
        rows = self.rows
        for num_runs in run_counts:
            self.measure_spreads(num_runs)
            # A spread from a few runs can be too small by chance, so none is below the typical one.
            rows["spread"] = np.fmax(rows["spread"], noise.typical_spread * rows["scale"])
            rows["tolerance"] = limit * noise.allowed_level * rows["spread"]
            self._set_statuses(noise, borderline=None)
            if is_error(rows).sum() > max(len(rows) / 2, _HOPELESS_ERRORS):
                return
            if self.has_errors and num_runs > 0:
                score_errors = abs(rows["residual"][:, 4]) - noise.rounding.score
                is_exact = noise.level < EXACT_NOISE and (score_errors < rows["spread"][:, 1]).all()
                level = limit * (2 * EXACT_NOISE if is_exact else noise.allowed_level)
                runs = NoisyRuns.of(self.photo, self._hypothesis)
                self._set_statuses(
                    noise, runs.find_borderline(self._hypothesis, self.reference, level, num_runs)
                )
            if not self.has_errors:
                return

    def _set_statuses(self, noise: Noise, borderline: Borderline | None) -> None:
        rows = self.rows
        has_reference, has_port = rows["reference_index"] >= 0, rows["port_index"] >= 0
        port_rows = rows["port_index"][has_port]
        max_moves = np.zeros((len(rows), 2))
        # A mismatch is borderline if noise can remove the reference's box and add the port's. Where
        # a row has only one of the two boxes, the condition on the other is met from the start.
        can_vanish, can_appear = ~has_reference, ~has_port
        if borderline is not None:
            max_moves[has_reference] = borderline.max_moves
            can_vanish[has_reference] = borderline.can_vanish
            can_appear[has_port] = borderline.can_appear(self.port)[port_rows]
            pairs = rows[is_paired(rows)]
            is_exchange = borderline.can_be_exchanged[pairs["reference_index"]]
            is_exchange &= borderline.can_substitute(self.port)[pairs["port_index"]]
            can_vanish[is_paired(rows)] |= is_exchange
            can_appear[is_paired(rows)] |= is_exchange
            # Much noise can lift a box over the threshold that no noisy run happened to lift.
            if noise.level > MAX_AGREEING_NOISE:
                margins = rows["score"] - self._hypothesis.preset.conf
                max_lifts = borderline.max_level * rows["spread"][:, 1]
                can_appear |= ~has_reference & (margins >= 0) & (margins < max_lifts)

        statuses = np.where(self._is_within(noise, max_moves), Status.MATCHED, Status.MOVED)
        has_other_class = self.port.class_id[port_rows] != rows["class_id"][has_port]
        statuses[np.flatnonzero(has_port)[has_other_class]] = Status.WRONG_CLASS
        statuses[~has_port] = Status.MISSING
        statuses[~has_reference] = Status.EXTRA
        statuses[(statuses != Status.MATCHED) & can_vanish & can_appear] = Status.BORDERLINE
        values = np.column_stack([rows["xyxy"], rows["score"], rows["residual"]])
        statuses[~np.isfinite(values).all(axis=1)] = Status.INVALID
        rows["status"] = statuses
        self.has_errors = bool(is_error(rows).any())

    def _is_within(self, noise: Noise, max_moves: Array) -> Array:
        """Return for each row whether its corners and its score are within their tolerances."""
        user_tolerances = self.photo.comparison.tolerances
        is_within = np.ones(len(self.rows), bool)
        for index, (name, columns) in enumerate((("box", slice(0, 4)), ("score", slice(4, 5)))):
            tolerance, max_move = self.rows["tolerance"][:, index], max_moves[:, index]
            if name in user_tolerances:
                # A jump far beyond the measured tolerance means that NMS kept another anchor.
                jump = np.where(max_move > 2 * tolerance, max_move, 0)
                limit = np.maximum(user_tolerances[name], jump)
                residuals = self.rows["residual"]
            else:
                limit = np.maximum(tolerance, max_move) + noise.rounding[index] / 2
                residuals = noise.residuals(self.rows)
            is_within &= abs(residuals[:, columns]).max(axis=1) <= limit
        return is_within


def _noise_of_pairs(pairings: Sequence[_PairedPhoto]) -> Noise:
    rows = np.concatenate([pairing.rows for pairing in pairings])
    rounding = Rounding.of(pairing.port for pairing in pairings)
    reference_rows = rows[rows["reference_index"] >= 0]
    typical_spread = np.full(2, np.finfo(np.float32).eps)
    if len(reference_rows):
        relative_spreads = reference_rows["spread"] / reference_rows["scale"]
        typical_spread = np.fmax(np.median(relative_spreads, axis=0), typical_spread)
    pairs = rows[is_paired(rows) & np.isfinite(rows["residual"]).all(axis=1)]
    if len(pairs) == 0:
        return Noise(0, 0, typical_spread, rounding, 0)
    pairs["spread"] = np.fmax(pairs["spread"], typical_spread * pairs["scale"])
    # Truncation lowers a corner by 0.5 on average, and rounding to the nearest number by 0.
    is_truncated = rounding.box == 1 and np.median(pairs["residual"][:, :4]) < -0.25
    noise = Noise(0, 0, typical_spread, rounding, -0.5 if is_truncated else 0)

    # Position, size and score each give a level. A fault usually raises only one or two of them,
    # so the lower ones are trusted. One that is mostly rounding says nothing about the noise.
    errors, from_noise, from_rounding = noise.errors_and_stds(pairs, level=1)
    levels, precise_levels = [], []
    for columns in (slice(0, 2), slice(2, 4), slice(4, 5)):
        total_level = np.median(abs(errors[:, columns]) / from_noise[:, columns]) / _NORMAL_MEDIAN
        rounding_level = np.median(from_rounding[:, columns] / from_noise[:, columns])
        levels.append(float(max(total_level**2 - rounding_level**2, 0) ** 0.5))
        if rounding_level < MAX_AGREEING_NOISE or rounding_level < total_level / 2:
            precise_levels.append(levels[-1])
    levels = precise_levels or levels[-1:]
    level = min(float(np.median(levels)), _MAX_LEVEL_RATIO * min(levels))
    return replace(noise, level=level, highest_level=max(levels))
