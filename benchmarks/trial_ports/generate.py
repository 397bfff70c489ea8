"""Draw the trials of a split, run their ports, and write what the grader needs.

Each trial gets a folder, FOLDER/trials/ID, with its photos (in photos/, and listed in photos.txt),
the port's detections.csv, and truth.json. The same split always gives the same trials.
"""

import json
import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import opencv_port
from noisy import NOISES
from opencv_port import ANCHOR, BOX

from . import effects
from .port import Results, TrialPort, UnknownFault
from .splits import Model, Split, write_model, write_photos
from .unknown_faults import Targets

PHOTOS_PER_TRIAL = 12
# A model that detects only people finds nothing on most photos. A trial therefore starts with this
# many photos on which the model finds something, and draws the others from all that remain.
MIN_PHOTOS_WITH_BOXES = 8

# Each of these lists is dealt like a deck of cards, so that its proportions hold in every split.
FAULT_DECK = ["none"] * 9 + ["one known"] * 11 + ["two known"] * 3 + ["unknown"] * 7
NOISE_DECK = ["none"] * 3 + ["fp16"] * 3 + ["bf16"] * 3 + ["tf32", "decoder"]
CORNER_DECK = ["float", "float", "truncated", "rounded"]

# For each fault with variants, the attribute of the port that selects the variant, and its values.
VARIANTS = {
    "resize-filter": ("wrong_resize_filter", opencv_port.WRONG_RESIZE_FILTERS),
    "limited-range": ("wrong_range", opencv_port.WRONG_RANGES),
    "color-matrix": ("wrong_colour_standards", opencv_port.WRONG_COLOUR_STANDARDS),
    "missing-level": ("missing_stride", opencv_port.STRIDES),
    "scale-side": ("wrong_scale", opencv_port.WRONG_SCALES),
}
# Planted together, these faults would cancel each other, or amount to one of the two.
CONFLICTING_FAULTS = ({"missing-sigmoid", "double-sigmoid"}, {"class-offset", "wrong-classes"})
MULTI_CLASS_FAULTS = {"multi-label", "agnostic-nms", "wrong-classes"}


@dataclass(frozen=True)
class Trial:
    """The settings of one port. `TrialPort.detect_all` explains the form of ``known_faults``."""

    photos: list[Path]
    noise: str
    corners: str
    known_faults: dict[str, dict[str, Any]] = field(default_factory=dict)
    unknown_fault: UnknownFault | None = None
    unknown_fault_id: str = ""

    def list_fault_ids(self) -> list[str]:
        return [self.unknown_fault_id] if self.unknown_fault else list(self.known_faults)

    def without_fault(self, fault_id: str) -> "Trial":
        remaining = {key: value for key, value in self.known_faults.items() if key != fault_id}
        return replace(self, known_faults=remaining, unknown_fault=None)

    def without_noise(self) -> "Trial":
        return replace(self, noise="none", corners="float")


class Runner:
    """Runs the trials of one model, and remembers the results of its correct ports."""

    def __init__(self, model: Model, model_path: Path, photos: list[Path]) -> None:
        self.model = model
        self.model_bytes = model_path.read_bytes()
        self.ports = {noise: TrialPort(self.model_bytes, model.recipe, noise) for noise in NOISES}
        self.correct_results = {
            noise: port.detect_all(photos, {}) for noise, port in self.ports.items()
        }
        self.photo_sizes = {}
        for photo in photos:
            height, width, _ = cv2.imread(str(photo)).shape
            self.photo_sizes[photo] = (width, height)

    def get_targets(self, photos: Sequence[Path]) -> Targets:
        results = {photo: self.correct_results["none"][photo] for photo in photos}
        return Targets(results, self.photo_sizes, self.ports["none"].input_size)

    def run(self, trial: Trial) -> Results:
        if trial.list_fault_ids():
            port = self.ports[trial.noise]
            if trial.unknown_fault and trial.unknown_fault.edit_model:
                changed_model = trial.unknown_fault.edit_model(self.model_bytes)
                port = TrialPort(changed_model, self.model.recipe, trial.noise)
            results = port.detect_all(trial.photos, trial.known_faults, trial.unknown_fault)
        else:
            correct_results = self.correct_results[trial.noise]
            results = {photo: correct_results[photo].copy() for photo in trial.photos}

        if trial.corners != "float":
            to_whole_number = np.trunc if trial.corners == "truncated" else np.rint
            for detections in results.values():
                detections[:, BOX] = to_whole_number(detections[:, BOX])
        return results


def deal(cards: Sequence[Any], rng: random.Random) -> Iterator[Any]:
    """Return an endless iterator that gives every card once, in random order, before it repeats."""
    return chain.from_iterable(rng.sample(cards, len(cards)) for _ in count())


class TrialDrawer:
    """Draws the random settings of the trials of one split."""

    def __init__(self, split: Split) -> None:
        self.rng = random.Random(split.seed)
        self.fault_plans = deal(FAULT_DECK, self.rng)
        self.noises = deal(NOISE_DECK, self.rng)
        self.corners = deal(CORNER_DECK, self.rng)
        self.known_faults = deal(opencv_port.FAULTS + opencv_port.MORE_FAULTS, self.rng)
        self.unknown_faults = deal(split.unknown_faults, self.rng)

    def draw_trial(self, runner: Runner) -> Trial:
        trial = Trial(self.draw_photos(runner), next(self.noises), next(self.corners))
        fault_plan = next(self.fault_plans)
        if fault_plan == "none":
            return trial
        if fault_plan == "unknown":
            return self.add_unknown_fault(trial, runner)
        fault_count = 2 if fault_plan == "two known" else 1
        return replace(trial, known_faults=self.draw_known_faults(fault_count, runner))

    def draw_photos(self, runner: Runner) -> list[Path]:
        all_photos = list(runner.photo_sizes)
        photos_with_boxes = runner.get_targets(all_photos).list_photos_with_boxes()
        photos = self.rng.sample(photos_with_boxes, MIN_PHOTOS_WITH_BOXES)
        remaining = [photo for photo in all_photos if photo not in photos]
        return sorted(photos + self.rng.sample(remaining, PHOTOS_PER_TRIAL - len(photos)))

    def add_unknown_fault(self, trial: Trial, runner: Runner) -> Trial:
        while True:
            make_fault = next(self.unknown_faults)
            fault = make_fault(self.rng, runner.get_targets(trial.photos))
            if fault:
                fault_id = make_fault.__name__.replace("_", "-")
                return replace(trial, unknown_fault=fault, unknown_fault_id=fault_id)

    def draw_known_faults(self, fault_count: int, runner: Runner) -> dict[str, dict[str, Any]]:
        has_raw_heads = runner.ports["none"].has_raw_heads
        impossible_faults = {"quantized-output" if has_raw_heads else "missing-sigmoid"}
        if runner.model.has_one_class:
            impossible_faults |= MULTI_CLASS_FAULTS

        faults: dict[str, dict[str, Any]] = {}
        while len(faults) < fault_count:
            fault_id = next(self.known_faults)
            if fault_id in impossible_faults or {fault_id, *faults} in CONFLICTING_FAULTS:
                continue
            faults[fault_id] = {}
            if fault_id in VARIANTS:
                attribute, values = VARIANTS[fault_id]
                faults[fault_id][attribute] = self.rng.choice(values)
        return faults


def measure_truth(trial: Trial, results: Results, runner: Runner) -> dict[str, Any]:
    """Return what a trial's faults do, together and one by one. effects.py defines the ratios."""
    targets = runner.get_targets(trial.photos)
    scales = {photo: targets.get_scale(photo) for photo in trial.photos}
    exact = targets.results
    correct_trial = Trial(trial.photos, trial.noise, trial.corners)
    noise_floors = [Trial(trial.photos, noise, "float") for noise in ("fp16", "decoder")]
    noises = []
    for noisy_trial in [correct_trial, *noise_floors]:
        unrounded = runner.run(replace(noisy_trial, corners="float"))
        noises.append(effects.measure_noise(exact, unrounded, runner.run(noisy_trial), scales))

    exact_with_faults = runner.run(trial.without_noise())
    faults = []
    for fault_id in trial.list_fault_ids():
        repaired_trial = trial.without_fault(fault_id)
        exact_repaired = runner.run(repaired_trial.without_noise())
        fault = {
            "id": fault_id,
            "is_known": trial.unknown_fault is None,
            "changes_result": effects.results_differ(runner.run(repaired_trial), results),
            **effects.measure_ratios(exact_repaired, exact_with_faults, noises, scales),
        }
        if trial.unknown_fault:
            fault |= describe_unknown_fault(trial.unknown_fault, exact, exact_with_faults)
        else:
            fault |= {"variant": trial.known_faults[fault_id], "true_causes": [fault_id]}
        faults.append(fault)

    return {
        "noise": "float32" if trial.noise == "none" else trial.noise,
        "corners": trial.corners,
        "correct_box_count": sum(map(len, exact.values())),
        "changes_result": effects.results_differ(runner.run(correct_trial), results),
        **effects.measure_ratios(exact, exact_with_faults, noises, scales),
        "faults": faults,
    }


def describe_unknown_fault(fault: UnknownFault, before: Results, after: Results) -> dict[str, Any]:
    kinds = list(fault.kinds)
    if "scatter" in kinds:
        kinds += effects.list_side_effects(before, after)
    return {
        "summary": fault.summary,
        "kinds": kinds,
        "scope": fault.scope,
        "group": fault.group,
        "true_causes": fault.true_causes,
    }


def write_trial(folder: Path, results: Results, truth: dict[str, Any]) -> None:
    (folder / "photos").mkdir(parents=True)
    for photo in results:
        os.link(photo, folder / "photos" / photo.name)
    (folder / "photos.txt").write_text("".join(f"{photo.name}\n" for photo in results))
    table = {photo.name: detections[:, :ANCHOR] for photo, detections in results.items()}
    opencv_port.write_detections_csv(folder / "detections.csv", table)
    (folder / "truth.json").write_text(json.dumps(truth, indent=2) + "\n")


def generate_split(split: Split, folder: Path) -> None:
    """Write all trials of a split into a new folder. The output reveals nothing of their faults."""
    cv2.setNumThreads(1)
    folder.mkdir(parents=True)
    drawer = TrialDrawer(split)
    trial_numbers = count()
    for model, trial_count in split.trial_counts.items():
        model_path = write_model(model, folder / "models")
        photos = write_photos(split, model, folder / "photos" / model.name)
        runner = Runner(model, model_path, photos)
        for _ in range(trial_count):
            trial_id = f"{next(trial_numbers):03}"
            trial = drawer.draw_trial(runner)
            results = runner.run(trial)
            truth = {"id": trial_id, "model": model.name, "recipe": model.recipe}
            truth |= measure_truth(trial, results, runner)
            write_trial(folder / "trials" / trial_id, results, truth)
            print(f"Wrote trial {trial_id}.", flush=True)
    print(f"The split {split.name} is complete.")
