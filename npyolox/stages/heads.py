"""Views that show the outputs of any layout in one form."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from npyolox._base.arrays import Array, Shape
from npyolox.conventions.class_names import MAX_CLASSES
from npyolox.conventions.layouts import LAYOUTS, Layout
from npyolox.errors import InputError
from npyolox.ops.grid import anchors_per_level, make_grid, strides_of_maps, strides_of_rows

Outputs = Sequence[ArrayLike] | Array
Shapes = tuple[tuple[int, ...], ...]

FINAL_COLUMNS = ("x1", "y1", "x2", "y2", "score", "class")
NO_GRID = np.empty((3, 0), np.float32)


class Channels(NamedTuple):
    """Where each prediction lies among an anchor's 5 + C values."""

    box: slice
    objectness: int
    classes: slice


class View(NamedTuple):
    """The predictions of a block's ``n`` anchors."""

    box: Array  # [B, n, 4]
    objectness: Array  # [B, n]
    classes: Array  # [B, n, C]


@dataclass(slots=True)
class Heads:
    """A model's predictions for every anchor, in anchor order.

    Attributes:
        blocks: Runs of ``n`` anchors that lie together: a level, or all the rows of a flat
            output. A block is one ``[B, n, 5+C]`` array or, if the layout is split, three
            arrays that would make it side by side.
        grid: ``[3, A]`` each anchor's column, row and stride.
    """

    blocks: list[list[Array]]
    channels: Channels
    layout: Layout
    input_shape: Shape
    strides: tuple[int, ...]
    grid: Array

    @property
    def batch_size(self) -> int:
        return len(self.blocks[0][0])

    @property
    def num_classes(self) -> int | None:
        """The class count, which a model with its own NMS does not show."""
        classes = self.channels.classes
        return None if self.layout.arrangement == "final" else classes.stop - classes.start

    @property
    def views(self) -> list[View]:
        """Each block, taken apart."""
        box, _, classes = self.channels
        if not self.layout.split:
            return [
                View(b[0][..., box], self.objectness(b), b[0][..., classes]) for b in self.blocks
            ]
        box_part, class_part = map(self.layout.order.split("-").index, ("box", "class"))
        return [View(b[box_part], self.objectness(b), b[class_part]) for b in self.blocks]

    def items(self, which: slice) -> Heads:
        """Return some batch items, as a batch of their own."""
        blocks = [[part[which] for part in block] for block in self.blocks]
        return replace(self, blocks=blocks)

    def objectness(self, block: list[Array]) -> Array:
        """Return a block's ``[B, n]`` objectness."""
        if self.layout.split:
            return block[self.layout.order.split("-").index("objectness")][..., 0]
        return block[0][..., self.channels.objectness]

    def with_views(self, views: Iterable[tuple[Array, Array, Array]], activated: bool) -> Heads:
        """Return these heads with other predictions, given as in `views`."""
        blocks = [[box, objectness[..., None], classes] for box, objectness, classes in views]
        layout = replace(self.layout, order=Layout.order, split=True, activated=activated)
        channels = find_channels(layout.order, 5 + blocks[0][2].shape[2])
        return replace(self, blocks=blocks, channels=channels, layout=layout)


class OutputStructure(NamedTuple):
    """What outputs' shapes mean under a layout."""

    layout: Layout
    input_shape: Shape
    strides: tuple[int, ...]  # finest first
    levels: list[list[int]]  # which outputs make up each block
    channels: Channels


def as_arrays(outputs: Outputs) -> list[Array]:
    """Return what a session's ``run`` gave, or its only array, as a list of arrays."""
    if isinstance(outputs, np.ndarray):
        return [outputs]
    if not isinstance(outputs, (list, tuple)) or not outputs:
        raise InputError("outputs must be a list of arrays, as InferenceSession.run returns")
    return list(map(np.asarray, outputs))


def format_shapes(shapes: Iterable[Sequence[object]]) -> str:
    """Spell shapes for a message."""
    return ", ".join(str(list(shape)) for shape in shapes)


def arrange_heads(arrays: list[Array], input_shape: Shape, layout: Layout) -> Heads:
    """View a model's outputs as `Heads`, or say why their shapes do not suit the layout."""
    return view_as_heads(
        match_structure(tuple([array.shape for array in arrays]), input_shape, layout), arrays
    )


def view_as_heads(plan: OutputStructure, arrays: list[Array]) -> Heads:
    """View outputs of the shapes that a plan was made for."""
    layout, input_shape, strides, levels, channels = plan
    if layout.arrangement == "final":
        heads = Heads([], channels, layout, input_shape, strides, NO_GRID)
        return heads.with_views([_final(arrays, layout.columns)], activated=True)
    for array in arrays:
        if array.dtype.kind != "f":
            raise InputError(f"outputs must be floats, got {array.dtype}; dequantise them first")

    if layout.arrangement == "flat":
        blocks = [arrays]
    elif layout.arrangement == "scrambled":
        batch, _, width = arrays[0].shape
        pieces = np.split(
            arrays[0], np.cumsum(anchors_per_level(input_shape, strides))[:-1], axis=1
        )
        blocks = [[piece.reshape(batch, width, piece.shape[1]).swapaxes(1, 2)] for piece in pieces]
    else:
        blocks = [[_rows(arrays[index], layout) for index in level] for level in levels]
    return Heads(blocks, channels, layout, input_shape, strides, make_grid(input_shape, strides))


@functools.lru_cache(maxsize=256)
def match_structure(shapes: Shapes, input_shape: Shape, layout: Layout) -> OutputStructure:
    """Work out the levels and strides, or raise if the shapes do not suit the layout."""
    ranks = [len(shape) for shape in shapes]
    misfit = InputError(
        f"outputs of shape {format_shapes(shapes)} do not suit the layout {LAYOUTS.to_text(layout)}"
    )
    if layout.arrangement == "final":
        if not _holds_columns(shapes, layout.columns):
            raise misfit
        return OutputStructure(layout, input_shape, (), [], find_channels(layout.order, 6))
    if len({shape[:1] for shape in shapes}) != 1:
        raise misfit
    if layout.arrangement in ("flat", "scrambled"):
        if ranks != [3] or shapes[0][2] < 6 or layout.split:
            raise misfit
        strides = strides_of_rows(input_shape, shapes[0][1], layout.finest_stride)
        return OutputStructure(
            layout, input_shape, strides, [[0]], find_channels(layout.order, shapes[0][2])
        )
    if set(ranks) != {4}:
        raise misfit

    first = layout.arrangement == "nchw"
    cells = [(s[2], s[3]) if first else (s[1], s[2]) for s in shapes]
    sizes = sorted(set(cells), reverse=True)
    levels = [[index for index, own in enumerate(cells) if own == size] for size in sizes]
    widths = {tuple(shapes[index][1 if first else 3] for index in level) for level in levels}
    width = widths.pop()
    if widths or len(width) != (3 if layout.split else 1) or sum(width) < 6:
        raise misfit
    if layout.split:
        named = dict(zip(layout.order.split("-"), width, strict=True))
        if (named["box"], named["objectness"]) != (4, 1):
            raise misfit
    strides = strides_of_maps(input_shape, sizes)
    return OutputStructure(
        layout, input_shape, strides, levels, find_channels(layout.order, sum(width))
    )


@functools.lru_cache(maxsize=64)
def find_channels(order: str, count: int) -> Channels:
    """Return where the predictions lie among ``count`` channels in that order."""
    widths, parts = {"box": 4, "objectness": 1, "class": count - 5}, order.split("-")
    edges = itertools.accumulate(map(widths.__getitem__, parts), initial=0)
    spans = dict(zip(parts, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
    return Channels(spans["box"], spans["objectness"].start, spans["class"])


def first_image_rows(heads: Heads) -> Array:
    """Return the first batch item as ``[A, 5+C]`` rows of box, objectness and classes."""
    return np.concatenate([np.column_stack([part[0] for part in view]) for view in heads.views])


def box_offsets(heads: Heads) -> Array:
    """Return ``[A, 4]`` tx, ty, tw, th, encoding them again if the model decodes."""
    box = np.concatenate([view.box[0] for view in heads.views], dtype=np.float64)
    coding = heads.layout.boxes
    if coding == "offsets":
        return box
    if coding == "normalized":
        box *= heads.input_shape[::-1] * 2
    if coding == "xyxy":
        box = np.hstack([(box[:, :2] + box[:, 2:]) / 2, box[:, 2:] - box[:, :2]])
    cells = box / heads.grid[2, :, None]
    return np.hstack([cells[:, :2] - heads.grid[:2].T, np.log(cells[:, 2:].clip(1e-6))])


def _rows(level: Array, layout: Layout) -> Array:
    """View one map as ``[B, h * w, K]``."""
    batch, second, third, fourth = level.shape
    if layout.arrangement == "nhwc":
        return level.reshape(batch, second * third, fourth)
    return level.reshape(batch, second, third * fourth).swapaxes(1, 2)


def _holds_columns(shapes: Shapes, columns: str) -> bool:
    """Whether the outputs are tables with those columns, and the same rows."""
    tables = [table.split(":") for table in columns.split("/")]
    named = sorted(name for table in tables for name in table if name != "-")
    if len(tables) != len(shapes) or named != sorted(FINAL_COLUMNS):
        return False
    rows = _final_rows(shapes, tables)
    return len(rows) in (1, 2) and all(
        table == ["-"] or shape == (*rows, len(table)) or (shape == rows and len(table) == 1)
        for shape, table in zip(shapes, tables, strict=True)
    )


def _final_rows(shapes: Shapes, tables: list[list[str]]) -> tuple[int, ...]:
    """Return ``(B, K)``, or ``(K,)`` for outputs without a batch axis."""
    return next(shape[:-1] for shape, table in zip(shapes, tables, strict=True) if "x1" in table)


def _final(arrays: list[Array], columns: str) -> View:
    """Dress finished detections as anchors: the score as objectness, and a certain class."""
    tables = [table.split(":") for table in columns.split("/")]
    rows = (1, *_final_rows(tuple(array.shape for array in arrays), tables))[-2:]
    named = {
        name: array.reshape(*rows, len(table))[..., index]
        for array, table in zip(arrays, tables, strict=True)
        for index, name in enumerate(table)
        if name != "-"
    }
    *corners, scores, labels = (named[name] for name in FINAL_COLUMNS)
    if (scores > 1.01).any() or (labels % 1 > 0).any() or (labels > np.float32(MAX_CLASSES)).any():
        raise InputError(
            f"its detections do not have the columns {columns}: a score is above 1, or a class "
            "is no class id"
        )
    padding = (scores == 0) | (labels < 0)
    classes = labels[..., None] == np.arange(int(labels.max(initial=0)) + 1)
    return View(np.stack(corners, -1), np.where(padding, -1, scores), classes.astype(np.float32))
