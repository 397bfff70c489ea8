"""Benchmark suite: pre-processing and post-processing without the network, on one thread.

Post-processing is timed on a real model's outputs for each photo. Before any timing, each peer
(another library's implementation) is checked to give the same results as npyolox.

A model's outputs are either flat (one row for each anchor) or raw heads (one map of logits for each
stride). The test data is the folder of real models and photos that NPYOLOX_TEST_DATA names. Without
it, npyolox's tiny built-in model, which has raw heads, takes the place of every real model.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import peers
from harness import check_agreement, time_implementations
from inputs import (
    BUILT_IN_MODEL,
    NANO_FLAT,
    NANO_RAW_HEADS,
    TEST_DATA,
    compute_network_outputs,
    copy_outputs,
    join_into_batch,
    open_rgb,
    photo_paths,
)
from result_tables import NPYOLOX, ComparisonTable

import npyolox


class Thresholds(NamedTuple):
    conf: float
    iou: float


class Peer(NamedTuple):
    """Another implementation of post-processing."""

    postprocess: Callable[..., np.ndarray]
    preset: str  # the name of the post-processing rules under which npyolox gives the same result


# The first pair is typical for detecting objects, and the second pair is used to measure AP.
THRESHOLDS = (Thresholds(conf=0.25, iou=0.45), Thresholds(conf=0.001, iou=0.65))
BATCH_SIZE = 16

HAND_TUNED = "hand-tuned"  # the label of a peer that was written to be as fast as possible
HARD_NMS = "our hard NMS"  # the label of npyolox when it does not average overlapping boxes
PEERS = {
    "Megvii NumPy": Peer(peers.postprocess_megvii_numpy, "megvii-onnx"),
    "Megvii PyTorch": Peer(peers.postprocess_megvii_torch, "megvii"),
    "NumPy + OpenCV": Peer(peers.postprocess_numpy_opencv, "megvii"),
    HAND_TUNED: Peer(peers.postprocess_hand_tuned, "megvii"),
}
BATCH_PEERS = {
    "Megvii NumPy": peers.postprocess_megvii_numpy_batch,
    "Megvii PyTorch": peers.postprocess_megvii_torch_batch,
}


def run_suite() -> list[ComparisonTable]:
    if TEST_DATA:
        # A label gives the form of the model's outputs and its input size.
        models_by_label = {"flat 416": NANO_FLAT, "raw 640": NANO_RAW_HEADS}
    else:
        models_by_label = {"built-in model": BUILT_IN_MODEL}

    table = ComparisonTable("Stages")
    for model_label, model_name in models_by_label.items():
        for conf, iou in THRESHOLDS:
            label = f"postprocess, {model_label}, conf {conf}"
            add_postprocess_rows(table, label, model_name, conf, iou)
    for conf, iou in THRESHOLDS:
        add_batch_row(table, conf, iou)
    add_decode_and_nms_row(table)
    add_preprocess_rows(table)
    return [table]


def add_postprocess_rows(
    table: ComparisonTable, label: str, model_name: str, conf: float, iou: float
) -> None:
    """Add three rows that compare `postprocess` with other ways to post-process.

    The first row has all peers but the hand-tuned one, and the second row has the hand-tuned peer.
    All peers run hard NMS, which only drops the weaker boxes, whereas `postprocess` by default runs
    weighted NMS, which averages overlapping boxes. The third row therefore compares npyolox's
    weighted NMS with its own hard NMS, to show what the averaging costs.
    """
    outputs_by_photo, input_size = compute_network_outputs(model_name)
    postprocess = partial(
        npyolox.postprocess, input_shape=(input_size, input_size), conf=conf, iou=iou
    )
    implementations = {NPYOLOX: postprocess, HARD_NMS: partial(postprocess, preset="megvii")}
    if peers.INSTALLED:
        for name, peer in PEERS.items():
            run_peer = partial(peer.postprocess, input_size=input_size, conf=conf, iou=iou)
            expected = [postprocess(outputs, preset=peer.preset)[0] for outputs in outputs_by_photo]
            actual = [run_peer(copy_outputs(outputs)) for outputs in outputs_by_photo]
            check_agreement(name, expected, actual)
            implementations[name] = run_peer

    times = time_implementations(implementations, outputs_by_photo, copy_input=copy_outputs)
    npyolox_time = times.pop(NPYOLOX)
    hard_nms_time = {HARD_NMS: times.pop(HARD_NMS)}
    hand_tuned_time = {HAND_TUNED: times.pop(HAND_TUNED)} if peers.INSTALLED else {}
    # `times` now holds only the remaining peers.
    table.add_comparison(label, npyolox_time, times)
    table.add_comparison(f"{label}: hand-tuned peer", npyolox_time, hand_tuned_time)
    table.add_comparison(f"{label}: weighted NMS", npyolox_time, hard_nms_time, in_plot=False)


def add_batch_row(table: ComparisonTable, conf: float, iou: float) -> None:
    """Compare the time per image when the outputs of several photos are processed at once."""
    outputs_by_photo, input_size = compute_network_outputs(NANO_FLAT)
    batch_count = len(outputs_by_photo) // BATCH_SIZE
    batches = [
        join_into_batch(outputs_by_photo[i * BATCH_SIZE : (i + 1) * BATCH_SIZE])
        for i in range(batch_count)
    ]
    implementations = {
        NPYOLOX: partial(npyolox.postprocess, input_shape=input_size, conf=conf, iou=iou)
    }
    # The batch peers need flat outputs, so they cannot run on the built-in model that replaces
    # NANO_FLAT when there is no test data.
    if peers.INSTALLED and TEST_DATA:
        for name, function in BATCH_PEERS.items():
            implementations[name] = partial(function, input_size=input_size, conf=conf, iou=iou)

    batch_times = time_implementations(implementations, batches, rounds=15, copy_input=copy_outputs)
    times = {name: batch_time / BATCH_SIZE for name, batch_time in batch_times.items()}
    npyolox_time = times.pop(NPYOLOX)
    label = f"postprocess, flat batches of {BATCH_SIZE}, conf {conf}, per image"
    table.add_comparison(label, npyolox_time, times)


def add_decode_and_nms_row(table: ComparisonTable) -> None:
    """Compare `decode_outputs` and `non_max_suppression` with the same steps in PyTorch."""
    outputs_by_photo, input_size = compute_network_outputs(NANO_RAW_HEADS)

    def decode_and_suppress(outputs: list[np.ndarray]) -> np.ndarray:
        decoded = npyolox.decode_outputs(outputs, (input_size, input_size))
        (detections,) = npyolox.non_max_suppression(decoded)
        return detections

    implementations = {NPYOLOX: decode_and_suppress}
    if peers.INSTALLED:
        # These thresholds are the defaults of `non_max_suppression`.
        run_peer = partial(
            peers.postprocess_torch_weighted, input_size=input_size, conf=0.5, iou=0.4
        )
        expected = [combine_scores(decode_and_suppress(outputs)) for outputs in outputs_by_photo]
        actual = [run_peer(outputs) for outputs in outputs_by_photo]
        # The tolerance is small because these coordinates are fractions of the input size.
        check_agreement("PyTorch", expected, actual, box_tolerance=1e-5)
        implementations["PyTorch"] = run_peer

    times = time_implementations(implementations, outputs_by_photo, copy_input=copy_outputs)
    npyolox_time = times.pop(NPYOLOX)
    table.add_comparison("decode_outputs + non_max_suppression", npyolox_time, times)


def combine_scores(detections: np.ndarray) -> np.ndarray:
    """Turn the ``[N, 7]`` rows of `non_max_suppression` into ``[N, 6]`` rows with one score."""
    x1, y1, x2, y2, objectness, class_probabilities, class_ids = detections.T
    return np.column_stack([x1, y1, x2, y2, objectness * class_probabilities, class_ids])


def add_preprocess_rows(table: ComparisonTable) -> None:
    """Compare `preprocess` with Megvii's `preproc`, for two photo sizes and two input sizes."""
    for width, height in [(640, 480), (1920, 1080)]:
        images = [np.array(open_rgb(path).resize((width, height))) for path in photo_paths()[:24]]
        for input_size in [416, 640]:
            # Both implementations treat the images as BGR, so neither of them swaps channels.
            preprocess = partial(npyolox.preprocess, input_shape=input_size, channels="bgr")
            implementations = {NPYOLOX: preprocess}
            if peers.INSTALLED:
                run_peer = partial(peers.preprocess_megvii, input_size=input_size)
                for image in images:
                    batch, _ = preprocess(image)
                    if not np.array_equal(batch[0], run_peer(image)):
                        raise SystemExit("Megvii's pre-processing disagrees with npyolox")
                implementations["Megvii on OpenCV"] = run_peer

            times = time_implementations(implementations, images)
            npyolox_time = times.pop(NPYOLOX)
            label = f"preprocess, {width}x{height} to {input_size}"
            table.add_comparison(label, npyolox_time, times)
