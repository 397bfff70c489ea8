"""Define the options of ``npyolox detect`` that control how boxes and labels are drawn.

Each option sets a keyword argument of `draw_boxes`. An option that the user leaves out has the
value ``None`` and is not passed on, so that `draw_boxes` applies its own default.
"""

from __future__ import annotations

import argparse
from typing import Any

from npyolox.cli.argument_types import parse_colors, parse_path

# These are the keyword arguments of `draw_boxes` that have a command-line option.
_STYLE_KEYWORDS = ("font", "labels", "scores", "colors", "line_width", "label_size")


def add_drawing_options(parser: argparse.ArgumentParser) -> None:
    """Add the drawing options to a command's parser."""
    add = parser.add_argument_group("drawing").add_argument
    add(
        "--line-width",
        type=int,
        metavar="PIXELS",
        help="the width of a box's outline (default: scaled to the photo and the box)",
    )
    add(
        "--label-size",
        type=int,
        metavar="PIXELS",
        help="the font size of the labels (default: scaled to the photo and the box)",
    )
    add(
        "--colors",
        "--colours",
        type=parse_colors,
        metavar="COLOR,...",
        help="box colours in the order of the class ids, as in red,#00ff80, or by class, as in "
        "dog=red,cat=blue",
    )
    add(
        "--no-labels",
        dest="labels",
        action="store_false",
        default=None,
        help="draw the boxes without labels",
    )
    add(
        "--no-scores",
        dest="scores",
        action="store_false",
        default=None,
        help="leave the confidence out of the labels",
    )
    # --label and --no-labels set the same keyword, because `labels` takes a template or False.
    add(
        "--label",
        dest="labels",
        metavar="TEXT",
        help="a template for the labels, such as '{index} {name} {confidence:.1f}'",
    )
    add(
        "--font",
        type=parse_path,
        metavar="FILE",
        help="the font for the labels (default: a built-in font that has only Latin letters)",
    )


def drawing_style(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `draw_boxes` that the user set on the command line.

    The values are checked here, so that a mistake such as a missing font is reported before the
    model is loaded.
    """
    style = {}
    for keyword in _STYLE_KEYWORDS:
        value = getattr(arguments, keyword)
        if value is not None:
            style[keyword] = value
    if style:
        from npyolox.render.boxes import check_drawing_style

        check_drawing_style(**style)
    return style
