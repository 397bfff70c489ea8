"""Measure how often ``npyolox compare`` names the faults that were planted in a port.

A port is another implementation of the steps around the network. This script plants faults in the
port of ``tests/opencv_port.py``, adds the numerical noise of ``tests/noisy.py``, and gives only the
resulting detections to `compare`. It prints each wrong diagnosis, and finally the counts that
docs/validating.md reports. It needs the test data. Examples:

    python benchmarks/diagnosis.py photo tf32 1 26              one fault, in every 26th photo
    python benchmarks/diagnosis.py folder nano-megvii-416 70    random faults, in 70 folders
"""

from __future__ import annotations

import argparse
import random
import shutil
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from inputs import TEMP_FOLDER, model_path, open_rgb, photo_paths

from npyolox import Detector, Report, compare

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from noisy import NOISES, noisy_port
from opencv_port import (
    FAULTS,
    WRONG_RESIZE_FILTERS,
    OpenCvPort,
    detections_differ,
    save_with_exif_rotation,
    write_detections_csv,
)

# With noise, a photo with fewer detections than this is skipped. The value is chosen, not measured.
MIN_DETECTIONS_WITH_NOISE = 5
MAX_FAULT_PAIRS_PER_PHOTO = 4
PHOTOS_PER_FOLDER = 12
MAX_FAULTS_PER_FOLDER = 3


def diagnose_single_photos(noise: str, fault_count: int, photo_step: int) -> Counter[str]:
    """Run `compare` on one photo at a time, and return how often each outcome occurred.

    Each photo is compared once without faults, and then with ``fault_count`` faults at a time.
    """
    port = noisy_port(model_path(), noise)
    noiseless_port = noisy_port(model_path(), "none")
    detector = Detector(model_path(), preset="megvii")
    rng = random.Random(0)
    counts = Counter()

    def diagnose(photo: Path, faults: list[str]) -> Report:
        return compare(photo, port(photo, faults)["detections"].round(4), detector)

    for original_path in photo_paths()[photo_step // 2 :: photo_step]:
        # The photo gets an EXIF orientation, so that the fault "exif" has an effect.
        photo = save_with_exif_rotation(open_rgb(original_path), TEMP_FOLDER / "photo.jpg")
        select_wrong_resize_filter([port, noiseless_port], case_number=counts["photos"])
        detection_count = len(noiseless_port(photo)["detections"])
        if noise != "none" and detection_count < MIN_DETECTIONS_WITH_NOISE:
            continue
        counts["photos"] += 1
        counts["false alarms"] += int(not diagnose(photo, []).match)

        for planted in choose_faults_to_plant(noiseless_port, photo, fault_count, rng):
            reported = [cause.id for cause in diagnose(photo, planted).causes]
            is_named_first = set(reported[:fault_count]) == set(planted)
            counts["cases"] += 1
            counts["named first"] += int(is_named_first)
            counts["named, also as an alternative"] += int(set(planted).issubset(reported))
            if not is_named_first:
                photo_name = Path(original_path).name
                print(f"{photo_name}: planted {planted}, reported {reported}", flush=True)
    return counts


def choose_faults_to_plant(
    port: OpenCvPort, photo: Path, fault_count: int, rng: random.Random
) -> list[list[str]]:
    """Return the cases to try on a photo: every single fault, or a few random pairs of faults.

    A fault is only used if it changes the photo's detections, since `compare` sees nothing else.
    """
    if fault_count == 0:
        return []
    correct_detections = port(photo)["detections"]
    detections_by_fault = {fault: port(photo, [fault])["detections"] for fault in FAULTS}
    effective_faults = [
        fault
        for fault, detections in detections_by_fault.items()
        if detections_differ(correct_detections, detections)
    ]
    if fault_count == 1:
        return [[fault] for fault in effective_faults]

    pairs = []
    for _ in range(min(MAX_FAULT_PAIRS_PER_PHOTO, len(effective_faults) - 1)):
        pair = rng.sample(effective_faults, 2)
        # If the pair gives the same detections as one of its faults alone, the other is invisible.
        pair_detections = port(photo, pair)["detections"]
        if all(detections_differ(pair_detections, detections_by_fault[fault]) for fault in pair):
            pairs.append(pair)
    return pairs


def diagnose_folders(model_name: str, folder_count: int, seed: int) -> Counter[str]:
    """Run `compare` on folders of random photos, and return how often each mistake occurred.

    Each folder gets one random kind of noise, and a random set of faults that may be empty.
    """
    model = model_path(model_name)
    # Of the models in the test data, the one with raw heads needs the `centered` pre-processing.
    is_centered = "heads" in model_name
    ports_by_noise = {noise: noisy_port(model, noise, centered=is_centered) for noise in NOISES}
    detector = Detector(model, preset="megvii")
    rng = random.Random(seed)
    folder = TEMP_FOLDER / "folder"
    results_path = TEMP_FOLDER / "results.csv"
    counts = Counter()
    for folder_number in range(folder_count):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        paths = [shutil.copy(path, folder) for path in rng.sample(photo_paths(), PHOTOS_PER_FOLDER)]
        select_wrong_resize_filter(ports_by_noise.values(), case_number=folder_number)
        noise = rng.choice(list(NOISES))
        planted = rng.sample(FAULTS, rng.randint(0, MAX_FAULTS_PER_FOLDER))

        port = ports_by_noise[noise]
        write_detections_csv(
            results_path, {path: port(path, planted)["detections"] for path in paths}
        )
        report = compare(folder, results_path, detector)

        mistakes = find_mistakes(report, planted, noise, ports_by_noise["none"], paths)
        counts.update(["folders", *mistakes])
        if mistakes:
            reported = [cause.id for cause in report.causes]
            print(
                f"{'; '.join(mistakes)}: noise {noise}, planted {planted}, "
                f"verdict {report.verdict}, reported {reported}",
                flush=True,
            )
    return counts


def find_mistakes(
    report: Report, planted: list[str], noise: str, noiseless_port: OpenCvPort, paths: list[str]
) -> list[str]:
    """Return the ways in which a report on a folder is wrong, given what was really planted."""

    def changes_any_photo(removed_faults: list[str]) -> bool:
        """Return whether the detections change if these faults are no longer planted."""
        remaining_faults = [fault for fault in planted if fault not in removed_faults]
        return any(
            detections_differ(
                noiseless_port(path, planted)["detections"],
                noiseless_port(path, remaining_faults)["detections"],
            )
            for path in paths
        )

    true_causes = set(planted)
    if noise == "bf16":
        true_causes.add("low-precision")  # this noise is large enough to be reported as a cause
    # An alternative is a cause that the report lists only as another possible explanation.
    asserted_causes = {cause.id for cause in report.causes if not cause.alternative}
    listed_causes = {cause.id for cause in report.causes}
    unlisted_faults = [fault for fault in planted if fault not in listed_causes]

    mistakes = []
    if asserted_causes - true_causes:
        mistakes.append("a false cause")
    if any(changes_any_photo([fault]) for fault in unlisted_faults):
        mistakes.append("a fault not named")
    if report.match and changes_any_photo(planted):
        mistakes.append("faulty, yet agrees")
    if not planted and report.verdict == "differs":
        mistakes.append("correct, yet differs")
    return mistakes


def select_wrong_resize_filter(ports: Iterable[OpenCvPort], case_number: int) -> None:
    """Make the fault "resize-filter" use each of the wrong filters in turn, from case to case."""
    for port in ports:
        port.wrong_resize_filter = WRONG_RESIZE_FILTERS[case_number % len(WRONG_RESIZE_FILTERS)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = parser.add_subparsers(dest="mode", required=True)

    photo_mode = modes.add_parser("photo", help="diagnose one photo at a time")
    photo_mode.add_argument("noise", choices=NOISES)
    photo_mode.add_argument("fault_count", type=int, choices=[0, 1, 2], help="faults in each case")
    photo_mode.add_argument(
        "photo_step", type=int, nargs="?", default=1, help="use every n-th photo (default: 1)"
    )

    folder_mode = modes.add_parser("folder", help="diagnose folders with random faults and noise")
    folder_mode.add_argument("model", help="a model in the test data, without .onnx")
    folder_mode.add_argument("folder_count", type=int)
    folder_mode.add_argument("seed", type=int, nargs="?", default=1)

    arguments = parser.parse_args()
    if arguments.mode == "photo":
        counts = diagnose_single_photos(
            arguments.noise, arguments.fault_count, arguments.photo_step
        )
    else:
        counts = diagnose_folders(arguments.model, arguments.folder_count, arguments.seed)
    print(dict(counts))


if __name__ == "__main__":
    main()
