"""Views that show the outputs of any layout in one form. Nothing is copied or computed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from npyolox.errors import InputError
from npyolox.layouts import LAYOUTS, Layout
from npyolox.ops.checks import Array, Shape
from npyolox.ops.grid import level_sizes, make_grid, strides_of_maps, strides_of_rows

Outputs = Sequence[ArrayLike] | Array
Shapes = tuple[tuple[int, ...], ...]


class Block(NamedTuple):
    """A run of ``n`` anchors that lie together: one level, or all the rows of a flat output."""

    box: Array  # [B, n, 4]
    objectness: Array  # [B, n]
    classes: Array  # [B, n, C]


class Heads(NamedTuple):
    """A model's predictions for every anchor, in anchor order."""

    blocks: list[Block]
    layout: Layout
    input_shape: Shape
    strides: tuple[int, ...]
    grid: Array  # [3, A] column, row, stride

    @property
    def batch_size(self) -> int:
        return len(self.blocks[0].box)

    @property
    def num_classes(self) -> int | None:
        """The class count, which a model with its own NMS does not show."""
        return None if self.layout.arrangement == "final" else self.blocks[0].classes.shape[2]


def as_arrays(outputs: Outputs) -> list[Array]:
    """Return what a session's ``run`` gave, or its only array, as a list of arrays."""
    if isinstance(outputs, np.ndarray):
        return [outputs]
    if not isinstance(outputs, list | tuple) or not outputs:
        raise InputError("outputs must be a list of arrays, as InferenceSession.run returns")
    return [np.asarray(output) for output in outputs]


def arrange(arrays: list[Array], input_shape: Shape, layout: Layout) -> Heads:
    """View a model's outputs as `Heads`, or say why their shapes do not suit the layout."""
    strides, levels = plan(tuple([array.shape for array in arrays]), input_shape, layout)
    if layout.arrangement == "final":
        return Heads([_final(*(arrays[i] for i in levels[0]))], layout, input_shape, (), _NO_GRID)
    for array in arrays:
        if array.dtype.kind != "f":
            raise InputError(f"outputs must be floats, got {array.dtype}; dequantise them first")

    if layout.arrangement == "flat":
        rows = [arrays]
    elif layout.arrangement == "scrambled":
        batch, _, channels = arrays[0].shape
        pieces = np.split(arrays[0], np.cumsum(level_sizes(input_shape, strides))[:-1], axis=1)
        rows = [[piece.reshape(batch, channels, piece.shape[1]).swapaxes(1, 2)] for piece in pieces]
    else:
        rows = [[_rows(arrays[index], layout) for index in level] for level in levels]

    box, objectness, classes = _positions(layout.order, rows[0][0].shape[2], layout.split)
    if layout.split:
        blocks = [Block(r[box.start], r[objectness][..., 0], r[classes.start]) for r in rows]
    else:
        blocks = [Block(r[..., box], r[..., objectness], r[..., classes]) for (r,) in rows]
    return Heads(blocks, layout, input_shape, strides, make_grid(input_shape, strides))


@functools.lru_cache(maxsize=256)
def plan(
    shapes: Shapes, input_shape: Shape, layout: Layout
) -> tuple[tuple[int, ...], list[list[int]]]:
    """Return the strides, finest first, and which outputs make up each level."""
    ranks = [len(shape) for shape in shapes]
    misfit = InputError(
        f"outputs of shape {', '.join(str(list(shape)) for shape in shapes)} "
        f"do not suit the layout {LAYOUTS.spell(layout)}"
    )
    if len({shape[:1] for shape in shapes}) != 1:
        raise misfit
    if layout.arrangement == "final":
        if sorted(ranks) != [2, 3] or max(shapes, key=len) != (*min(shapes, key=len), 5):
            raise misfit
        return (), [[ranks.index(3), ranks.index(2)]]
    if layout.arrangement in ("flat", "scrambled"):
        if ranks != [3] or shapes[0][2] < 6 or layout.split:
            raise misfit
        return strides_of_rows(input_shape, shapes[0][1], layout.finest_stride), [[0]]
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
    return strides_of_maps(input_shape, sizes), levels


@functools.cache
def _positions(order: str, channels: int, split: bool) -> tuple[slice, int, slice]:
    """Return where box, objectness and classes lie among a level's channels, or its maps."""
    widths = {"box": 4, "objectness": 1, "class": channels - 5}
    parts = order.split("-")
    edges = itertools.accumulate((1 if split else widths[part] for part in parts), initial=0)
    spans = dict(zip(parts, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
    return spans["box"], spans["objectness"].start, spans["class"]


def _rows(level: Array, layout: Layout) -> Array:
    """View one map as ``[B, h * w, K]``."""
    batch, second, third, fourth = level.shape
    if layout.arrangement == "nhwc":
        return level.reshape(batch, second * third, fourth)
    return level.reshape(batch, second, third * fourth).swapaxes(1, 2)


def _final(detections: Array, labels: Array) -> Block:
    """Dress finished detections as anchors: the score as objectness, and a certain class."""
    scores = detections[..., 4]
    padding = (scores == 0) | (labels < 0)
    classes = labels[..., None] == np.arange(int(labels.max(initial=0)) + 1)
    return Block(detections[..., :4], np.where(padding, -1, scores), classes.astype(np.float32))


_NO_GRID = np.empty((3, 0), np.float32)
