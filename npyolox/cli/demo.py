"""Check the installation: detect in a generated scene with the embedded model, offline."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable
from pathlib import Path

from npyolox._base.outputs import OutputFile
from npyolox.cli.options import add_output_file, output_file
from npyolox.cli.printing import escape_unprintable, print_table
from npyolox.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    add_output_file(parser, "the picture (default: npyolox-demo.png)", "-o", "--output")
    parser.add_argument(
        "--seed", type=int, default=1, help="another number gives another scene (default: 1)"
    )


def run(arguments: argparse.Namespace) -> int:
    from npyolox import Detector, box_iou, draw_boxes
    from npyolox.render.encoding import save_picture
    from npyolox.scenes import CLASS_NAMES, make_scene

    if arguments.seed < 0:
        raise InputError(f"--seed must be 0 or more, got {arguments.seed}")
    detector = Detector("shapes")
    output = output_file(arguments, *detector.files) or OutputFile(_unused_name())
    scene = make_scene(arguments.seed)
    found = detector(scene.image)
    overlaps = box_iou(scene.xyxy, found.xyxy) * (scene.class_id[:, None] == found.class_id)

    rows = [("shape", "true box", "detected box", "confidence", "IoU")]
    matched = set()
    for class_id, box, overlap in zip(scene.class_id, scene.xyxy, overlaps, strict=True):
        result = "missed", "", ""
        if overlap.max(initial=0) >= 0.5:
            matched.add(best := int(overlap.argmax()))
            result = _box(found.xyxy[best]), f"{found.confidence[best]:.2f}", f"{overlap[best]:.2f}"
        rows.append((CLASS_NAMES[class_id], _box(box), *result))
    for extra in sorted(set(range(len(found))) - matched):
        result = _box(found.xyxy[extra]), f"{found.confidence[extra]:.2f}", ""
        rows.append((found.class_name[extra], "not there", *result))
    print_table(rows)

    save_picture(draw_boxes(scene.image, found), output)
    print(
        escape_unprintable(
            f"Found {len(matched)} of {len(scene.xyxy)} shapes. The picture is {output.name}"
        )
    )
    print("This model knows only shapes. For a real photo (downloads yolox-s, 36 MB, once):")
    print("  npyolox detect photo.jpg --draw -o results")
    return int(2 * len(matched) < len(scene.xyxy))


def _unused_name() -> Path:
    path, number = Path("npyolox-demo.png"), 1
    while os.path.lexists(path):
        number += 1
        path = Path(f"npyolox-demo-{number}.png")
    return path


def _box(corners: Iterable[float]) -> str:
    return " ".join(f"{value:3.0f}" for value in corners)
