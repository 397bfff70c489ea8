"""The decode, explained: from a cell's grid point to its centre to its box."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from npyolox._base.arrays import Array, Shape, as_floats
from npyolox.conventions.presets import Preset
from npyolox.errors import InputError
from npyolox.ops.boxes import cxcywh_to_xyxy
from npyolox.ops.decode import decode_boxes
from npyolox.ops.grid import grid_shape, make_grid
from npyolox.photos.images import ImageLike, resize_with_pillow
from npyolox.render.boxes import class_colour
from npyolox.render.figures import new_figure
from npyolox.stages.candidates import select_candidates

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from npyolox.deploy.detector import Detector

Cells = Sequence[tuple[int, int]]

_LISTED = 6  # detections under each panel
_LEGEND = "square: grid point    dot: centre    line: box    dashed: merged    (input pixels)"


class _Mark(NamedTuple):
    """A chosen cell. All positions are in the plot's unit."""

    point: Array  # x, y
    box: Array  # x1, y1, x2, y2
    label: str = ""


def plot_grid(
    source: ImageLike,
    detector: Detector | None = None,
    *,
    level: int | None = None,
    cells: Cells | None = None,
    item: int = 0,
    channels_last: bool | None = None,
) -> Figure:
    """Plot grid points, chosen cells, their predicted centres and their boxes, with y down.

    Args:
        source: With a detector, a photo, drawn in input pixels. Without, one raw head
            ``[B, h, w, 5+C]`` or ``[B, 5+C, h, w]``, drawn in grid units.
        level: From 0, the finest. By default, each level that has a chosen cell.
        cells: (column, row) pairs. By default those behind the detections, or the three with
            the highest objectness in a bare head.
        item: The batch item of a bare head.
        channels_last: Which of the two shapes a bare head has, if that is not evident.
    """
    if detector is None:
        return _plot_head(as_floats("the head", source), cells, item, channels_last)  # type: ignore[arg-type]
    return _plot_photo(source, detector, level, cells)


def _plot_head(head: Array, cells: Cells | None, item: int, channels_last: bool | None) -> Figure:
    if head.ndim != 4 or not 0 <= item < len(head) or max(head.shape[1], head.shape[3]) < 6:
        raise InputError(
            f"a head must be [B, h, w, 5+C] or [B, 5+C, h, w] with item {item} in it, "
            f"got {list(head.shape)}"
        )
    if channels_last is None:
        channels_last = _is_channels_last(head[item])
    rows = head[item] if channels_last else head[item].transpose(1, 2, 0)
    shape, rows = (rows.shape[0], rows.shape[1]), rows.reshape(-1, rows.shape[2])
    chosen = np.argsort(-rows[:, 4], kind="stable")[:3] if cells is None else _indices(cells, shape)
    grid = make_grid(shape, (1,))[:, chosen]
    boxes = cxcywh_to_xyxy(decode_boxes(rows[chosen, :4], grid))
    figure, (axes,) = new_figure(1, (6.5, 6.5))
    marks = [
        _Mark(point, box, "({:.0f}, {:.0f})".format(*point))
        for point, box in zip(grid[:2].T, boxes, strict=True)
    ]
    _draw_level(axes, shape, 1, marks)
    axes.set(title=f"{shape[1]} x {shape[0]} cells", xlabel="column", ylabel="row")
    return figure


def _is_channels_last(head: Array) -> bool:
    first, middle, last = head.shape
    if min(first, last) < 6:
        return bool(last >= 6)
    if (first == middle) != (middle == last):  # a square grid
        return bool(first == middle)
    # Objectness, the fifth channel, lies far below the box offsets in a real head.
    as_first, as_last = (view[:4].mean() - view[4].mean() for view in (head, head.T))
    if abs(as_first - as_last) < 2:
        raise InputError(f"cannot tell the channel axis of {list(head.shape)}; pass channels_last=")
    return bool(as_last > as_first)


def _plot_photo(
    image: ImageLike, detector: Detector, level: int | None, cells: Cells | None
) -> Figure:
    strides, seen = detector.info.strides, dict[str, Any]()
    if not strides:
        raise InputError(
            "this model has its own NMS and shows no grid; `npyolox prepare` cuts it off"
        )
    if level not in (None, *range(len(strides))) or (cells is not None and level is None):
        raise InputError(f"choose a level from 0 to {len(strides) - 1}, for the strides {strides}")
    found = detector(image, tap=seen.setdefault)
    heads, candidates, leaders = seen["heads"], seen["candidates"], seen["leaders"]
    letterbox = detector.pipeline.letterbox_for(seen["image"])

    # The detection that each shown anchor went into, if any.
    number = {anchor: index for index, anchor in enumerate(found.anchor_index.tolist())}
    groups = zip(
        candidates.anchor_index.tolist(), candidates.anchor_index[leaders].tolist(), strict=True
    )
    went = {anchor: number[leader] for anchor, leader in groups if leader in number}
    if cells is not None and level is not None:
        own = np.flatnonzero(heads.grid[2] == strides[level])
        shape = grid_shape(heads.input_shape, strides[level])
        anchors = own[_indices(cells, shape)].tolist()
        candidates = select_candidates(heads, Preset(conf=0))
    else:
        anchors = list(went)
    boxes = dict(zip(candidates.anchor_index.tolist(), candidates.xyxy, strict=True))

    busy = sorted({int(heads.grid[2, anchor]) for anchor in anchors}) or [strides[0]]
    shown = busy if level is None else [strides[level]]
    (height, width), (left, top) = letterbox.resized_shape, letterbox.offset
    backdrop = resize_with_pillow(seen["image"], (2 * height, 2 * width), "bilinear")
    figure, panels = new_figure(len(shown), (5 * len(shown), 1.7 + 4.6 * min(height / width, 1.6)))
    for axes, stride in zip(panels, shown, strict=True):
        axes.imshow(backdrop, extent=(left, left + width, top + height, top), alpha=0.4)
        here = [anchor for anchor in anchors if heads.grid[2, anchor] == stride and anchor in boxes]
        marks = [_Mark(heads.grid[:2, anchor] * stride, boxes[anchor]) for anchor in here]
        _draw_level(axes, grid_shape(heads.input_shape, stride), stride, marks)
        shares = Counter(went[anchor] for anchor in here if anchor in went)
        _draw_detections(
            axes, letterbox.to_input(found.xyxy), found.class_name, shares, Counter(went.values())
        )
        margin = strides[-1] / 3
        axes.set_xlim(left - margin, left + width + margin)
        axes.set_ylim(top + height + margin, top - margin)
        axes.set_title(f"stride {stride}")
    figure.supxlabel(_LEGEND, fontsize=9)
    return figure


def _draw_detections(
    axes: Any, boxes: Array, names: Array, here: Counter[int], in_all: Counter[int]
) -> None:
    """Number each detection that cells of this level went into, and list them underneath."""
    badge = {"boxstyle": "circle,pad=0.15", "color": "black"}
    for index in here:
        _outline(axes, boxes[index], color="black", linewidth=1.4, linestyle="--")
        axes.annotate(index + 1, boxes[index, 2:], color="white", fontsize=8, bbox=badge)
    lines = [f"{i + 1}: {names[i]}, {here[i]} of its {in_all[i]} cell(s)" for i in sorted(here)]
    if len(lines) > _LISTED:
        lines[_LISTED:] = [f"and {len(lines) - _LISTED} more"]
    axes.set_xlabel("\n".join(lines), loc="left", fontsize=9, parse_math=False)


def _indices(cells: Cells, shape: Shape) -> Array:
    for column, row in cells:
        if not (0 <= column < shape[1] and 0 <= row < shape[0]):
            raise InputError(
                f"cell ({column}, {row}) is outside a grid of {shape[1]} columns and "
                f"{shape[0]} rows"
            )
    return np.array([row * shape[1] + column for column, row in cells], np.intp)


def _draw_level(axes: Any, shape: Shape, stride: int, marks: list[_Mark]) -> None:
    columns, rows, _ = make_grid(shape, (1,)) * stride
    axes.scatter(columns, rows, s=min(120 / max(shape), 8), color="0.3", linewidths=0)
    if marks:
        colours = [np.divide(class_colour(index), 290) for index in range(len(marks))]
        points, boxes = (
            np.array([mark.point for mark in marks]),
            np.array([mark.box for mark in marks]),
        )
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        axes.scatter(*points.T, s=22, marker="s", facecolors="none", edgecolors=colours)
        axes.scatter(*centres.T, s=10, color=colours, zorder=3)
        for mark, centre, colour in zip(marks, centres, colours, strict=True):
            axes.plot(*np.transpose([mark.point, centre]), color=colour, linewidth=0.8)
            _outline(axes, mark.box, color=colour, linewidth=0.9)
            if mark.label:
                axes.annotate(
                    mark.label, mark.point, (4, 4), textcoords="offset points", color=colour
                )
    axes.set_aspect("equal")
    axes.yaxis.set_inverted(True)


def _outline(axes: Any, box: Array, **style: Any) -> None:
    axes.plot(box[[0, 2, 2, 0, 0]], box[[1, 1, 3, 3, 1]], **style)
