"""Rewrite an export for deployment, checking each step against the original."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx

from npyolox._base.arrays import Array, as_fraction
from npyolox._base.files import PathLike
from npyolox._base.outputs import OutputFile
from npyolox.conventions.presets import NO_SECOND_NMS, Preset
from npyolox.deploy.detector import Detector, as_detector, with_photos
from npyolox.deploy.prepare import rewrites
from npyolox.deploy.prepare.int8 import DEFAULT_MIN_AGREEMENT, ProgressCallback, quantize
from npyolox.deploy.prepare.rewrites import ModelVariant
from npyolox.deploy.prepare.sparse import make_class_branch_sparse
from npyolox.detections import Detections
from npyolox.errors import InputError, ModelError
from npyolox.io.sampling import expand_sources, expand_to_images
from npyolox.model.file import name_model_in_errors
from npyolox.model.info import ModelInfo
from npyolox.model.metadata import info_to_metadata
from npyolox.model.pipeline import Pipeline
from npyolox.model.raw_heads import find_raw_heads
from npyolox.model.recognition.exported_postprocess import analyse_postprocess
from npyolox.model.recognition.output_layout import run_from_raw_heads
from npyolox.model.session import Model
from npyolox.photos.images import ImageLike, load_image
from npyolox.scenes import make_scene, make_street_signs
from npyolox.stages.agreement import agreement, agreement_sums
from npyolox.stages.heads import arrange_heads

_SPARSE = "class branch run only where objectness passes"
Rewrite = Callable[[ModelVariant, ModelInfo, Model], Iterator[ModelVariant]]

_STEPS: dict[str, Rewrite] = {
    "raw heads exposed": rewrites.expose_heads,
    "Focus folded into the first convolution": rewrites.fold_focus,
    "pools chained": rewrites.chain_pools,
    "dynamic size": rewrites.free_size,
    "dynamic batch": rewrites.free_batch,
}
_EVERY_ANCHOR = Preset(conf=0, iou=1)


def prepare(
    model: Detector | PathLike,
    output: PathLike,
    *,
    check_images: Sequence[ImageLike] = (),
    branches: bool = True,
    int8: bool = False,
    photos: Sequence[ImageLike] | PathLike = (),
    min_agreement: float = DEFAULT_MIN_AGREEMENT,
    on_progress: ProgressCallback = lambda message: None,
    overwrite: bool = False,
) -> dict[str, str]:
    """Write a faster model, and return what became of each step.

    Args:
        model: A `Detector`, whose recipe and names are stored, or a model's name or path.
        output: The file to write.
        check_images: Photos to check on, besides two generated scenes.
        branches: ``False`` leaves out the one rewrite that needs ``If`` nodes.
        int8: Also quantise, if that passes the gate. Without it the detections stay the same.
        photos: Photos, folders or videos like those that it will see, to settle an assumed recipe
            on, and to calibrate and gate int8.
        min_agreement: The gate: the least agreement with the float model.
        on_progress: Told of each slow step.
        overwrite: Replace ``output`` if it exists. An input is never replaced.
    """
    detector, listed = (
        as_detector(model),
        expand_to_images(photos) if int8 else expand_sources(photos),
    )
    source = detector.model
    min_agreement = as_fraction("min_agreement", min_agreement)
    files = [own for own in (*check_images, *listed) if isinstance(own, str | os.PathLike)]
    target = OutputFile(output, [*detector.files, *files], overwrite)
    scenes = [make_scene(1).image, make_scene(2, (300, 200)).image, *map(load_image, check_images)]

    with name_model_in_errors(source.file.name):
        if not source.file.is_onnx:
            raise ModelError("an .ort file cannot be edited; prepare the .onnx that it came from")
        outcomes, original = {}, with_photos(detector, listed).pipeline
        if original.info.layout.columns:
            original, outcomes["own NMS cut off"] = _without_nms(original, scenes)
        draft = ModelVariant(onnx.load_from_string(original.model.file.data), original.info.layout)
        if not branches and any(node.op_type == "If" for node in draft.model.graph.node):
            raise ModelError("it has branches already; prepare the original export")
        rewriter = _Rewriter(original, scenes)
        for name, rewrite in _STEPS.items():
            on_progress(name)
            draft, outcomes[name] = rewriter.apply(draft, rewrite)
        dense = draft
        if branches:
            on_progress(_SPARSE)
            draft, outcomes[_SPARSE] = rewriter.apply(dense, make_class_branch_sparse)

        if int8:
            if (
                not dense.layout.is_raw_heads
                or source.input.dtype != "float32"
                or source.input.channels_last
            ):
                raise ModelError("int8 needs raw heads and a float32 NCHW input, which it lacks")

            def finish(quantized: onnx.ModelProto) -> onnx.ModelProto:
                own = dense._replace(model=quantized)
                if not branches:
                    return quantized
                return (
                    _Rewriter(rewriter.load(own), scenes)
                    .apply(own, make_class_branch_sparse)[0]
                    .model
                )

            exact = replace(rewriter.load(draft), rect=False)
            attempt = quantize(exact, dense.model, finish, listed, min_agreement, on_progress)
            draft, outcomes["int8"] = dense._replace(model=attempt.model), str(attempt)
            rewriter = _Rewriter(rewriter.load(draft), scenes)

        pipeline = rewriter.load(draft)
        _declare(draft.model, pipeline.model, pipeline.info, source.metadata)
        if not rewriter.holds(draft):
            raise ModelError("a copy gives other results; nothing was written")
    target.write(draft.model.SerializeToString())
    return outcomes


def _without_nms(pipeline: Pipeline, photos: list[Array]) -> tuple[Pipeline, str]:
    """Cut a model back to its heads, if the rules read from its NMS then give its own boxes."""
    model, shape = pipeline.model, pipeline.info.input_shape
    if (inside := next(iter(find_raw_heads(model, shape)), None)) is None:
        return pipeline, "left out: no heads were found"
    try:
        heads = run_from_raw_heads(model, shape, inside, analyse_postprocess(model, inside, shape))
    except ModelError:
        return pipeline, "left out: its rules cannot be read"
    info = replace(
        pipeline.info,
        layout=heads.layout,
        strides=inside.strides,
        num_classes=inside.num_classes,
        preset=heads.preset,
        max_per_class=heads.max_per_class,
    )
    cut = Pipeline(heads.model, info, heads.preset, max_per_class=heads.max_per_class)
    whole = Pipeline(model, pipeline.info, replace(NO_SECOND_NMS, conf=0))
    for photo in [*photos, make_street_signs(min(shape))]:
        (own,) = whole.detect([photo])
        # Down to its weakest box, since not every exporter's threshold and cap can be read.
        conf = own.confidence.min() * 0.999 if len(own) else 1
        (ours,) = replace(cut, preset=replace(cut.preset, conf=conf)).detect([photo])
        if len(own) and agreement(agreement_sums(own, ours)) < 0.99:
            return pipeline, "left out: the results would change"
    return cut, "done"


class _Rewriter:
    """Keeps those rewrites of a model under which every anchor stays as it was on some photos."""

    def __init__(self, source: Pipeline, photos: list[Array]) -> None:
        self._source, self._photos = source, photos
        self._expected = _detect(Pipeline(source.model, source.info, _EVERY_ANCHOR), photos)

    def apply(self, draft: ModelVariant, rewrite: Rewrite) -> tuple[ModelVariant, str]:
        """Return the first proposal that holds, or the draft as it was; and which of these."""
        outcome = "does not apply"
        for proposal in rewrite(draft, self._source.info, self._source.model):
            if self.holds(proposal):
                return proposal, "done"
            outcome = "left out: the results would change"
        return draft, outcome

    def holds(self, draft: ModelVariant) -> bool:
        try:
            loaded = self.load(draft)
            every = Pipeline(loaded.model, loaded.info, _EVERY_ANCHOR)
            return _gives(every, self._photos, self._expected)
        except InputError:  # it does not load or run
            return False

    def load(self, draft: ModelVariant) -> Pipeline:
        model = self._source.model.load_variant(draft.model.SerializeToString())
        return replace(
            self._source, model=model, info=replace(self._source.info, layout=draft.layout)
        )


def _detect(pipeline: Pipeline, photos: list[Array]) -> list[Detections]:
    step = pipeline.model.input.batch_size or 2
    return [
        found
        for i in range(0, len(photos), step)
        for found in pipeline.detect(photos[i : i + step])
    ]


def _gives(pipeline: Pipeline, photos: list[Array], expected: list[Detections]) -> bool:
    """Compare every anchor, so that the check can fail even where the photos hold no object."""
    results = _detect(pipeline, photos)
    slack = 30 if pipeline.model.input.dtype == "float16" else 1
    for photo, found, original in zip(photos, results, expected, strict=True):
        if not _same_anchors(found, original, slack):
            return False
        # With a threshold, cells may be passed over. Whatever reaches it must still be there.
        for conf in [*found.confidence[:1], *found.confidence[29:30]]:
            (top,) = replace(pipeline, preset=Preset(conf * 0.99, iou=1)).detect([photo])
            if (
                not _same_anchors(top, found[: len(top)], slack)
                or len(top) < (found.confidence >= conf).sum()
            ):
                return False
    if None in pipeline.model.input.size:
        step = max(pipeline.info.strides, default=32)
        (height, width), size = pipeline.info.input_shape, pipeline.model.input.size
        shape = size[0] or height + step, size[1] or width + 2 * step
        outputs = pipeline.model.run(np.zeros((1, 3, *shape), np.float32))
        return arrange_heads(outputs, shape, pipeline.info.layout).strides == pipeline.info.strides
    return True


def _same_anchors(one: Detections, other: Detections, slack: float) -> bool:
    one, other = one[one.anchor_index.argsort()], other[other.anchor_index.argsort()]
    return (
        np.array_equal(one.anchor_index, other.anchor_index)
        and np.allclose(one.xyxy, other.xyxy, rtol=1e-3 * slack, atol=0.1 * slack)
        and np.allclose(one.confidence, other.confidence, rtol=0, atol=1e-4 * slack)
        and np.allclose(one.objectness, other.objectness, rtol=0, atol=1e-4 * slack)
        # Rounding may swap two classes that are all but equally likely.
        and (one.class_id != other.class_id).sum() <= 0.002 * slack * len(one)
    )


def _declare(
    proto: onnx.ModelProto, model: Model, info: ModelInfo, metadata: dict[str, str]
) -> None:
    """Store what the probe found, and give the outputs their types and ranks."""
    onnx.helper.set_model_props(proto, {**metadata, **info_to_metadata(info)})
    outputs = model.run(np.zeros((1, 3, *info.input_shape), np.float32))
    for port, array in zip(proto.graph.output, outputs, strict=True):
        rows = None if info.layout.columns else model.input.batch_size or "batch"
        shape: list[int | str | None] = [rows, *[None] * (array.ndim - 1)]
        if info.layout.arrangement == "nchw":
            shape[1] = array.shape[1]
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        port.CopyFrom(onnx.helper.make_tensor_value_info(port.name, kind, shape))
