"""The unknown faults of both splits: bugs that are not in the table of causes of `compare`.

Each function draws the magnitude and the target of one kind of fault. It returns None if the
trial's photos offer no suitable target. All ranges are chosen to run from subtle to gross.
"""

import random
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import onnx
from onnx import numpy_helper
from opencv_port import (
    ANCHOR,
    BOX,
    CLASS_ID,
    LOG_SIZE,
    OBJECTNESS,
    SCORE,
    list_anchor_strides,
    round_to_uint8,
)

from .port import NO_ANCHOR, Results, UnknownFault

# A group of boxes is a target only if this many boxes are inside it, and this many outside.
# Otherwise no description could be expected to single out that group.
MIN_GROUP_BOXES = 3


@dataclass(frozen=True)
class Targets:
    """What a fault can aim at: a trial's correct results, and each photo's width and height."""

    results: Results
    photo_sizes: dict[Path, tuple[int, int]]
    input_size: int

    def get_scale(self, photo: Path) -> float:
        """Return the input pixels per pixel of the photo."""
        return self.input_size / max(self.photo_sizes[photo])

    def get_orientation(self, photo: Path) -> str:
        width, height = self.photo_sizes[photo]
        if width == height:
            return "square"
        return "portrait" if height > width else "landscape"

    def list_photos_with_boxes(self) -> list[Path]:
        return [photo for photo, detections in self.results.items() if len(detections)]

    def list_groups(self, get_group: Callable[[Path, np.ndarray], Hashable]) -> list:
        """Return the groups that have enough boxes inside and outside, and span several photos."""
        photo_of_each_box: dict[Hashable, list[Path]] = {}
        for photo, detections in self.results.items():
            for detection in detections:
                photo_of_each_box.setdefault(get_group(photo, detection), []).append(photo)
        max_boxes = sum(map(len, self.results.values())) - MIN_GROUP_BOXES
        return [
            group
            for group, photos in photo_of_each_box.items()
            if MIN_GROUP_BOXES <= len(photos) <= max_boxes and len(set(photos)) > 1
        ]

    def list_strides(self) -> list[int]:
        strides = list_anchor_strides(self.input_size)
        return self.list_groups(lambda _, detection: int(strides[int(detection[ANCHOR])]))

    def list_classes(self) -> list[int]:
        return self.list_groups(lambda _, detection: int(detection[CLASS_ID]))

    def list_orientations(self) -> list[str]:
        return self.list_groups(lambda photo, _: self.get_orientation(photo))


FaultMaker = Callable[[random.Random, Targets], UnknownFault | None]


def draw_log_uniform(rng: random.Random, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def draw_factor(rng: random.Random, min_change: float, max_change: float) -> float:
    """Return a factor that enlarges or shrinks by a fraction between the two limits."""
    return (1 + draw_log_uniform(rng, min_change, max_change)) ** rng.choice([-1, 1])


def draw_shift(rng: random.Random, min_pixels: float, max_pixels: float) -> np.ndarray:
    """Return a shift in x and y, along one axis or along the diagonal."""
    direction = np.array(rng.choice([(1, 0), (0, 1), (1, 1)])) * rng.choice([-1, 1])
    return direction * round(draw_log_uniform(rng, min_pixels, max_pixels), 2)


def resize_one_level(rng: random.Random, targets: Targets) -> UnknownFault | None:
    if not targets.list_strides():
        return None
    stride = rng.choice(targets.list_strides())
    factor = draw_factor(rng, 0.01, 0.3)

    def edit(predictions: np.ndarray, strides: np.ndarray) -> None:
        predictions[strides == stride, LOG_SIZE] += np.log(factor)

    summary = f"The sizes of stride {stride} are multiplied by {factor:.3f}."
    return UnknownFault(summary, ("size",), "level", str(stride), edit_predictions=edit)


def resize_all_boxes(rng: random.Random, targets: Targets) -> UnknownFault:
    factor = draw_factor(rng, 0.005, 0.25)

    def edit(predictions: np.ndarray, strides: np.ndarray) -> None:
        predictions[:, LOG_SIZE] += np.log(factor)

    summary = f"All sizes are multiplied by {factor:.3f}."
    return UnknownFault(summary, ("size",), edit_predictions=edit)


def shift_all_boxes(rng: random.Random, targets: Targets) -> UnknownFault:
    shift = draw_shift(rng, 0.3, 12)

    def edit(results: Results) -> None:
        for photo, detections in results.items():
            detections[:, BOX] += np.tile(shift, 2) / targets.get_scale(photo)

    summary = f"All boxes are shifted by {shift} input pixels."
    return UnknownFault(summary, ("shift",), edit_results=edit)


def shift_portraits(rng: random.Random, targets: Targets) -> UnknownFault | None:
    if "portrait" not in targets.list_orientations():
        return None
    shift = draw_shift(rng, 1, 30)

    def edit(results: Results) -> None:
        for photo, detections in results.items():
            if targets.get_orientation(photo) == "portrait":
                detections[:, BOX] += np.tile(shift, 2)

    summary = f"The boxes of portrait photos are shifted by {shift} photo pixels."
    return UnknownFault(summary, ("shift",), "orientation", "portrait", edit_results=edit)


def repeat_stale_frame(rng: random.Random, targets: Targets) -> UnknownFault:
    photos = targets.list_photos_with_boxes()
    position = rng.randrange(1, len(photos))
    stale_photo = photos[position]
    earlier_photo = photos[position - 1]

    def edit(results: Results) -> None:
        results[stale_photo] = results[earlier_photo].copy()

    summary = f"{stale_photo.name} has the boxes of {earlier_photo.name}."
    return UnknownFault(
        summary, ("stale",), "photo", stale_photo.name, ("stale-output",), edit_results=edit
    )


def empty_one_photo(rng: random.Random, targets: Targets) -> UnknownFault:
    photo = rng.choice(targets.list_photos_with_boxes())

    def edit(results: Results) -> None:
        results[photo] = results[photo][:0]

    summary = f"{photo.name} has no boxes."
    return UnknownFault(summary, ("missing",), "photo", photo.name, edit_results=edit)


def drop_one_class(rng: random.Random, targets: Targets) -> UnknownFault | None:
    if not targets.list_classes():
        return None
    class_id = rng.choice(targets.list_classes())

    def edit(results: Results) -> None:
        for photo, detections in results.items():
            results[photo] = detections[detections[:, CLASS_ID] != class_id]

    summary = f"Class {class_id} is dropped."
    return UnknownFault(summary, ("missing",), "class", str(class_id), edit_results=edit)


def relabel_one_class(rng: random.Random, targets: Targets) -> UnknownFault | None:
    if not targets.list_classes():
        return None
    class_id = rng.choice(targets.list_classes())
    wrong_id = class_id - 1 if class_id else 2

    def edit(results: Results) -> None:
        for detections in results.values():
            detections[detections[:, CLASS_ID] == class_id, CLASS_ID] = wrong_id

    summary = f"Class {class_id} is reported as {wrong_id}."
    return UnknownFault(
        summary, ("class",), "class", str(class_id), ("wrong-classes",), edit_results=edit
    )


def drop_small_boxes(rng: random.Random, targets: Targets) -> UnknownFault:
    def measure_areas(detections: np.ndarray) -> np.ndarray:
        x1, y1, x2, y2 = detections[:, BOX].T
        return (x2 - x1) * (y2 - y1)

    areas = np.sort(measure_areas(np.vstack(list(targets.results.values()))))
    dropped_count = max(MIN_GROUP_BOXES, round(len(areas) * draw_log_uniform(rng, 0.05, 0.5)))
    min_area = areas[dropped_count - 1 : dropped_count + 1].mean()

    def edit(results: Results) -> None:
        for photo, detections in results.items():
            results[photo] = detections[measure_areas(detections) >= min_area]

    summary = f"Boxes of less than {min_area:.0f} square photo pixels are dropped."
    return UnknownFault(summary, ("missing",), "size", edit_results=edit)


def scale_all_scores(rng: random.Random, targets: Targets) -> UnknownFault:
    factor = 1 - draw_log_uniform(rng, 0.004, 0.3)

    def edit(results: Results) -> None:
        for detections in results.values():
            detections[:, SCORE] *= factor

    summary = f"The reported scores are multiplied by {factor:.3f}."
    return UnknownFault(summary, ("score",), edit_results=edit)


def scale_scores_of_one_level(rng: random.Random, targets: Targets) -> UnknownFault | None:
    if not targets.list_strides():
        return None
    stride = rng.choice(targets.list_strides())
    factor = 1 - draw_log_uniform(rng, 0.01, 0.25)

    def edit(predictions: np.ndarray, strides: np.ndarray) -> None:
        predictions[strides == stride, OBJECTNESS] *= factor

    summary = f"The objectness of stride {stride} is multiplied by {factor:.3f}."
    return UnknownFault(summary, ("score",), "level", str(stride), edit_predictions=edit)


def repeat_first_box(rng: random.Random, targets: Targets) -> UnknownFault:
    def edit(results: Results) -> None:
        for photo, detections in results.items():
            repeated = detections[:1].copy()
            repeated[:, ANCHOR] = NO_ANCHOR
            results[photo] = np.vstack([detections, repeated])

    summary = "The first box of each photo is written twice."
    return UnknownFault(summary, ("extra",), edit_results=edit)


def write_nan_corners(rng: random.Random, targets: Targets) -> UnknownFault:
    photos = rng.sample(targets.list_photos_with_boxes(), rng.randint(1, 3))

    def edit(results: Results) -> None:
        for photo in photos:
            results[photo][:1, BOX] = np.nan

    summary = f"The first box of {len(photos)} photos has NaN corners."
    return UnknownFault(summary, ("invalid",), edit_results=edit)


def perturb_weights(rng: random.Random, targets: Targets) -> UnknownFault:
    relative_error = draw_log_uniform(rng, 0.003, 0.06)
    seed = rng.getrandbits(32)

    def edit(model_bytes: bytes) -> bytes:
        model = onnx.load_from_string(model_bytes)
        weight_names = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
        weight_rng = np.random.default_rng(seed)
        for tensor in model.graph.initializer:
            if tensor.name in weight_names:
                weights = numpy_helper.to_array(tensor)
                weights = weights * weight_rng.normal(1, relative_error, weights.shape)
                tensor.CopyFrom(numpy_helper.from_array(weights.astype(np.float32), tensor.name))
        return model.SerializeToString()

    summary = f"The network is another one, whose weights differ by {relative_error:.1%}."
    return UnknownFault(summary, ("scatter",), edit_model=edit)


def apply_gamma(rng: random.Random, targets: Targets) -> UnknownFault:
    gamma = draw_factor(rng, 0.03, 1.2)

    def edit(photo: np.ndarray) -> np.ndarray:
        return round_to_uint8(255 * (np.arange(256) / 255) ** gamma)[photo]

    return UnknownFault(f"The photo has a gamma of {gamma:.2f}.", ("scatter",), edit_photo=edit)


def blur_photo(rng: random.Random, targets: Targets) -> UnknownFault:
    sigma = draw_log_uniform(rng, 0.5, 3)

    def edit(photo: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(photo, (0, 0), sigma)

    summary = f"The photo is blurred with a sigma of {sigma:.2f} pixels."
    return UnknownFault(summary, ("scatter",), edit_photo=edit)


TUNING_FAULTS: tuple[FaultMaker, ...] = (
    resize_one_level,
    resize_all_boxes,
    shift_all_boxes,
    shift_portraits,
    repeat_stale_frame,
    empty_one_photo,
    drop_one_class,
    relabel_one_class,
    drop_small_boxes,
    scale_all_scores,
    scale_scores_of_one_level,
    repeat_first_box,
    write_nan_corners,
    perturb_weights,
    apply_gamma,
    blur_photo,
)
