"""Find the first stage at which another implementation differs, and name every departure."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from npyolox._base.arrays import as_choice, as_fraction
from npyolox._base.files import PathLike
from npyolox.conventions.presets import PRESETS, Preset, get_preset
from npyolox.deploy.detector import Detector, as_detector
from npyolox.errors import InputError
from npyolox.io.datasets.coco_json import read_coco
from npyolox.io.output_names import output_stems
from npyolox.io.results.coco import CocoIds
from npyolox.io.results.form import PortFormat
from npyolox.io.sources import expand_source
from npyolox.model.facts import RECIPE_PARTS
from npyolox.model.info import ModelInfo
from npyolox.model.official import DEFAULT_MODEL
from npyolox.photos.images import ImageLike
from npyolox.validate.compare.detection_stage import check_detections
from npyolox.validate.compare.input_stage import check_input
from npyolox.validate.compare.layer_stage import check_layers
from npyolox.validate.compare.output_stage import check_outputs
from npyolox.validate.compare.port import Port, Theirs
from npyolox.validate.compare.report import Cause, Report
from npyolox.validate.compare.residuals import LOW_PRECISION
from npyolox.validate.compare.setups import Setup
from npyolox.validate.compare.trial import Trial

_ASSUMED_PARTS = {
    "channel-order": "channels",
    "normalization": "normalization",
    "pad-position": "padding",
    "pad-value": "padding",
}


def compare(
    image: ImageLike,
    theirs: Theirs,
    model: PathLike | Detector = DEFAULT_MODEL,
    *,
    min_agreement: float | None = None,
    form: str | None = None,
    box_tol: float | None = None,
    score_tol: float | None = None,
    input_tol: float | None = None,
    output_tol: float | None = None,
    annotations: PathLike | None = None,
    channels: str = "rgb",
    presets: dict[str, Preset] | None = None,
    **options: Any,
) -> Report:
    """Hold a port's results against the reference. The report is true if the port passes.

    Args:
        image: A photo, or a folder of photos.
        theirs: A folder or a file; for one photo also a dict with any of ``input``, ``layers``,
            ``outputs`` and ``detections``; or detections alone, as `Detections` or ``[N, 6]`` rows
            of x1, y1, x2, y2, confidence, class in the photo's pixels.
        model: A name or path, or a `Detector`, whose preset is then the one to follow.
        min_agreement: Let a port with the same rules but low precision pass from this agreement.
        form: How the port writes what its files cannot show, as in ``box=ltwh,scores=100``.
        box_tol, score_tol, input_tol, output_tol: Judge by these, not by the measured noise.
        annotations: COCO annotations, if COCO results took their ids from them.
        channels: ``bgr`` if ``image`` is an array from OpenCV.
        presets: Those that the port may follow, by name, the likeliest first.
        options: Those of `Detector`. Without ``preset``, the port may follow any named one.
    """
    given = {"box": box_tol, "score": score_tol, "input": input_tol, "output": output_tol}
    tolerances = {name: value for name, value in given.items() if value is not None}
    for name, value in tolerances.items():
        if not value >= 0:
            raise InputError(f"the {name} tolerance must be 0 or more, got {value}")
    if min_agreement is not None:
        as_fraction("min_agreement", min_agreement)
    as_choice("channels", channels, ("rgb", "bgr"))
    source = os.fspath(image) if isinstance(image, str | os.PathLike) else None
    single = not (source and os.path.isdir(source))
    if not single and not isinstance(model, Detector):
        options = {"photos": source, **options}
    stated, detector = PortFormat.parse(form), as_detector(model, **options)
    pipeline, info = detector.pipeline, detector.info
    if presets is None:
        own = {PRESETS.to_text(pipeline.preset): pipeline.preset}
        presets = own if isinstance(model, Detector) else presets_to_try(options, detector)

    images: dict[str, ImageLike] = {source or "the photo": image}
    if source and not single:
        images = {path: path for path in expand_source(source)}
    dataset = read_coco(annotations) if annotations else None
    ids = CocoIds.assign(output_stems(list(images)), info.num_classes, info.names, dataset)
    port = Port(theirs, list(images), single, stated, ids, info.names)

    report, setup = Report(images=len(images)), Setup(info.recipe, next(iter(presets.values())))
    with ThreadPoolExecutor(pipeline.model.threads, "npyolox") as workers:
        trial = Trial(pipeline, images, channels, port, tolerances, workers)
        # Each stage goes on with the departures of those before it, so that each is blamed once.
        if port.inputs:
            setup = check_input(trial, setup, report)
        if port.layers:
            check_layers(trial, setup, report)
        if port.outputs:
            setup = check_outputs(trial, setup, report)
        if port.detections:
            check_detections(trial, setup, presets, report)
    _conclude(report, setup, min_agreement)
    _doubt_assumptions(report, info)
    if not port.detections:
        report.images_matched = report.images if report else 0
    report.notes += port.notes
    return report


def presets_to_try(options: dict[str, Any], detector: Detector) -> dict[str, Preset]:
    """Return the preset that a detector's options name, or else all, the likeliest first."""
    settings = options.get("conf"), options.get("iou"), options.get("agnostic")
    if (own := options.get("preset")) is not None:
        return {own if isinstance(own, str) else PRESETS.to_text(own): get_preset(own, *settings)}
    likeliest = sorted(PRESETS, key=lambda name: name == "classic")
    named = {name: get_preset(name, *settings) for name in likeliest}
    if detector.info.preset == PRESETS["default"]:
        return named
    return {PRESETS.to_text(detector.pipeline.preset): detector.pipeline.preset, **named}


def _doubt_assumptions(report: Report, info: ModelInfo) -> None:
    """Where our recipe is only assumed, a port that differs may be the one that is right."""
    for cause in report.causes:
        if (part := _ASSUMED_PARTS.get(cause.id, "")) in info.assumed:
            how = "" if part == "padding" else ", or compare on more photos, which settle it"
            cause.fix = (
                f"This may be no fault: the model's {RECIPE_PARTS[part]} is only assumed. Name the "
                f"recipe that it was trained with (--recipe){how}. If ours is right: {cause.fix}"
            )


def _conclude(report: Report, setup: Setup, min_agreement: float | None) -> None:
    noisy = report.noise and report.noise["looks_like"] == LOW_PRECISION
    if noisy or any(stage.verdict == "low-precision" for stage in report.stages):
        rules = "No known rule differs, but" if report.verdict == "low-precision" else "Besides,"
        evidence = (
            f"{rules} the noise is more than TF32, fp16 or another JPEG decoder leaves. An unknown "
            "change to the input can look the same."
        )
        # Noise that a tolerance covers is no cause, and a residual with no account may be a fault.
        if report.verdict != "agrees" and all(stage.explained for stage in report.stages):
            report.causes.append(Cause.of("low-precision", setup, evidence))
    report.causes.sort(key=lambda cause: cause.alternative)
    measured = report.agreement is not None and min_agreement is not None
    if report.verdict == "low-precision" and measured and report.agreement >= min_agreement:  # type: ignore[operator]
        for stage in report.stages:
            stage.match = True
    for stage in report.stages:
        if not stage.explained:
            rest = "the rest of their" if report.causes else "their"
            report.notes.insert(0, f"No known cause explains {rest} {stage.name}.")
    if report.cannot_tell:
        these = "These photos" if report.images > 1 else "This photo"
        causes = ", ".join(report.cannot_tell)
        report.notes.append(f"{these} cannot tell, as the result is the same either way: {causes}.")
