"""The one search for faults, which all stages use.

`Search.run` proposes faults, and `Search.keep_confirmed` drops those that a stage rejects.
A stage supplies the distance between the port and a replayed hypothesis on one photo. The search
adds, replaces and removes one fault at a time for as long as the total distance falls.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from npyolox._base.arrays import Array
from npyolox.validate.compare.causes import RANK
from npyolox.validate.compare.hypothesis import Fault, Hypothesis
from npyolox.validate.compare.replay import ComparedPhoto

# These three limits save time. Every fault is tried on the worst few photos, with fewer photos for
# those that need an inference, and only the best few faults are then tried on all photos.
_SCREENING_PHOTOS, _SCREENING_PHOTOS_FOR_INFERENCE, _FINALISTS = 4, 1, 5
# Noise makes a wrong fault fit better by chance, but by less than this share of the distance.
MIN_GAIN = 0.02
# A fault explains excess noise if replaying it divides the noise by at least this factor.
MIN_NOISE_REDUCTION = 2
_NEGLIGIBLE_RATIO = 0.05  # This share of the acceptable error in a tensor counts as no error.
_TENSOR_PHOTOS = 3  # A tensor says much more than detections do, so a few photos are enough.


class Search:
    """A search on a fixed set of photos. It remembers every distance that it has computed."""

    def __init__(
        self,
        photos: Sequence[ComparedPhoto],
        distance: Callable[[ComparedPhoto, Hypothesis], float],
    ) -> None:
        self._photos = list(photos)
        self._distance = distance
        self._cache: dict[tuple[ComparedPhoto, Hypothesis], float] = {}

    def distance(self, photo: ComparedPhoto, hypothesis: Hypothesis) -> float:
        if (photo, hypothesis) not in self._cache:
            self._cache[photo, hypothesis] = self._distance(photo, hypothesis)
        return self._cache[photo, hypothesis]

    def rank(
        self, hypotheses: Sequence[Hypothesis], photos: Sequence[ComparedPhoto] | None = None
    ) -> dict[Hypothesis, float]:
        """Return each hypothesis's total distance, the best first. Simpler ones win ties."""
        photos = self._photos if photos is None else photos
        rows = photos[0].comparison.map(
            lambda photo: [self.distance(photo, hypothesis) for hypothesis in hypotheses], photos
        )
        totals = dict(zip(hypotheses, map(sum, zip(*rows, strict=True)), strict=True))

        def order(hypothesis: Hypothesis) -> tuple[float, int, int]:
            ranks = [RANK[fault.cause] for fault in hypothesis.faults]
            return round(totals[hypothesis], 1), len(ranks), sum(ranks)

        return {hypothesis: totals[hypothesis] for hypothesis in sorted(totals, key=order)}

    def run(
        self,
        start: Hypothesis,
        faults_to_try: Callable[[Hypothesis], Sequence[Fault]],
        min_gain: float,
        look_ahead: bool = True,
    ) -> Hypothesis:
        """Return the hypothesis that is nearest to the port.

        Args:
            faults_to_try: Gives the faults to try next, or none if a hypothesis explains the port.
            min_gain: The share of the distance that a step must remove.
            look_ahead: Whether to try two steps at once if no single step gains. Two faults can
                hide each other, so that replaying just one of them changes little.
        """
        best = start
        while faults := faults_to_try(best):
            target = (1 - min_gain) * self.rank([best])[best]
            steps = self._best_steps(best, faults)
            for first_step in list(steps)[:2]:
                if look_ahead and min(steps.values()) >= target:
                    steps |= self._best_steps(first_step, faults)
            improvements = [step for step, total in steps.items() if total < target]
            if not improvements:
                break
            best = next(iter(self.rank(improvements)))
        return best

    def keep_confirmed(
        self,
        start: Hypothesis,
        found: Hypothesis,
        is_confirmed: Callable[[Hypothesis, Hypothesis], bool],
    ) -> Hypothesis:
        """Remove the faults that `run` added but that a test rejects, the least useful first.

        Args:
            is_confirmed: Takes the hypothesis without one fault and with it.
        """
        added = found.without(*start.faults).sorted_faults
        for without_one in self.rank([found.without(fault) for fault in added]):
            if not is_confirmed(without_one, found):
                # The other faults were tested together with this one, so they are tested again.
                return self.keep_confirmed(start, without_one, is_confirmed)
        return found

    def _best_steps(self, current: Hypothesis, faults: Sequence[Fault]) -> dict[Hypothesis, float]:
        """Return the most promising hypotheses that differ from this one by one fault."""
        self.rank([current])
        photos = sorted(self._photos, key=lambda photo: -self.distance(photo, current))
        steps = [
            current.without(fault) if fault in current.faults else current.with_fault(fault)
            for fault in faults
        ]
        same_input = [step for step in steps if step.input_faults == current.input_faults]
        other_input = [step for step in steps if step.input_faults != current.input_faults]
        finalists = []
        for group, count in (
            (same_input, _SCREENING_PHOTOS),
            (other_input, _SCREENING_PHOTOS_FOR_INFERENCE),
        ):
            totals = self.rank([current, *group], photos[:count])
            # Of steps with equal results, only the first is kept.
            distinct: dict[float, Hypothesis] = {round(totals[current], 2): current}
            for step, total in totals.items():
                distinct.setdefault(round(total, 2), step)
            finalists += list(distinct.values())[1 : 1 + _FINALISTS]
        # Two forms of a fault, such as two ways to clip, may differ only on the other photos.
        finalists += [step for step in same_input if len(step.faults) == len(current.faults)]
        # Ignoring EXIF has no effect on an upright photo, so the screening may have missed it.
        if any(photo.is_rotated for photo in photos):
            finalists += [step for step in other_input if step.has_cause("exif")][:1]
        return self.rank(finalists)


def most_common_forms(faults: Iterable[Fault]) -> dict[str, Fault]:
    """Return the first fault of each cause. The table lists the most common form first."""
    first_faults: dict[str, Fault] = {}
    for fault in faults:
        first_faults.setdefault(fault.cause, fault)
    return first_faults


def find_tensor_faults(
    photos: Sequence[ComparedPhoto],
    start: Hypothesis,
    faults: Sequence[Fault],
    noise_ratios: Callable[[ComparedPhoto, Hypothesis], Array],
) -> tuple[Hypothesis, float]:
    """Search for and confirm the faults in a port's tensors, on the photos that differ most.

    Args:
        noise_ratios: Returns the error of each part of a photo's tensors, as a multiple of the
            most that acceptable noise causes there.

    Returns:
        The hypothesis, and the largest such multiple that remains on any photo.
    """
    comparison = photos[0].comparison

    @functools.cache
    def ratios(photo: ComparedPhoto, hypothesis: Hypothesis) -> Array:
        return np.asarray(np.nan_to_num(noise_ratios(photo, hypothesis), nan=1e6, posinf=1e6))

    def largest_ratios(hypothesis: Hypothesis) -> list[float]:
        def largest_ratio(photo: ComparedPhoto) -> float:
            largest = float(ratios(photo, hypothesis).max())
            photo.release_tensors()
            return largest

        return comparison.map(largest_ratio, photos)

    worst_photos = [photos[i] for i in np.argsort(largest_ratios(start))[::-1][:_TENSOR_PHOTOS]]

    def pooled(hypothesis: Hypothesis) -> Array:
        return np.concatenate([ratios(photo, hypothesis) for photo in worst_photos])

    def is_confirmed(without_fault: Hypothesis, with_fault: Hypothesis) -> bool:
        before, after = pooled(without_fault).max(), pooled(with_fault).max()
        return bool(before > MIN_NOISE_REDUCTION * after)

    def distance(photo: ComparedPhoto, hypothesis: Hypothesis) -> float:
        return float(np.log1p(ratios(photo, hypothesis) / _NEGLIGIBLE_RATIO).sum())

    def faults_to_try(hypothesis: Hypothesis) -> Sequence[Fault]:
        return faults if pooled(hypothesis).max() > 2 * _NEGLIGIBLE_RATIO else []

    search = Search(worst_photos, distance)
    best = search.keep_confirmed(start, search.run(start, faults_to_try, MIN_GAIN), is_confirmed)
    return best, max(largest_ratios(best))
