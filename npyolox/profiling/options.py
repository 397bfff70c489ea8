"""What else could be run: each faster setting's speed, beside its agreement."""

from __future__ import annotations

import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from npyolox.conventions.class_names import OTHER_CLASSES
from npyolox.conventions.recipes import RECIPES
from npyolox.deploy.detector import Detector
from npyolox.errors import InputError
from npyolox.io.sampling import sample_evenly
from npyolox.ops.grid import round_up_to_stride
from npyolox.photos.images import ImageLike, read_photo
from npyolox.stages.agreement import agreement, agreement_sums

_RUN = 24  # photos for each setting
_ROUNDS = 3
_SMALLER = (0.8, 0.6)  # of the input's sides


@dataclass
class Option:
    """One way to run the model.

    Attributes:
        ms: Milliseconds an image, in a stream on all CPUs.
        agreement: With the model as it is, from 0 to 1, as `compare` reports it.
        command: What to run to get it.
    """

    name: str
    ms: float
    speed_up: float
    agreement: float
    command: str


def try_options(
    detector: Detector, images: Sequence[ImageLike], source: str, tell: Callable[[str], object]
) -> tuple[list[Option], list[str]]:
    """Return the options, and why any could not be tried. ``source`` is for their commands."""
    hints: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        detectors = {"as it is": (detector, "")}
        for name, own, command in _settings(detector, images, source, Path(folder), tell, hints):
            detectors[name] = own, command
    # Those that int8 was calibrated on are a few among these.
    photos, times, results = sample_evenly(images[::-1], _RUN), dict[str, list[float]](), {}
    tell(f"timing {len(detectors)} settings")
    for _ in range(_ROUNDS):  # in turns, since a machine's speed drifts
        for name, (own, _) in detectors.items():
            start = time.perf_counter()
            results[name] = list(own.stream(photos))
            times.setdefault(name, []).append((time.perf_counter() - start) * 1000 / len(photos))
    options = []
    for name, (_, command) in detectors.items():
        sums = np.sum(list(map(agreement_sums, results["as it is"], results[name])), axis=0)
        ms = min(times[name])
        options.append(Option(name, ms, min(times["as it is"]) / ms, agreement(sums), command))
    return options, hints


def _settings(
    detector: Detector,
    images: Sequence[ImageLike],
    source: str,
    folder: Path,
    tell: Callable[[str], object],
    hints: list[str],
) -> Iterator[tuple[str, Detector, str]]:
    from npyolox.deploy.prepare.steps import prepare

    pipeline, model = detector.pipeline, shlex.quote(detector.model.file.name)
    large = read_photo(images[0], min_long_side=max(detector.info.input_shape)).full_shape
    own_rules = replace(detector.info.preset, conf=pipeline.preset.conf) == pipeline.preset
    same: dict[str, Any] = {
        # A model's own rules change their form when its NMS is cut off.
        "preset": None if own_rules else pipeline.preset,
        "conf": {OTHER_CLASSES: pipeline.preset.conf, **pipeline.class_conf},
        "classes": pipeline.classes,
        "max_det": pipeline.max_det,
        "threads": detector.model.threads,
        "providers": detector.model.requested_providers,
    }
    for kind, name, flags in (
        ("prepared", "fast.onnx", ""),
        ("int8", "int8.onnx", f" --int8 --photos {source}"),
    ):
        tell(f"making the {kind} model")
        try:
            # Not gated here: its agreement is shown beside the others'.
            prepare(detector, folder / name, int8=bool(flags), photos=images, min_agreement=0)
        except InputError as error:
            hints.append(f"No {kind} model: {str(error).removesuffix('. Nothing was written')}.")
            continue
        making = f"npyolox prepare {model} -o {name}{flags}; npyolox detect {source} -m {name}"
        yield kind, (plain := Detector(folder / name, **same)), making
        if plain.model.input.size != (None, None):
            continue
        yield f"{kind}, rect", Detector(folder / name, rect=True, **same), f"{making} --rect"
        height, width = detector.info.input_shape
        if large and not flags:
            recipe = replace(detector.info.recipe, decode="reduced")
            reduced = Detector(folder / name, rect=True, recipe=recipe, **same)
            yield (
                f"{kind}, rect, reduced decode",
                reduced,
                f"{making} --rect --recipe {RECIPES.to_text(recipe)}",
            )
        for share in _SMALLER if not flags else ():
            size = round_up_to_stride(
                (int(height * share), int(width * share)), max(plain.info.strides)
            )
            flag = f"--imgsz {size[0]}x{size[1]}"
            smaller = Detector(folder / name, rect=True, imgsz=size, **same)
            yield f"{kind}, rect, {size[0]}x{size[1]}", smaller, f"{making} --rect {flag}"
