"""Convert the text of a command-line option to a Python value.

The commands pass these functions to argparse as ``type=``. Each function checks only the syntax of
the text. The library checks later whether the value is valid, for example whether a class exists.
"""

from __future__ import annotations

import argparse
import re

from npyolox.conventions.class_names import OTHER_CLASSES


def parse_path(text: str) -> str:
    """Return a path unchanged. Refuse an empty path, which an unset shell variable can produce."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty; give the name of a file or folder")
    return text


def parse_comma_list(text: str) -> list[str]:
    """Split ``a,b,c`` into its items, and remove the spaces around each item."""
    return [item.strip() for item in text.split(",")]


def parse_input_size(text: str) -> tuple[int, int]:
    """Parse ``640``, ``384x640`` or ``384,640`` as (height, width). One number means a square."""
    match = re.fullmatch(r"(?P<height>\d+)(?:\s*[x,]\s*(?P<width>\d+))?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(
            f"expected one number such as 640, or height x width such as 384x640, got {text!r}"
        )
    height = int(match["height"])
    width = int(match["width"]) if match["width"] else height
    return height, width


def parse_conf_per_class(text: str) -> float | dict[str, float]:
    """Parse one confidence threshold, or thresholds by class such as ``0.3,person=0.5``.

    Thresholds by class are returned as a dict. A number without a class name applies to all classes
    that are not named, and has the key `OTHER_CLASSES`.
    """
    syntax_error = argparse.ArgumentTypeError(
        f"expected 0.3, or one threshold per class as in 0.3,person=0.5,dog=0.2, got {text!r}"
    )
    thresholds: dict[str, float] = {}
    for item in parse_comma_list(text):
        class_name, _, threshold_text = item.rpartition("=")
        if not class_name:
            class_name = OTHER_CLASSES
        if class_name in thresholds:  # The class was given twice.
            raise syntax_error
        try:
            thresholds[class_name] = float(threshold_text)
        except ValueError:
            raise syntax_error from None
    if "=" not in text:
        return thresholds[OTHER_CLASSES]
    return thresholds


def parse_colors(text: str) -> list[str] | dict[str, str]:
    """Parse a list of colours such as ``red,#00ff80``, or colours by class such as ``dog=red``."""
    items = parse_comma_list(text)
    if "=" not in text:
        return items
    colors_by_class = {}
    for item in items:
        class_name, _, color = item.rpartition("=")
        colors_by_class[class_name] = color
    return colors_by_class
