"""Post-processing: turn the outputs of a model into detections.

`postprocess` runs these steps:

1. View the outputs as one prediction for each anchor (`npyolox.stages.heads`).
2. Apply the confidence threshold, and decode the boxes that pass (`npyolox.stages.candidates`).
3. Run NMS, map the remaining boxes back to the photo, and clip them (this module).

A *layout* says how the model arranges its outputs, for step 1. A *preset* holds the rules for steps
2 and 3 (see `npyolox.conventions.presets`). A *candidate* is a box that passes step 2. In NMS, a
*leader* is a candidate that survives: it suppresses the lower-scoring candidates that overlap it,
and gives one detection. A *tap* is a callback that sees each intermediate result. A `Letterbox`
records the scale and the offset of a photo within the input tensor.

The results equal those of `npyolox.reference`, which states the same rules as plain, slow code.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npyolox._base.arrays import Array, ShapeLike, as_count, as_shape
from npyolox.conventions.class_names import (
    Classes,
    Conf,
    default_threshold,
    get_class_ids,
    per_class_thresholds,
    resolve_class_names,
)
from npyolox.conventions.layouts import LAYOUTS, Layout
from npyolox.conventions.presets import PRESET_WITHOUT_NMS, PRESETS, Preset, clip_inset, get_preset
from npyolox.detections import Detections
from npyolox.errors import InputError
from npyolox.ops.boxes import clip_boxes
from npyolox.ops.gather import images_per_chunk, split_by_image
from npyolox.ops.letterbox import Letterbox, unletterbox_batch
from npyolox.ops.nms.greedy import find_leaders, merge_groups
from npyolox.stages.candidates import Candidates, select_candidates
from npyolox.stages.heads import Heads, Outputs, arrange_heads, as_arrays
from npyolox.stages.layout_inference import infer_layout
from npyolox.stages.taps import Tap, identity_tap


def postprocess(
    outputs: Outputs,
    input_shape: ShapeLike,
    *,
    preset: str | Preset | None = None,
    conf: Conf | None = None,
    iou: float | None = None,
    letterboxes: Letterbox | Sequence[Letterbox] | None = None,
    classes: Classes | None = None,
    max_det: int | None = None,
    agnostic: bool | None = None,
    names: Sequence[str] | None = None,
    layout: str | Layout = "auto",
    tap: Tap = identity_tap,
) -> list[Detections]:
    """Turn a model's outputs into one `Detections` for each image of the batch.

    Args:
        outputs: The list that ``InferenceSession.run`` returned. The arrays are not modified.
        input_shape: The (height, width) of the input tensor.
        preset: The post-processing rules, as a `Preset` or its name. If no preset is given, the
            preset named ``default`` applies, except that NMS is skipped if the model has NMS built
            in.
        conf: Overrides the preset's confidence threshold. Pass a number, or a dict that maps class
            names or ids to thresholds, with the key ``"*"`` for all other classes.
        iou: Overrides the preset's IoU threshold for NMS.
        letterboxes: The letterboxes that `preprocess` returned, one for each image. If they are
            given, boxes are in the photo's pixels and are clipped as the preset specifies.
            Otherwise boxes are in the input tensor's pixels and are not clipped.
        classes: The ids or names of the classes to keep. Other classes are dropped before NMS.
        max_det: The maximum number of detections for an image. The most confident are kept.
        agnostic: Overrides whether boxes of different classes suppress each other in NMS.
        names: One name for each class. A model with 80 classes gets COCO's names by default.
        layout: How the outputs are arranged, as a `Layout` or its name. ``auto`` infers the layout
            from the shapes and values of the outputs.
        tap: A function ``tap(stage, value)`` that sees each intermediate result, and returns the
            value to continue with. The function is called once with the stage ``heads``, and then
            for each image with ``candidates``, ``nms-boxes``, ``leaders`` and ``detections``. With
            a tap, the images of a batch are processed one at a time instead of together.
    """
    heads = _view_outputs(outputs, input_shape, layout)
    has_built_in_nms = heads.layout.arrangement == "final"
    # A model with built-in NMS has already run NMS once, so by default no second NMS runs here.
    default_preset = PRESET_WITHOUT_NMS if has_built_in_nms else PRESETS["default"]
    general_conf = default_threshold(conf)  # for the classes that have no threshold of their own
    preset = get_preset(preset, general_conf, iou, agnostic, default_preset)
    heads = tap("heads", heads)

    num_classes = heads.num_classes
    class_names = resolve_class_names(names, num_classes)
    allowed_class_ids = None
    if classes is not None:
        allowed_class_ids = get_class_ids(classes, class_names, num_classes)
    conf_by_class_id = None
    if conf is not None:
        conf_by_class_id = per_class_thresholds(conf, class_names, num_classes)
    if max_det is not None:
        max_det = as_count("max_det", max_det, minimum=0)
    letterboxes = _as_letterbox_per_image(letterboxes, heads)

    # Processing several images together saves NumPy calls, but a tap must see one image at a time.
    chunk_size = images_per_chunk(preset.conf) if tap is identity_tap else 1
    batch_detections = []
    for chunk_heads, chunk_letterboxes in _split_batch(heads, letterboxes, chunk_size):
        candidates = select_candidates(chunk_heads, preset, allowed_class_ids, conf_by_class_id)
        candidates = tap("candidates", candidates)
        chunk_detections = suppress_and_map_to_photos(
            candidates, chunk_heads.batch_size, preset, chunk_letterboxes, max_det, tap
        )
        for detections in chunk_detections:
            detections.names = class_names
            batch_detections.append(tap("detections", detections))
    return batch_detections


def suppress_and_map_to_photos(
    candidates: Candidates,
    batch_size: int,
    preset: Preset,
    letterboxes: Sequence[Letterbox] | None = None,
    max_det: int | None = None,
    tap: Tap = identity_tap,
) -> list[Detections]:
    """Run NMS on the candidates of a batch, and return one `Detections` for each image.

    If ``letterboxes`` are given, the boxes are mapped to the photos' pixels, either before or
    after NMS as the preset specifies, and are then clipped. Otherwise they stay in input pixels.
    """
    xyxy = candidates.xyxy
    if letterboxes and preset.nms_space == "photo":
        xyxy = unletterbox_batch(xyxy, candidates.batch_index, letterboxes)

    kept, kept_xyxy = _run_nms(xyxy, candidates, batch_size, preset, tap)
    kept_batch_index = candidates.batch_index[kept]

    if letterboxes and preset.nms_space == "input":
        kept_xyxy = unletterbox_batch(kept_xyxy, kept_batch_index, letterboxes)
    if letterboxes and preset.clip != "none":
        photo_shapes = np.array([letterbox.image_shape for letterbox in letterboxes])
        # The inset is 0 for clipping at the photo's edge, and 1 for clipping at its last pixel.
        clip_limits = photo_shapes - clip_inset(preset)
        kept_xyxy = clip_boxes(kept_xyxy, clip_limits.take(kept_batch_index, axis=0))

    # The columns are passed to `Detections` by position, so they follow the order of its fields.
    columns = (
        kept_xyxy,
        candidates.confidence[kept],
        candidates.class_id[kept],
        candidates.objectness[kept],
        candidates.anchor_index[kept],
    )
    columns_per_image = split_by_image(columns, kept_batch_index, batch_size, max_det)
    batch_detections = [Detections(*image_columns) for image_columns in columns_per_image]
    if letterboxes:
        for detections, letterbox in zip(batch_detections, letterboxes, strict=True):
            detections.image_shape = letterbox.image_shape
    return batch_detections


def _run_nms(
    xyxy: Array, candidates: Candidates, batch_size: int, preset: Preset, tap: Tap
) -> tuple[Array, Array]:
    """Run NMS on the candidates. ``xyxy`` holds their ``[N, 4]`` corners, in input or photo pixels.

    Returns:
        The ``[K]`` indices of the leaders, and the ``[K, 4]`` resulting boxes. Hard NMS returns
        each leader's box. Weighted NMS averages that box with the boxes that the leader suppressed.
    """
    nms_boxes = xyxy
    if preset.plus_one:
        # Some implementations compute the IoU with a width of x2 - x1 + 1, and likewise for the
        # height. Adding 1 to x2 and y2 reproduces that. The returned boxes are not enlarged.
        nms_boxes = xyxy + np.array([0, 0, 1, 1], xyxy.dtype)
    group_ids = _make_group_ids(candidates, batch_size, preset.agnostic)
    nms_boxes = tap("nms-boxes", nms_boxes)
    # Entry i is the index of the leader that suppressed candidate i, or i itself for a leader.
    leader_of_candidate = tap("leaders", find_leaders(nms_boxes, preset.iou, group_ids))

    (kept,) = (leader_of_candidate == np.arange(len(leader_of_candidate))).nonzero()
    if preset.merge == "weighted":
        return kept, merge_groups(xyxy, leader_of_candidate, candidates.objectness, kept)
    return kept, xyxy.take(kept, axis=0)


def _make_group_ids(candidates: Candidates, batch_size: int, agnostic: bool) -> Array | None:
    """Return ``[N]`` ids such that NMS may only compare candidates that have the same id.

    Boxes of different images never suppress each other, and boxes of different classes do so only
    in class-agnostic NMS. These ids let a single NMS call handle the whole batch. None means that
    all candidates may be compared.
    """
    if batch_size <= 1:
        return None if agnostic else candidates.class_id
    if agnostic:
        return candidates.batch_index
    ids_per_image = int(candidates.class_id.max(initial=0)) + 1
    group_ids: Array = candidates.batch_index * ids_per_image + candidates.class_id
    return group_ids


def _view_outputs(outputs: Outputs, input_shape: ShapeLike, layout: str | Layout) -> Heads:
    """View a model's outputs in the given layout. If ``layout`` is ``auto``, infer it first."""
    height_and_width = as_shape("input_shape", input_shape)
    arrays = as_arrays(outputs)
    if layout == "auto":
        return infer_layout(arrays, height_and_width)
    return arrange_heads(arrays, height_and_width, LAYOUTS.resolve(layout))


def _as_letterbox_per_image(
    letterboxes: Letterbox | Sequence[Letterbox] | None, heads: Heads
) -> Sequence[Letterbox] | None:
    """Return the letterboxes as a sequence, after checking their number and their input shape."""
    if letterboxes is None:
        return None
    if isinstance(letterboxes, Letterbox):
        letterboxes = [letterboxes]
    if len(letterboxes) != heads.batch_size:
        raise InputError(f"got {len(letterboxes)} letterboxes for a batch of {heads.batch_size}")
    for letterbox in letterboxes:
        if not isinstance(letterbox, Letterbox) or letterbox.input_shape != heads.input_shape:
            raise InputError(
                f"letterboxes must come from preprocess at the input shape {heads.input_shape}, "
                f"got {letterbox}"
            )
    return letterboxes


def _split_batch(
    heads: Heads, letterboxes: Sequence[Letterbox] | None, chunk_size: int
) -> list[tuple[Heads, Sequence[Letterbox] | None]]:
    """Split a batch and its letterboxes into chunks of at most ``chunk_size`` images."""
    if heads.batch_size <= chunk_size:
        return [(heads, letterboxes)]
    chunks = []
    for start in range(0, heads.batch_size, chunk_size):
        images = slice(start, start + chunk_size)
        chunk_letterboxes = None if letterboxes is None else letterboxes[images]
        chunks.append((heads.slice_batch(images), chunk_letterboxes))
    return chunks
