"""A network of the default size, YOLOX-S, over a folder of JPEGs."""

from __future__ import annotations

import shutil
from collections.abc import Iterator

import peers
from harness import DATA, OURS, SCRATCH, Table, model, photos, race

from npyolox import Detector, evaluate, prepare
from npyolox.io.sampling import sample_evenly

CALIBRATED = 16  # as `prepare` chooses them among the 79 photos


def tables() -> Iterator[Table]:
    if not DATA:
        return
    source, fast, int8 = model("s-distilled-640"), SCRATCH / "s.onnx", SCRATCH / "s-int8.onnx"
    prepare(source, fast)
    prepare(source, int8, int8=True, photos=photos())
    prepare(
        source, plain_int8 := SCRATCH / "s-plain.onnx", int8=True, photos=photos(), branches=False
    )
    (folder := SCRATCH / "unseen").mkdir()
    unseen = [path for path in photos() if path not in sample_evenly(photos(), CALIBRATED)]
    paths = [shutil.copy(path, folder) for path in unseen]

    settings = {
        "as exported": (source, False),
        "prepared": (fast, False),
        "prepared, rect": (fast, True),
        "int8": (int8, False),
        "int8, rect": (int8, True),
    }
    detectors = {name: Detector(path, rect=rect) for name, (path, rect) in settings.items()}
    contestants = {name: lambda given, d=d: list(d.stream(given)) for name, d in detectors.items()}
    if peers.INSTALLED:
        contestants["Megvii's loop"] = peers.megvii_loop(source)
        for name, path in ("on OpenVINO", source), ("on OpenVINO, our int8 file", plain_int8):
            contestants[name] = peers.megvii_loop(source, peers.OpenVinoSession(str(path), 640))
    times = race(contestants, [paths[::2]], rounds=5)
    times = {name: ms / len(paths[::2]) for name, ms in times.items()}

    header = (
        "S size, a folder of JPEGs",
        "ms an image",
        "Against Megvii's loop",
        "Against OpenVINO",
        "AP",
    )
    table = Table("The default size", header)
    for name, ms in times.items():
        ratios = [
            times[peer] / ms if peer in times else None for peer in ("Megvii's loop", "on OpenVINO")
        ]
        ap = ""
        if name in settings:
            scored = Detector(settings[name][0], rect=settings[name][1], conf=0.001, iou=0.65)
            ap = f"{evaluate(folder, DATA / 'coco/instances.json', scored).overall['AP']:.2f}"
            if ratios[0]:
                table.ratios[f"S size, {name}: against Megvii's loop"] = ratios[0]
        label = f"{OURS}, {name}" if name in settings else name
        table.add(label, ms, *(f"{own:.2f}x" if own else "" for own in ratios), ap)
    yield table
