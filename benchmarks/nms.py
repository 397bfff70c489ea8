"""Benchmark suite: NMS and IoU on generated boxes, on one thread.

It compares npyolox with its peers (other libraries), and checks that time and memory grow in
proportion to the number of boxes. That check uses the arrangements of boxes that are hardest for
NMS, such as all boxes in one place or in one row. A scene is one generated set of boxes.
"""

from __future__ import annotations

import tracemalloc
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import peers
from generated_boxes import ARRANGEMENTS, generate_boxes
from harness import time_function, time_implementations
from result_tables import NPYOLOX, ComparisonTable, Table

import npyolox

BOX_COUNTS = (1_000, 10_000, 100_000)
IOU_THRESHOLD = 0.45
# Another NMS agrees with npyolox if their results differ in at most this fraction of the kept
# boxes. The value is chosen, not measured.
MAX_DIFFERING_FRACTION = 0.001

WEIGHTED_NMS = "weighted_nms"
R_TREE_PEER = "powerboxes"  # the library whose NMS uses an R-tree
PEER_FUNCTIONS = {
    "torchvision": peers.nms_torchvision,
    "OpenCV": peers.nms_opencv,
    R_TREE_PEER: peers.nms_powerboxes_rtree,
}
# This extra arrangement consists of clustered boxes with class ids, on which per-class NMS is run.
MANY_CLASSES = "1,000 classes"


def run_suite() -> list[Table]:
    comparison_table = ComparisonTable("NMS and IoU")
    # Larger scenes take longer, so fewer of them are timed.
    add_nms_rows(comparison_table, box_count=1_000, scene_count=40, rounds=7)
    add_nms_rows(comparison_table, box_count=10_000, scene_count=6, rounds=7)
    add_nms_rows(comparison_table, box_count=100_000, scene_count=1, rounds=3)
    add_iou_row(comparison_table)
    return [comparison_table, measure_scaling(), measure_postprocess_on_random_logits()]


def add_nms_rows(table: ComparisonTable, box_count: int, scene_count: int, rounds: int) -> None:
    """Compare `nms` with other libraries, and `weighted_nms` with `nms`, on clustered boxes.

    `weighted_nms` averages each kept box with the boxes that it suppresses.
    """
    scenes = [generate_boxes("clustered", box_count, seed) for seed in range(scene_count)]
    scene_arguments = [(boxes, scores, IOU_THRESHOLD) for boxes, scores in scenes]
    functions = {NPYOLOX: npyolox.nms}
    if peers.INSTALLED:
        for name, function in PEER_FUNCTIONS.items():
            check_same_boxes_are_kept(name, function, *scenes[0])
            functions[name] = function
    functions[WEIGHTED_NMS] = npyolox.weighted_nms

    implementations = {
        name: partial(call_unpacked, function) for name, function in functions.items()
    }
    times = time_implementations(implementations, scene_arguments, rounds)
    nms_time = times.pop(NPYOLOX)
    weighted_nms_time = times.pop(WEIGHTED_NMS)
    r_tree_time = times.pop(R_TREE_PEER, None)
    # `times` now holds only the remaining peers.

    label = f"nms, {box_count:,} boxes"
    table.add_comparison(label, nms_time, times)
    # An R-tree is meant for very many boxes, so it is reported for the largest count only.
    if r_tree_time is not None and box_count == max(BOX_COUNTS):
        table.add_comparison(f"{label}: the R-tree", nms_time, {R_TREE_PEER: r_tree_time})
    table.add_comparison(
        f"weighted_nms, {box_count:,} boxes",
        weighted_nms_time,
        {"our nms": nms_time},
        in_plot=False,
    )


def check_same_boxes_are_kept(
    name: str, nms_function: Callable[..., Any], boxes: np.ndarray, scores: np.ndarray
) -> None:
    """Exit with a message unless another library's NMS keeps the same boxes as npyolox."""
    expected = set(npyolox.nms(boxes, scores, IOU_THRESHOLD).tolist())
    actual = set(np.asarray(nms_function(boxes, scores, IOU_THRESHOLD)).tolist())
    if len(expected.symmetric_difference(actual)) > MAX_DIFFERING_FRACTION * len(expected):
        raise SystemExit(f"{name} disagrees with npyolox on a scene of {len(boxes)} boxes")


def add_iou_row(table: ComparisonTable) -> None:
    """Compare `box_iou` with torchvision's, on pairs of different scenes."""
    scene_pairs = []
    for seed in range(8):
        boxes1, _ = generate_boxes("clustered", 1000, seed)
        boxes2, _ = generate_boxes("clustered", 1000, seed + 9)  # a seed that boxes1 never has
        scene_pairs.append((boxes1, boxes2))
    implementations = {NPYOLOX: partial(call_unpacked, npyolox.box_iou)}
    if peers.INSTALLED:
        expected = npyolox.box_iou(*scene_pairs[0])
        actual = peers.box_iou_torchvision(*scene_pairs[0])
        if not np.allclose(expected, actual, atol=1e-6):
            raise SystemExit("torchvision's box_iou disagrees with npyolox")
        implementations["torchvision"] = partial(call_unpacked, peers.box_iou_torchvision)

    times = time_implementations(implementations, scene_pairs)
    npyolox_time = times.pop(NPYOLOX)
    table.add_comparison("box_iou, 1,000 x 1,000", npyolox_time, times)


def measure_scaling() -> Table:
    """Time NMS on ever more boxes in each arrangement.

    The "worst step" is the largest factor by which the time grows for ten times as many boxes. It
    is about 10 for linear growth, and 100 for quadratic growth.
    """
    time_headings = [f"{count:,}: ms" for count in BOX_COUNTS]
    memory_heading = f"{max(BOX_COUNTS):,}: MB"
    table = Table("How NMS scales", ("Boxes", *time_headings, "Worst step", memory_heading))
    for arrangement in [*ARRANGEMENTS, MANY_CLASSES]:
        times = []
        for box_count in BOX_COUNTS:
            run_nms = bind_nms_to_boxes(arrangement, box_count)
            calls_per_round = 1 + 10_000 // box_count  # short calls are repeated, to reduce noise
            times.append(time_function(run_nms, [IOU_THRESHOLD] * calls_per_round))
        worst_step = max(later / earlier for earlier, later in pairwise(times))
        run_largest_nms = bind_nms_to_boxes(arrangement, max(BOX_COUNTS))
        megabytes = measure_peak_megabytes(run_largest_nms, IOU_THRESHOLD)
        table.add_row(arrangement, *times, f"{worst_step:.1f}x", megabytes)
    return table


def bind_nms_to_boxes(arrangement: str, box_count: int) -> Callable[[float], np.ndarray]:
    """Generate boxes, and return a function that runs NMS on them at a given IoU threshold."""
    if arrangement == MANY_CLASSES:
        boxes, scores = generate_boxes("clustered", box_count)
        # Five consecutive boxes share a class, so each cluster of ten boxes has two classes.
        class_ids = np.arange(box_count) // 5 % 1000
        return partial(npyolox.batched_nms, boxes, scores, class_ids)
    boxes, scores = generate_boxes(arrangement, box_count)
    return partial(npyolox.nms, boxes, scores)


def measure_postprocess_on_random_logits() -> Table:
    """Measure `postprocess` when many anchors, or all of them, pass the confidence threshold."""
    header = ("postprocess on random 80-class logits", "Candidates", "ms", "MB")
    table = Table("Post-processing with many candidates", header)
    rng = np.random.default_rng(0)
    cases = [(1, 640, 0), (1, 1280, 0), (1, 640, 0.25), (32, 640, 0.25)]
    for batch_size, input_size, conf in cases:
        heads = generate_random_heads(rng, batch_size, input_size)
        postprocess = partial(npyolox.postprocess, input_shape=input_size, conf=conf)
        # At an IoU threshold of 1, NMS removes nothing, so every candidate is returned.
        candidate_count = sum(len(detections) for detections in postprocess(heads, iou=1))
        table.add_row(
            f"batch {batch_size}, {input_size}x{input_size}, conf {conf}",
            f"{candidate_count:,}",
            time_function(postprocess, [heads]),
            measure_peak_megabytes(postprocess, heads),
        )
    return table


def generate_random_heads(
    rng: np.random.Generator, batch_size: int, input_size: int
) -> list[np.ndarray]:
    """Return a ``[batch, 85, h, w]`` map of normally distributed logits for each stride.

    The 85 channels are four box values, the objectness and 80 classes.
    """
    heads = []
    for stride in peers.STRIDES:
        grid_side = input_size // stride
        head = rng.standard_normal((batch_size, 85, grid_side, grid_side), np.float32)
        # The sizes are logarithms. Adding 1 makes boxes span several cells, so neighbours overlap.
        head[:, peers.SIZE] += 1
        head[:, peers.OBJECTNESS] -= 3  # most anchors have a low objectness, as in a real model
        heads.append(head)
    return heads


def measure_peak_megabytes(function: Callable[[Any], object], argument: object) -> float:
    """Return the most memory that one call of the function holds at any moment."""
    tracemalloc.start()
    function(argument)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes / 1e6


def call_unpacked(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Call a function with unpacked arguments. `time_implementations` can pass only one value."""
    return function(*arguments)
