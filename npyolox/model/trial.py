"""Let the user's photos settle what the recipe only assumes.

The true recipe gives more confident detections, so no labels are needed. Each photo is run under
the recipe and under one rival, until one of the two has a clear lead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from npyolox._base.arrays import Array
from npyolox.conventions.presets import Preset
from npyolox.conventions.recipes import Recipe
from npyolox.detections import Detections
from npyolox.errors import ImageError
from npyolox.model.pipeline import Pipeline
from npyolox.model.recognition import other_choice
from npyolox.ops.boxes import box_iou
from npyolox.photos.images import ImageLike, read_photo

TRIED_PARTS = ("normalization", "channels")  # of a recipe, in the order in which they are tried
LEAST_PHOTOS = 5  # fewer cannot give a clear lead

_RULES = Preset(conf=0.1)
_POWER = 4  # of a box's confidence; on custom models it parts recipes better than the square
_CLEAR = 2.2  # a lead, in standard errors
_LIKELY = 1.5  # enough to go on with what was assumed anyway
_LEAST_GAIN = 1.08  # the smallest that was measured for a true recipe is 1.14
_MOST_PHOTOS = 80
_MOST_IDLE = 12  # photos in a row that show nothing new
_HOPELESS_AFTER = 32  # photos, if the rival has no lead by then
_SAME_OBJECT = 0.6  # IoU
_GREY = 2  # the mean difference between red and blue, out of 255


@dataclass
class _Tally:
    """The weight of the detections under the recipe and under its rival."""

    own: float = 0
    rival: float = 0
    squares: float = 0.01  # a floor, so that next to nothing is no evidence
    photos: int = 0
    idle: int = 0

    def add(self, own: float, rival: float) -> None:
        self.own, self.rival = self.own + own, self.rival + rival
        self.squares += (rival - own) ** 2
        self.photos += 1
        self.idle = 0 if own + rival > 0.01 else self.idle + 1

    @property
    def lead(self) -> float:
        """The rival's lead, in standard errors."""
        return float((self.rival - self.own) / self.squares**0.5)

    @property
    def rival_wins(self) -> bool:
        return self.lead >= _CLEAR and self.rival >= _LEAST_GAIN * self.own

    def is_over(self, quick: bool) -> bool:
        hopeless = self.idle >= _MOST_IDLE or (self.photos >= _HOPELESS_AFTER and self.lead < 0)
        if quick and (hopeless or self.lead <= -_LIKELY):
            return True
        return self.rival_wins or self.lead <= -_CLEAR or self.photos >= _MOST_PHOTOS


def settle_recipe(
    pipeline: Pipeline, sample: Callable[[], Iterable[ImageLike]], workers: int, quick: bool
) -> Pipeline:
    """Return the pipeline with the recipe that the photos speak for, and their evidence.

    Args:
        sample: Gives the photos, anew for each question. They are read only as far as needed, so
            they should be shuffled.
        quick: Stop once the assumed recipe leads, though not clearly enough to be called known.
    """
    info = pipeline.info
    parts = [part for part in TRIED_PARTS if part in info.assumed]
    for part in parts:
        rival = other_choice(info.recipe, part)
        tally = _hold_trial(pipeline, (info.recipe, rival), sample(), workers, quick)
        if not tally.photos:
            continue
        winner, loser = (rival, info.recipe) if tally.rival_wins else (info.recipe, rival)
        gain = (tally.rival + 1e-9) / (tally.own + 1e-9)
        clear = tally.rival_wins or tally.lead <= -_CLEAR
        sentence = (
            f"on {tally.photos} photos, {getattr(winner, part)} gives "
            f"{gain if tally.rival_wins else 1 / gain:.3g} times the confidence of "
            f"{getattr(loser, part)}, which is {'a' if clear else 'no'} clear lead "
            f"({abs(tally.lead):.1f} standard errors)"
        )
        evidence = {**info.evidence, part: sentence}
        if tally.rival_wins:
            evidence["changed"] = "; ".join(filter(None, [evidence.get("changed"), sentence]))
        assumed = info.assumed - {part} if clear else info.assumed
        info = replace(info, recipe=winner, assumed=assumed, evidence=evidence)
    return replace(pipeline, info=info)


def _hold_trial(
    pipeline: Pipeline,
    recipes: tuple[Recipe, Recipe],
    sample: Iterable[ImageLike],
    workers: int,
    quick: bool,
) -> _Tally:
    rivals = [Pipeline(pipeline.model, replace(pipeline.info, recipe=r), _RULES) for r in recipes]
    threads = max(pipeline.model.threads // min(workers, 2), 1)
    by_channels, tally = recipes[0].channels != recipes[1].channels, _Tally()
    counted: list[Detections] = []

    with ThreadPoolExecutor(min(workers, 2), "npyolox") as pool:
        for pixels in _readable(sample, max(pipeline.info.input_shape)):
            if by_channels and _is_grey(pixels):
                tally.idle += 1
            else:
                runs = [pool.submit(own.detect, [pixels], threads) for own in rivals]
                results = [run.result()[0] for run in runs]
                tally.add(*(_new_weight(found, counted) for found in results))
                counted += [found[found.confidence > 0.3] for found in results]
            if tally.is_over(quick):
                break
    return tally


def _readable(sample: Iterable[ImageLike], least_side: int) -> Iterator[Array]:
    for image in sample:
        try:
            yield read_photo(image, least_side=least_side).pixels
        except ImageError:  # the job reports it in its turn
            continue


def _is_grey(pixels: Array) -> bool:
    few = pixels[:: len(pixels) // 64 + 1, :: pixels.shape[1] // 64 + 1].astype(np.int16)
    return bool(abs(few[..., 0] - few[..., 2]).mean() < _GREY)


def _new_weight(found: Detections, counted: list[Detections]) -> float:
    """Weigh the detections that no earlier photo had: a fixed camera repeats an object."""
    new = np.ones(len(found), bool)
    for earlier in counted:
        if earlier.image_shape == found.image_shape and len(earlier) and len(found):
            same = box_iou(found.xyxy, earlier.xyxy) > _SAME_OBJECT
            new &= ~(same & (found.class_id[:, None] == earlier.class_id)).any(1)
    return float((found.confidence[new].astype(np.float64) ** _POWER).sum())
