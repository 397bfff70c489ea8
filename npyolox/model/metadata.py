"""What a model can say of itself, in its ONNX metadata."""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from npyolox._base.arrays import Shape, as_shape
from npyolox.conventions.layouts import LAYOUTS, Layout
from npyolox.conventions.presets import NO_SECOND_NMS, PRESETS, Preset
from npyolox.conventions.recipes import RECIPES, Recipe
from npyolox.errors import InputError, ModelError

FORMAT_VERSION = 2
_KEY = "npyolox"


@dataclass(frozen=True)
class ModelInfo:
    """All that is needed to run a model, and how each part of it is known.

    Attributes:
        input_shape: (height, width) in pixels.
        num_classes: ``None`` if its own NMS hides the count.
        names: Fewer than the classes if the rest are unused.
        preset: The rules that hold when none are named. A model that was exported with its own NMS
            has that one's.
        max_per_class: That NMS's cap, once it has been cut off.
        assumed: Which of ``channels``, ``normalization``, ``padding`` and ``input_shape`` are
            only assumed.
        evidence: A sentence for each of ``input_shape``, ``layout``, ``strides``, ``classes``
            and ``recipe``.
    """

    input_shape: Shape
    layout: Layout
    strides: tuple[int, ...]
    num_classes: int | None
    names: tuple[str, ...] | None
    recipe: Recipe
    preset: Preset = PRESETS["default"]
    max_per_class: int | None = None
    assumed: frozenset[str] = field(default=frozenset(), compare=False)
    evidence: dict[str, str] = field(default_factory=dict, compare=False)


def to_metadata(info: ModelInfo) -> dict[str, str]:
    """Return the key-value pairs that `from_metadata` and `names_from_metadata` read."""
    stored = {
        "version": FORMAT_VERSION,
        "input_shape": info.input_shape,
        "layout": LAYOUTS.to_text(info.layout),
        "strides": info.strides,
        "num_classes": info.num_classes,
        "recipe": RECIPES.to_text(info.recipe),
        "preset": PRESETS.to_text(info.preset),
        "max_per_class": info.max_per_class,
        "assumed": sorted(info.assumed),
    }
    pairs = {_KEY: json.dumps(stored)}
    if info.names:
        pairs["names"] = json.dumps(info.names, ensure_ascii=False)
    return pairs


def from_metadata(metadata: Mapping[str, str]) -> ModelInfo | None:
    """Return what `npyolox prepare` stored in a model, if it did."""
    if _KEY not in metadata:
        return None
    try:
        stored = json.loads(metadata[_KEY])
        if stored["version"] > FORMAT_VERSION:
            raise InputError(f"it has format version {stored['version']}; upgrade npyolox")
        layout = LAYOUTS.resolve(stored["layout"])
        preset = NO_SECOND_NMS if layout.columns else stored.get("preset", "default")
        return ModelInfo(
            as_shape("input_shape", stored["input_shape"]),
            layout,
            tuple(stored["strides"]),
            stored["num_classes"],
            None,
            RECIPES.resolve(stored["recipe"]),
            PRESETS.resolve(preset),
            stored.get("max_per_class"),
            frozenset(stored.get("assumed", ())),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"its {_KEY!r} metadata cannot be read: {error}") from error


def names_from_metadata(metadata: Mapping[str, str]) -> tuple[str, ...] | None:
    """Read ``names``: a list, or the ``{0: 'name'}`` that many export scripts write."""
    if "names" not in metadata:
        return None
    try:
        names: Any = ast.literal_eval(metadata["names"])
        if isinstance(names, dict):
            names = [names[key] for key in sorted(names, key=int)]
        return tuple(map(str, [names] if isinstance(names, str) else names))
    except (ValueError, SyntaxError, TypeError) as error:
        raise ModelError("its 'names' metadata is not a list; pass names= (--names)") from error
