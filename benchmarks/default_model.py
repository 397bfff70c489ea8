"""Benchmark suite: the speed and the AP of a model of the default size, YOLOX-S, on JPEG files.

npyolox runs three versions of the model: the original export, a copy whose graph `npyolox.prepare`
has optimised, and a copy quantised to int8. Each is compared with two peers (other programs):
a loop that runs Megvii's demo on each photo with onnxruntime, and the same loop with OpenVINO. The
suite needs the test data, which is the folder of real models and photos that NPYOLOX_TEST_DATA
names.
"""

from __future__ import annotations

import shutil
from functools import partial
from pathlib import Path

import onnxruntime
import peers
from harness import detect_all, time_implementations
from inputs import (
    TEMP_FOLDER,
    TEST_DATA,
    YOLOX_S,
    annotations_path,
    make_temp_subfolder,
    model_path,
    photo_paths,
)
from result_tables import NPYOLOX, Table

from npyolox import Detector, evaluate, prepare
from npyolox.io.sampling import sample_evenly

INPUT_SIZE = 640
# `prepare` calibrates int8 on this many photos, spread evenly over the 79 in the test data.
CALIBRATION_PHOTO_COUNT = 16
MEGVII_LOOP = "Megvii's loop"
OPENVINO_LOOP = "on OpenVINO"


def run_suite() -> list[Table]:
    if not TEST_DATA:
        return []
    photo_folder = copy_photos_not_used_for_calibration()
    options_by_variant = write_model_variants()

    implementations = {
        variant: partial(detect_all, Detector(**options))
        for variant, options in options_by_variant.items()
    }
    if peers.INSTALLED:
        for peer, session in open_peer_sessions().items():
            implementations[peer] = partial(peers.run_megvii_loop, session)
    # Timing only every second photo keeps the benchmark short.
    timed_paths = sorted(str(path) for path in photo_folder.iterdir())[::2]
    total_times = time_implementations(implementations, [timed_paths], rounds=5)

    header = (
        "S size, a folder of JPEGs",
        "ms per image",
        "Against Megvii's loop",
        "Against OpenVINO",
        "AP",
    )
    table = Table("The default size", header)
    for name, total_time in total_times.items():
        time_per_photo = total_time / len(timed_paths)
        speed_up_cells = [
            f"{total_times[peer] / total_time:.2f}x" if peers.INSTALLED else ""
            for peer in (MEGVII_LOOP, OPENVINO_LOOP)
        ]
        is_npyolox = name in options_by_variant
        if is_npyolox:
            average_precision = measure_average_precision(options_by_variant[name], photo_folder)
            table.add_row(
                f"{NPYOLOX}, {name}", time_per_photo, *speed_up_cells, f"{average_precision:.2f}"
            )
        else:
            table.add_row(name, time_per_photo, *speed_up_cells, "")

    if peers.INSTALLED:
        for variant in options_by_variant:
            plot_label = f"S size, {variant}: against {MEGVII_LOOP}"
            table.speed_ups[plot_label] = total_times[MEGVII_LOOP] / total_times[variant]
    return [table]


def copy_photos_not_used_for_calibration() -> Path:
    """Return a new folder of the photos to test on. Calibration photos would inflate int8's AP."""
    folder = make_temp_subfolder("not-calibrated")
    calibration_paths = sample_evenly(photo_paths(), CALIBRATION_PHOTO_COUNT)
    for path in photo_paths():
        if path not in calibration_paths:
            shutil.copy(path, folder)
    return folder


def write_model_variants() -> dict[str, dict[str, object]]:
    """Write the prepared and the int8 model, and return the `Detector` arguments of each variant.

    With ``rect``, the input has the photo's aspect ratio instead of being padded to a square.
    """
    exported = model_path(YOLOX_S)
    prepared = TEMP_FOLDER / "s-prepared.onnx"
    quantized = TEMP_FOLDER / "s-int8.onnx"
    prepare(exported, prepared)
    prepare(exported, quantized, int8=True, photos=photo_paths())
    return {
        "as exported": {"model": exported},
        "prepared": {"model": prepared},
        "prepared, rect": {"model": prepared, "rect": True},
        "int8": {"model": quantized},
        "int8, rect": {"model": quantized, "rect": True},
    }


def open_peer_sessions() -> dict[str, object]:
    """Return the sessions on which Megvii's demo is run, by their labels in the table."""
    exported = model_path(YOLOX_S)
    # By default `prepare` adds branches, which are ONNX `If` nodes that skip unneeded class scores.
    # OpenVINO gets an int8 model without those nodes.
    quantized = TEMP_FOLDER / "s-int8-no-branches.onnx"
    prepare(exported, quantized, int8=True, photos=photo_paths(), branches=False)
    return {
        MEGVII_LOOP: onnxruntime.InferenceSession(exported),
        OPENVINO_LOOP: peers.OpenVinoSession(exported, INPUT_SIZE),
        "on OpenVINO, our int8 file": peers.OpenVinoSession(str(quantized), INPUT_SIZE),
    }


def measure_average_precision(detector_options: dict[str, object], photo_folder: Path) -> float:
    """Return COCO AP in percent, at the thresholds that ``npyolox eval`` uses."""
    detector = Detector(**detector_options, conf=0.001, iou=0.65)
    return evaluate(photo_folder, annotations_path(), detector).overall["AP"]
