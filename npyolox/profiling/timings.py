"""Time the real pipeline, stage by stage, through its tap."""

from __future__ import annotations

import itertools
import os
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npyolox._base.arrays import as_count
from npyolox._base.files import PathLike
from npyolox.deploy.detector import Detector
from npyolox.io.sampling import expand_to_images, sample_evenly
from npyolox.photos.images import ImageLike, load_image, to_pillow
from npyolox.profiling.options import Option, try_options
from npyolox.render.boxes import draw_boxes
from npyolox.render.encoding import encode_picture
from npyolox.scenes import make_scene

# The tap that ends each stage.
STAGES = {
    "image": "load",
    "input": "resize",
    "outputs": "inference",
    "candidates": "decode",
    "detections": "nms",
    "picture": "draw",
}
_WARM_UP = 3
_OPERATORS = 8


@dataclass
class Profile:
    """Where the time goes. Times are in milliseconds an image, and shares add up to 1.

    Attributes:
        stages: Each stage's ``p50``, ``p95`` and ``share`` of the summed time.
        candidates, detections: The mean number of boxes before and after NMS.
        sweep: For each thread count, the median time of one inference.
        operators: The heaviest operator types, with their ``ms`` and ``share``.
        options: Faster settings, each with its ``name``, ``ms``, ``speed_up``, ``agreement`` and
            ``command``.
    """

    runs: int
    threads: int
    provider: str
    input_shape: tuple[int, int]
    stages: dict[str, dict[str, float]]
    total: dict[str, float]
    anchors: int
    candidates: float
    detections: float
    sweep: dict[int, float]
    recommended_threads: int
    operators: dict[str, dict[str, float]]
    hints: list[str]
    options: list[Option] = field(default_factory=list)


def profile(
    model: Detector | PathLike,
    images: Sequence[ImageLike] | PathLike = (),
    *,
    runs: int = 30,
    options: bool = True,
    on_progress: Callable[[str], object] = lambda message: None,
) -> Profile:
    """Time the real pipeline, stage by stage, after a warm-up, and try what would be faster.

    Args:
        model: A `Detector`, or a model's name or path.
        images: Photos, folders or videos. By default a generated scene.
        runs: How many detections to time. More photos than that are sampled evenly.
        options: With images, also try `prepare`, ``rect``, smaller sizes and int8 on them.
        on_progress: Told of each slow step.
    """
    runs = as_count("runs", runs)
    named = [images] if isinstance(images, str | os.PathLike) else images
    given = expand_to_images(named)
    detector = model if isinstance(model, Detector) else Detector(model, photos=given)
    images = sample_evenly(given, runs) or [_scene()]
    network = detector.model
    turns = itertools.islice(itertools.cycle(images), _WARM_UP + runs)
    times, counts = zip(*[_time_once(detector, image) for image in turns][_WARM_UP:], strict=True)
    anchors, candidates, detections = np.mean(counts, axis=0).tolist()
    shares = np.sum(times, axis=0) / np.sum(times)
    stages = {
        name: {**_percentiles(column), "share": float(share)}
        for name, column, share in zip(STAGES.values(), np.transpose(times), shares, strict=True)
    }

    tensor, _ = detector.pipeline.preprocess(load_image(images[0]))
    floor, sweep = detector.pipeline.objectness_floor(detector.pipeline.preset.conf), {}
    powers_of_two = [2**power for power in range(network.threads.bit_length())]
    for threads in sorted({*powers_of_two, network.threads}):
        sweep[threads] = network.median_time(tensor, threads, min(runs, 10), floor)
    # More threads must earn their place: CPUs that are left free can work on other images.
    recommended = next(threads for threads, ms in sweep.items() if ms <= 1.1 * min(sweep.values()))
    spent = network.operator_times(tensor, min(runs, 5), floor)
    operators = {
        name: {"ms": ms, "share": ms / spent.total()} for name, ms in spent.most_common(_OPERATORS)
    }

    result = Profile(
        runs,
        network.threads,
        network.providers[0],
        detector.info.input_shape,
        stages,
        _percentiles(np.sum(times, axis=1)),
        round(anchors),
        candidates,
        detections,
        sweep,
        recommended,
        operators,
        [],
    )
    result.hints = _hints(result, detector)
    if options and given:
        paths = [os.fspath(own) for own in named if isinstance(own, str | os.PathLike)]
        source = shlex.quote(paths[0]) if len(paths) == 1 else "PHOTOS"
        result.options, why_not = try_options(detector, given, source, on_progress)
        result.hints += why_not
    return result


def _scene() -> bytes:
    return encode_picture(to_pillow(make_scene(1).image), "scene.jpg")


def _time_once(detector: Detector, image: ImageLike) -> tuple[Any, tuple[int, int, int]]:
    seen: dict[str, Any] = {}
    marks = [time.perf_counter()]

    def tap(stage: str, value: Any) -> Any:
        if stage in STAGES:
            marks.append(time.perf_counter())
        return seen.setdefault(stage, value)

    found = detector(image, tap=tap)
    tap("picture", draw_boxes(seen["image"], found))
    anchors = sum(view.objectness.shape[1] for view in seen["heads"].views)
    return np.diff(marks) * 1000, (anchors, len(seen["candidates"].confidence), len(found))


def _percentiles(times: Any) -> dict[str, float]:
    return dict(zip(("p50", "p95"), np.percentile(times, (50, 95)).tolist(), strict=True))


def _hints(result: Profile, detector: Detector) -> list[str]:
    network, stages, hints = detector.model, result.stages, []
    if detector.info.strides and result.candidates > result.anchors / 2:
        hints.append(
            f"{result.candidates:.0f} candidates from {result.anchors} anchors reach NMS: nearly "
            "every anchor. Either conf is too low, or the layout or recipe is wrong, as with a "
            "doubled sigmoid; see `npyolox inspect`."
        )
    if not result.candidates:
        hints.append(
            "Nothing was found, so decode and NMS had no work. Use typical photos, or "
            "check the recipe."
        )
    if stages["load"]["share"] > stages["inference"]["share"]:
        hints.append(
            "Loading takes longer than inference. Smaller photos would help more than "
            "a smaller model."
        )
    if network.input.batch_size and network.input.batch_size > 1:
        hints.append(
            f"Each call runs a fixed batch of {network.input.batch_size} for one image. Pass "
            "lists, or use `npyolox prepare`."
        )
    if result.recommended_threads < result.threads:
        hints.append(
            f"{result.threads} threads are no faster than {result.recommended_threads}; "
            "lower --threads."
        )
    return hints
