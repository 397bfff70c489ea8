"""What an output folder remembers of the detector that filled it."""

from __future__ import annotations

import json
from typing import Any

from npyolox.conventions.layouts import LAYOUTS
from npyolox.conventions.presets import PRESETS
from npyolox.conventions.recipes import RECIPES
from npyolox.model.tiled_pipeline import AnyPipeline, TiledPipeline


def detector_settings(pipeline: AnyPipeline) -> dict[str, Any]:
    """Return all that decides the detections, as JSON gives it back.

    What is not in use is ``None``, as it is in the folders of a version that lacked it.
    """
    tiles = None
    if isinstance(pipeline, TiledPipeline):
        tiles = (pipeline.tiling.tile_shape, pipeline.tiling.overlap)
        pipeline = pipeline.pipeline
    info = pipeline.info
    settings = {
        "the model's SHA-256": pipeline.model.file.digests(),
        "preset": PRESETS.to_text(pipeline.preset),
        "recipe": RECIPES.to_text(info.recipe),
        "layout": LAYOUTS.to_text(info.layout),
        "imgsz": info.input_shape,
        "names": info.names,
        "classes": pipeline.classes and sorted(set(pipeline.classes)),
        "max_det": pipeline.max_det,
        "max_per_class": pipeline.max_per_class,
        "rect": pipeline.rect,
        "conf by class": pipeline.class_conf or None,
        "tiles": tiles,
    }
    return dict(json.loads(json.dumps(settings)))
