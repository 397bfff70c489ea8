"""Benchmark suite: npyolox's public functions, each on a small input and on a large input.

Nothing is compared with other libraries here. The purpose is to notice a function that is slow, or
whose time grows faster than its input.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from generated_boxes import generate_boxes
from harness import time_function
from inputs import (
    NANO_RAW_HEADS,
    TEMP_FOLDER,
    compute_network_outputs,
    join_into_batch,
    model_path,
    photo_paths,
    write_enlarged_photo,
)
from result_tables import Table

import npyolox
from npyolox import Detections
from npyolox.conventions.class_names import COCO_NAMES
from npyolox.io.results import writers
from npyolox.io.results.coco import CocoIds
from npyolox.io.results.readers import read_results
from npyolox.testing import assert_detections_close, check_nms

SMALL_PHOTO_LABEL = "0.3 megapixels"
LARGE_PHOTO_LABEL = "12 megapixels"
FEW_BOXES_LABEL = "10 boxes"
MANY_BOXES_LABEL = "1,000 boxes"
PHOTO_NAME = "a.jpg"  # the photo to which the generated detections claim to belong


def run_suite() -> list[Table]:
    photo_files = {
        SMALL_PHOTO_LABEL: photo_paths()[0],
        LARGE_PHOTO_LABEL: write_enlarged_photo(4000, 3000),
    }
    images = {label: npyolox.load_image(path) for label, path in photo_files.items()}
    detection_sets = {
        FEW_BOXES_LABEL: generate_detections(10),
        MANY_BOXES_LABEL: generate_detections(1000),
    }
    logits = {
        f"{count:,} values": np.linspace(-9, 9, count, dtype=np.float32)
        for count in (100, 1_000_000)
    }

    table = Table("Functions", ("Call", "Small", "ms", "Large", "ms"))
    add_timed_row(table, "sigmoid", npyolox.sigmoid, logits)
    add_timed_row(table, "load_image", npyolox.load_image, photo_files)
    add_preprocess_rows(table, images)
    add_timed_row(table, "detector(path)", npyolox.Detector(model_path()), photo_files)

    def draw_few_boxes(image: np.ndarray) -> object:
        return npyolox.draw_boxes(image, detection_sets[FEW_BOXES_LABEL])

    def compare_with_itself(detections: Detections) -> None:
        assert_detections_close(detections, detections)

    draw_on_small_photo = partial(npyolox.draw_boxes, images[SMALL_PHOTO_LABEL])
    add_timed_row(table, "draw_boxes, varying the photo size", draw_few_boxes, images)
    add_timed_row(table, "draw_boxes, varying the box count", draw_on_small_photo, detection_sets)
    add_timed_row(table, "str(detections)", str, detection_sets)
    add_timed_row(table, "assert_detections_close", compare_with_itself, detection_sets)
    add_file_format_rows(table, detection_sets)
    add_postprocess_rows(table)

    # `check_nms` tests an NMS function on this many random examples.
    example_counts = {"20 examples": 20, "200 examples": 200}
    add_timed_row(
        table, "check_nms", lambda count: check_nms(npyolox.nms, examples=count), example_counts
    )
    return [table]


def add_timed_row(
    table: Table, name: str, function: Callable[[Any], object], arguments_by_label: dict[str, Any]
) -> None:
    """Time a function on its small and its large argument, and add both times as one row."""
    cells = []
    for label, argument in arguments_by_label.items():
        cells += [label, time_function(function, [argument], rounds=5)]
    table.add_row(name, *cells)


def add_preprocess_rows(table: Table, images: dict[str, np.ndarray]) -> None:
    """Time `preprocess` under each recipe, which is a named set of pre-processing rules."""
    for recipe in npyolox.RECIPES:
        preprocess = partial(npyolox.preprocess, input_shape=640, recipe=recipe)
        add_timed_row(table, f"preprocess to 640, {recipe}", preprocess, images)

    # A photo with an EXIF orientation is loaded as a rotated view, whose memory is not contiguous.
    def preprocess_rotated(image: np.ndarray) -> object:
        return npyolox.preprocess(np.rot90(image), 640)

    add_timed_row(table, "preprocess to 640, rotated by EXIF", preprocess_rotated, images)


def add_file_format_rows(table: Table, detection_sets: dict[str, Detections]) -> None:
    """Time the formatting of detections as text in each file format, and reading the text back."""
    coco_ids = CocoIds(image_ids={PHOTO_NAME: 1}, category_ids=None)
    formatters_by_suffix = {
        "jsonl": lambda record: [writers.jsonl_line(record)],
        "json": lambda record: writers.coco_lines([record], coco_ids),
        "csv": lambda record: writers.csv_lines([record]),
        "txt": writers.yolo_lines,
    }
    for suffix, format_lines in formatters_by_suffix.items():
        to_text = partial(format_detections, format_lines)
        add_timed_row(table, f"write .{suffix}", to_text, detection_sets)
        result_files = {}
        for label, detections in detection_sets.items():
            result_files[label] = TEMP_FOLDER / f"{label}.{suffix}"
            result_files[label].write_text(to_text(detections))
        add_timed_row(table, f"read .{suffix}", read_results, result_files)


def format_detections(format_lines: Callable[[Any], Iterable[str]], detections: Detections) -> str:
    return "".join(format_lines(detections.to_dict()))


def add_postprocess_rows(table: Table) -> None:
    """Time decoding and post-processing on YOLOX-Nano's undecoded outputs, for two batch sizes."""
    outputs_by_photo, input_size = compute_network_outputs(NANO_RAW_HEADS)
    batches = {
        f"batch {batch_size}": join_into_batch(outputs_by_photo[:batch_size])
        for batch_size in (1, 32)
    }
    decode_outputs = partial(npyolox.decode_outputs, input_shape=input_size)
    postprocess = partial(npyolox.postprocess, input_shape=input_size)
    add_timed_row(table, "decode_outputs", decode_outputs, batches)
    add_timed_row(table, "postprocess", postprocess, batches)


def generate_detections(count: int) -> Detections:
    """Return clustered detections of COCO's classes, scaled to fit into a 640x426 photo."""
    boxes, scores = generate_boxes("clustered", count)
    scaled_boxes = boxes * 400 / boxes.max()
    class_ids = np.arange(count) % len(COCO_NAMES)
    detections = Detections.from_table(np.column_stack([scaled_boxes, scores, class_ids]))
    detections.names = COCO_NAMES
    detections.source = PHOTO_NAME
    detections.image_shape = (426, 640)
    return detections
