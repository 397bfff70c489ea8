"""Work out, once, how a model must be fed and read. See docs/models.md for the evidence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox.conventions.class_names import COCO_NAMES, get_names, wrong_name_count_error
from npyolox.conventions.layouts import LAYOUTS, Layout
from npyolox.conventions.recipes import RECIPES, Recipe
from npyolox.errors import InputError, ModelError
from npyolox.model.metadata import ModelInfo, from_metadata, names_from_metadata
from npyolox.model.outputs import Reader, read_outputs
from npyolox.model.probe import Probe, Scale, measure_scale, sees_street_signs, unsettled
from npyolox.model.session import Model
from npyolox.ops.grid import check_input_shape
from npyolox.stages.heads import arrange_heads

DEFAULT_SIZE = 640
RECIPE_PARTS = {"channels": "channel order", "normalization": "normalisation", "padding": "padding"}

_GIVEN, _STORED = "given as an option", "stored in the model's metadata"
_KNOWN = "that of the official file"
_IN_USE = 0.05  # classes that are the best of more anchors than this share have been trained


def recognise(
    model: Model,
    *,
    layout: Layout | None = None,
    recipe: Recipe | None = None,
    imgsz: Shape | None = None,
    names: Sequence[Sequence[str]] = (),
) -> tuple[Model, ModelInfo]:
    """Settle each question by an option, else by metadata, else from under ten inferences.

    ``names`` are the readings of a list of names; the first that fits is taken. The model that
    is returned may have been cut back to its heads.
    """
    stored, evidence = from_metadata(model.metadata), {}
    shape, evidence["input_shape"] = _input_shape(model, imgsz, stored)
    assumed = {"input_shape"} if "assumed" in evidence["input_shape"] else set()

    known = stored.layout if stored else LAYOUTS.get(model.file.known_layout or "")
    how_known = _STORED if stored else _KNOWN
    if known and layout in (None, known):
        anchors = None if known.columns else (Probe(model, shape), known)
        reader = Reader(model, known, _GIVEN if layout else how_known, anchors)
    else:
        reader = read_outputs(model, shape, layout)
    evidence["layout"] = reader.evidence
    if stored and reader.layout == stored.layout:
        reader = reader._replace(preset=stored.preset, max_per_class=stored.max_per_class)
        strides, num_classes, evidence["strides"] = stored.strides, stored.num_classes, _STORED
    else:
        strides, num_classes, evidence["strides"] = _count(reader)
    if reader.layout.columns and len(reader.model.outputs[0]["shape"]) < 3:
        reader.model.batch = reader.model.batch or 1  # such a table mixes a batch's images

    if recipe:
        evidence["recipe"] = _GIVEN
    elif known:
        recipe, evidence["recipe"] = stored.recipe if stored else RECIPES["megvii"], how_known
        assumed |= stored.assumed & RECIPE_PARTS.keys() if stored else set()
    else:
        recipe, evidence["recipe"] = _guess_recipe(model, reader)
        assumed |= {"channels", "padding"}
        assumed |= {"normalization"} if recipe.normalization != "none" else set()
    if model.dtype == "uint8" and recipe.normalization != "none":
        raise ModelError("its input is uint8, which cannot hold a normalised recipe; use 'megvii'")

    info = ModelInfo(
        shape,
        reader.layout,
        strides,
        num_classes,
        None,
        recipe,
        reader.preset,
        reader.max_per_class,
        frozenset(assumed),
        evidence,
    )
    labels, named = _name_classes(model, reader, info, names, stored is not None)
    counted = "counted from its heads" if num_classes else "its own NMS hides the count"
    evidence["classes"] = f"{counted}; {named}"
    return reader.model, replace(info, names=labels)


def _input_shape(model: Model, imgsz: Shape | None, stored: ModelInfo | None) -> tuple[Shape, str]:
    if imgsz is not None:
        wanted, how = imgsz, _GIVEN
    elif stored and "input_shape" not in stored.assumed:
        wanted, how = stored.input_shape, _STORED
    else:
        wanted, how = (DEFAULT_SIZE, DEFAULT_SIZE), "dynamic, so this is assumed; set it with imgsz"
    shape = model.size[0] or wanted[0], model.size[1] or wanted[1]
    if imgsz is not None and shape != wanted:
        raise fixed_size(model, f"imgsz cannot be {wanted}")
    if None not in model.size:
        return shape, "fixed in the model"
    if not stored or shape != stored.input_shape:
        check_input_shape(shape, max(stored.strides, default=32) if stored else 32)
    return shape, how


def fixed_size(model: Model, consequence: str) -> InputError:
    """Return the error for an option that needs a dynamic size."""
    prepared = from_metadata(model.metadata) is not None
    advice = (
        "`npyolox prepare` could not make it dynamic, so leave that option out"
        if prepared or any((side or 0) % 32 for side in model.size)
        else "leave that option out, or try `npyolox prepare`, which makes most sizes dynamic"
    )
    return InputError(f"its input is fixed at {model.size}, so {consequence}; {advice}")


def _count(reader: Reader) -> tuple[tuple[int, ...], int | None, str]:
    """Return the strides, the number of classes, and the evidence for the strides."""
    if reader.anchors is None:
        return (), None, "its own NMS hides them"
    probe, layout = reader.anchors
    heads = arrange_heads(_declared_outputs(probe.model) or probe.blocks(), probe.shape, layout)
    if reader.layout.columns:
        return (), heads.num_classes, f"its heads have {heads.strides}; its outputs have no anchors"
    return heads.strides, heads.num_classes, f"they give the outputs' {heads.grid.shape[1]} anchors"


def _declared_outputs(model: Model) -> list[Array] | None:
    """Return stand-ins for the outputs, if their shapes are known without running the model."""
    shapes = [(1, *port["shape"][1:]) for port in model.outputs]
    sides = [*model.size, *(side for shape in shapes for side in shape)]
    if min(map(len, shapes)) > 2 and all(isinstance(side, int) and side > 0 for side in sides):
        return [np.empty(shape, np.float32) for shape in shapes]
    return None


def _guess_recipe(model: Model, reader: Reader) -> tuple[Recipe, str]:
    """Measure the scale, and fill in the rest from the exporters that write such a model."""
    if model.dtype == "uint8":
        scale = Scale("none", "the input is uint8, so it wants 0..255")
    elif reader.anchors is None:
        raise unsettled("its own NMS hides the evidence")
    else:
        scale = measure_scale(*reader.anchors)
    layout = reader.layout
    bubbliiiing = replace(layout, arrangement="nchw") == Layout() and layout.arrangement != "nhwc"
    if scale.normalization == "none":
        paddle = len(model.inputs) > 1
        return replace(RECIPES["megvii"], channels="rgb" if paddle else "bgr"), scale.measured
    family = RECIPES["centered" if bubbliiiing and reader.model is model else "legacy"]
    return replace(family, normalization=scale.normalization), scale.measured


def _name_classes(
    model: Model, reader: Reader, info: ModelInfo, given: Sequence[Sequence[str]], prepared: bool
) -> tuple[tuple[str, ...] | None, str]:
    """Return the names, and how they are known."""
    count, how = info.num_classes, _GIVEN if given else _STORED
    own = next((own for own in given if len(own) == count), given[0] if given else None)
    own = names_from_metadata(model.metadata) if own is None else own
    if own is not None:
        names = get_names(own, count)
        if given and names and count and len(names) < count:
            _check_unused(reader, info, len(names))
            how += ", and the other classes are unused"
        return names, f"names {how}"
    if count != len(COCO_NAMES) or prepared or reader.anchors is None:
        return None, "no names, so labelled by number"
    if model.file.known_layout:
        return COCO_NAMES, f"COCO's names, {_KNOWN}"
    is_coco, seen = _is_coco(*reader.anchors, info)
    if is_coco:
        return COCO_NAMES, f"{seen}, so it has COCO's names"
    return None, f"{seen}, so it is labelled by number; names= (--names) takes a list, or coco"


def _is_coco(probe: Probe, layout: Layout, info: ModelInfo) -> tuple[bool, str]:
    is_coco, seen = sees_street_signs(probe, layout, info.recipe)
    if is_coco or "normalization" not in info.assumed:
        return is_coco, seen
    return sees_street_signs(probe, layout, other_choice(info.recipe, "normalization"))


def _check_unused(reader: Reader, info: ModelInfo, count: int) -> None:
    """Refuse a short list of names if the model has been trained on the classes beyond it."""
    if reader.anchors:
        probe, layout = reader.anchors
        _, classes = probe.street_signs(layout, info.recipe)
        if (classes.argmax(1) >= count).mean() > _IN_USE or _is_coco(probe, layout, info)[0]:
            raise wrong_name_count_error(count, info.num_classes, ", and it uses the others too")


def other_choice(recipe: Recipe, part: str) -> Recipe:
    """Return a recipe with the other channel order, or the other way to normalise."""
    if part == "channels":
        return replace(recipe, channels="bgr" if recipe.channels == "rgb" else "rgb")
    return replace(recipe, normalization="unit" if recipe.normalization != "unit" else "imagenet")
