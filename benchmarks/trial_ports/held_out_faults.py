"""The unknown faults that only the split `held-out` has.

Do not read further if you are tuning `compare` and that split has not been graded yet.

The functions have the same form as those of unknown_faults.py.
"""

import random
from pathlib import Path

import cv2
import numpy as np
from opencv_port import BOX, CENTRE_OFFSET, CLASS_ID

from .port import NO_ANCHOR, Results, UnknownFault
from .unknown_faults import (
    MIN_GROUP_BOXES,
    FaultMaker,
    Targets,
    draw_factor,
    draw_log_uniform,
    draw_shift,
)


def clip_inside_photo(rng: random.Random, targets: Targets) -> UnknownFault:
    margin = round(draw_log_uniform(rng, 4, 50))

    def edit(results: Results) -> None:
        for photo, detections in results.items():
            max_corners = np.tile(targets.photo_sizes[photo], 2) - margin
            detections[:, BOX] = detections[:, BOX].clip(margin, max_corners)

    summary = f"The boxes are clipped {margin} pixels inside the photo's edges."
    return UnknownFault(summary, ("clipping",), true_causes=("clip",), edit_results=edit)


def add_phantom_box(rng: random.Random, targets: Targets) -> UnknownFault:
    corner = np.array([rng.uniform(0, 150), rng.uniform(0, 150)])
    size = np.array([rng.uniform(20, 150), rng.uniform(20, 150)])
    score = rng.uniform(0.27, 0.9)
    class_id = np.vstack(list(targets.results.values()))[:, CLASS_ID].min()
    phantom = [*corner, *(corner + size), score, class_id, NO_ANCHOR]

    def edit(results: Results) -> None:
        for photo, detections in results.items():
            results[photo] = np.vstack([detections, phantom])

    summary = f"Every photo has the same leftover box, with a score of {score:.2f}."
    return UnknownFault(summary, ("extra",), edit_results=edit)


def resize_heights_on_landscapes(rng: random.Random, targets: Targets) -> UnknownFault | None:
    if "landscape" not in targets.list_orientations():
        return None
    factor = draw_factor(rng, 0.01, 0.35)

    def edit(results: Results) -> None:
        for photo, detections in results.items():
            if targets.get_orientation(photo) == "landscape":
                x1, y1, x2, y2 = detections[:, BOX].T
                growth = (y2 - y1) * (factor - 1) / 2
                detections[:, BOX] = np.column_stack([x1, y1 - growth, x2, y2 + growth])

    summary = f"The heights of the boxes on landscape photos are multiplied by {factor:.3f}."
    return UnknownFault(summary, ("size",), "orientation", "landscape", edit_results=edit)


def shift_one_level(rng: random.Random, targets: Targets) -> UnknownFault | None:
    if not targets.list_strides():
        return None
    stride = rng.choice(targets.list_strides())
    shift = draw_shift(rng, 0.05, 1)

    def edit(predictions: np.ndarray, strides: np.ndarray) -> None:
        predictions[strides == stride, CENTRE_OFFSET] += shift

    summary = f"The grid of stride {stride} is shifted by {shift} cells."
    return UnknownFault(summary, ("shift",), "level", str(stride), edit_predictions=edit)


def shift_one_photo(rng: random.Random, targets: Targets) -> UnknownFault | None:
    photos = [photo for photo, boxes in targets.results.items() if len(boxes) >= MIN_GROUP_BOXES]
    if not photos:
        return None
    photo = rng.choice(photos)
    shift = draw_shift(rng, 1.5, 30)

    def edit(results: Results) -> None:
        results[photo][:, BOX] += np.tile(shift, 2)

    summary = f"The boxes of {photo.name} are shifted by {shift} photo pixels."
    return UnknownFault(summary, ("shift",), "photo", photo.name, edit_results=edit)


def drop_boxes_on_the_right(rng: random.Random, targets: Targets) -> UnknownFault:
    def measure_positions(photo: Path, detections: np.ndarray) -> np.ndarray:
        """Return the x of each box's centre, as a fraction of the photo's width."""
        x1, _, x2, _ = detections[:, BOX].T
        width, _ = targets.photo_sizes[photo]
        return (x1 + x2) / 2 / width

    positions = np.hstack([measure_positions(*item) for item in targets.results.items()])
    descending = np.sort(positions)[::-1]
    dropped_count = max(MIN_GROUP_BOXES, round(len(positions) * draw_log_uniform(rng, 0.1, 0.5)))
    max_position = descending[dropped_count - 1 : dropped_count + 1].mean()

    def edit(results: Results) -> None:
        for photo, detections in results.items():
            results[photo] = detections[measure_positions(photo, detections) <= max_position]

    summary = f"Boxes whose centre lies beyond {max_position:.0%} of the width are dropped."
    return UnknownFault(summary, ("missing",), "position", edit_results=edit)


def scale_x_coordinates(rng: random.Random, targets: Targets) -> UnknownFault:
    factor = draw_factor(rng, 0.003, 0.08)

    def edit(results: Results) -> None:
        for detections in results.values():
            detections[:, BOX] *= [factor, 1, factor, 1]

    summary = f"All x coordinates are multiplied by {factor:.3f}."
    return UnknownFault(summary, ("shift", "size"), edit_results=edit)


def recompress_photo(rng: random.Random, targets: Targets) -> UnknownFault:
    quality = rng.randint(15, 85)

    def edit(photo: np.ndarray) -> np.ndarray:
        _, jpeg = cv2.imencode(".jpg", photo, [cv2.IMWRITE_JPEG_QUALITY, quality])
        return cv2.imdecode(jpeg, cv2.IMREAD_COLOR)

    summary = f"The photo is compressed again, as a JPEG of quality {quality}."
    return UnknownFault(summary, ("scatter",), edit_photo=edit)


HELD_OUT_FAULTS: tuple[FaultMaker, ...] = (
    clip_inside_photo,
    add_phantom_box,
    resize_heights_on_landscapes,
    shift_one_level,
    shift_one_photo,
    drop_boxes_on_the_right,
    scale_x_coordinates,
    recompress_photo,
)
