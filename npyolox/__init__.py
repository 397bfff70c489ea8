"""Everything around a YOLOX network, in NumPy.

Names are imported on first use, so the stage functions need nothing but NumPy and the command
line starts at once.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from npyolox.dense import decode_outputs as decode_outputs
    from npyolox.dense import non_max_suppression as non_max_suppression
    from npyolox.detections import Detections as Detections
    from npyolox.detector import Detector as Detector
    from npyolox.errors import ImageError as ImageError
    from npyolox.errors import InputError as InputError
    from npyolox.errors import ModelError as ModelError
    from npyolox.io.images import load_image as load_image
    from npyolox.layouts import LAYOUTS as LAYOUTS
    from npyolox.layouts import Layout as Layout
    from npyolox.ops.activation import sigmoid as sigmoid
    from npyolox.ops.boxes import box_iou as box_iou
    from npyolox.ops.letterbox import Letterbox as Letterbox
    from npyolox.ops.nms import batched_nms as batched_nms
    from npyolox.ops.nms import nms as nms
    from npyolox.ops.nms import weighted_nms as weighted_nms
    from npyolox.pipeline import postprocess as postprocess
    from npyolox.preprocessing import preprocess as preprocess
    from npyolox.presets import PRESETS as PRESETS
    from npyolox.presets import Preset as Preset
    from npyolox.recipes import RECIPES as RECIPES
    from npyolox.recipes import Recipe as Recipe
    from npyolox.render.boxes import draw_boxes as draw_boxes
    from npyolox.render.grid import plot_grid as plot_grid
    from npyolox.validate.compare import compare as compare

_EXPORTS = {
    "dense": ("decode_outputs", "non_max_suppression"),
    "detections": ("Detections",),
    "detector": ("Detector",),
    "errors": ("ImageError", "InputError", "ModelError"),
    "io.images": ("load_image",),
    "layouts": ("LAYOUTS", "Layout"),
    "ops.activation": ("sigmoid",),
    "ops.boxes": ("box_iou",),
    "ops.letterbox": ("Letterbox",),
    "ops.nms": ("batched_nms", "nms", "weighted_nms"),
    "pipeline": ("postprocess",),
    "preprocessing": ("preprocess",),
    "presets": ("PRESETS", "Preset"),
    "recipes": ("RECIPES", "Recipe"),
    "render.boxes": ("draw_boxes",),
    "render.grid": ("plot_grid",),
    "validate.compare": ("compare",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:  # hidden from type checkers, so that they still catch a misspelt name
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'npyolox' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"npyolox.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
