"""Every public function and command, on a small input and a large one."""

from __future__ import annotations

import itertools
import json
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from harness import (
    DATA,
    NPYOLOX,
    OURS,
    SCRATCH,
    Table,
    head_tensors,
    model,
    photos,
    race,
    run_process,
)
from PIL import Image
from suppression import scene

import npyolox
from npyolox.conventions.class_names import COCO_NAMES
from npyolox.io.results import writers
from npyolox.io.results.coco import CocoIds
from npyolox.io.results.readers import read_results
from npyolox.testing import assert_detections_close, check_nms

BIG_PHOTO = SCRATCH / "12-megapixel.jpg"


def tables() -> Iterator[Table]:
    Image.open(photos()[0]).resize((4000, 3000)).save(BIG_PHOTO, quality=90)
    yield functions()
    yield commands()


def detections(count: int) -> npyolox.Detections:
    boxes, scores = scene("clustered", count)
    found = npyolox.Detections.from_table(
        np.c_[boxes * 400 / boxes.max(), scores, np.arange(count) % 80]
    )
    found.names, found.source, found.image_shape = COCO_NAMES, "a.jpg", (426, 640)
    return found


def functions() -> Table:
    table = Table("Functions", ("Call", "Small", "ms", "Large", "ms"))

    def row(name: str, function: Callable[..., object], inputs: dict[str, object]) -> None:
        timed = (
            (label, race({OURS: function}, [given], 5)[OURS]) for label, given in inputs.items()
        )
        table.add(name, *itertools.chain(*timed))

    detector, ids = npyolox.Detector(model()), CocoIds({"a.jpg": 1}, None)
    files = {"0.3 megapixels": photos()[0], "12 megapixels": BIG_PHOTO}
    arrays = {label: npyolox.load_image(path) for label, path in files.items()}
    found = {f"{count:,} boxes": detections(count) for count in (10, 1000)}
    row(
        "sigmoid",
        npyolox.sigmoid,
        {f"{n:,} values": np.linspace(-9, 9, n, dtype="f4") for n in (100, 10**6)},
    )
    row("load_image", npyolox.load_image, files)
    for recipe in npyolox.RECIPES:
        row(
            f"preprocess to 640, {recipe}",
            lambda pixels, r=recipe: npyolox.preprocess(pixels, 640, r),
            arrays,
        )
    row(
        "preprocess to 640, EXIF-turned",
        lambda pixels: npyolox.preprocess(np.rot90(pixels), 640),
        arrays,
    )
    row("detector(path)", detector, files)
    row(
        "draw_boxes, by photo", lambda pixels: npyolox.draw_boxes(pixels, found["10 boxes"]), arrays
    )
    row(
        "draw_boxes, by boxes",
        lambda boxes: npyolox.draw_boxes(arrays["0.3 megapixels"], boxes),
        found,
    )
    row("str(detections)", str, found)
    row("assert_detections_close", lambda boxes: assert_detections_close(boxes, boxes), found)
    formats = {
        "jsonl": lambda record: [writers.jsonl_line(record)],
        "json": lambda record: writers.coco_lines([record], ids),
        "csv": lambda record: writers.csv_lines([record]),
        "txt": writers.yolo_lines,
    }
    for suffix, lines in formats.items():
        row(f"write .{suffix}", lambda boxes, f=lines: "".join(f(boxes.to_dict())), found)
        paths = {label: SCRATCH / f"{label}.{suffix}" for label in found}
        for label, path in paths.items():
            path.write_text("".join(lines(found[label].to_dict())))
        row(f"read .{suffix}", read_results, paths)
    outputs, size = head_tensors("nano-heads-640")
    batches = {
        f"batch {n}": [np.concatenate(level) for level in zip(*outputs[:n], strict=True)]
        for n in (1, 32)
    }
    row("decode_outputs", lambda batch: npyolox.decode_outputs(batch, size), batches)
    row("postprocess", lambda batch: npyolox.postprocess(batch, size), batches)
    row(
        "check_nms",
        lambda count: check_nms(npyolox.nms, examples=count),
        {"20 examples": 20, "200 examples": 200},
    )
    return table


def large_evaluation(count: int = 5000) -> tuple[Path, Path, list[Path]]:
    """Write photos with 8 objects each, their annotations, and 100 boxes each in three formats."""
    (folder := SCRATCH / "many").mkdir()
    Image.new("RGB", (640, 480)).save(blank := SCRATCH / "blank.jpg")
    rng, images, boxes, tables = np.random.default_rng(0), [], [], {}
    for number in range(1, count + 1):
        (path := folder / f"{number}.jpg").write_bytes(blank.read_bytes())
        images.append({"id": number, "file_name": path.name, "width": 640, "height": 480})
        ltwh, classes = rng.uniform(10, 220, (8, 4)), rng.integers(80, size=8)
        for bbox, own in zip(ltwh.tolist(), classes.tolist(), strict=True):
            boxes.append({"image_id": number, "category_id": own + 1, "bbox": bbox})
        near = np.arange(100) % 8
        xyxy = np.c_[ltwh[:, :2], ltwh[:, :2] + ltwh[:, 2:]][near] + rng.normal(0, 3, (100, 4))
        given = np.where(np.arange(100) < 20, classes[near], rng.integers(80, size=100))
        tables[str(path)] = np.c_[xyxy, np.sort(rng.random(100) ** 4)[::-1], given]
    categories = [{"id": number, "name": name} for number, name in enumerate(COCO_NAMES, 1)]
    truth = SCRATCH / "many.json"
    truth.write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))

    def records() -> Iterator[writers.Record]:
        for source, table in tables.items():
            found = npyolox.Detections.from_table(table)
            found.names, found.source, found.image_shape = COCO_NAMES, source, (480, 640)
            yield found.to_dict()

    ids = CocoIds({source: n for n, source in enumerate(tables, 1)}, range(1, 81))
    texts = {
        SCRATCH / "results.json": writers.coco_lines(records(), ids),
        SCRATCH / "results.jsonl": map(writers.jsonl_line, records()),
        SCRATCH / "results.csv": writers.csv_lines(records()),
    }
    for path, lines in texts.items():
        path.write_text("".join(lines))
    return folder, truth, list(texts)


def commands() -> Table:
    table = Table("Commands", ("npyolox ...", "Seconds", "Peak MB"))
    with_model, photo, folder = ("-m", model()), photos()[0], Path(photos()[0]).parent
    out = "--overwrite", "-o"

    def results(name: str, *words: object) -> Path:
        command = [*NPYOLOX, "detect", *with_model, "--format", "jsonl", *words]
        (path := SCRATCH / f"{name}.jsonl").write_bytes(subprocess.check_output(command))
        return path

    swapped, twice = (
        ("--recipe", "megvii,channels=rgb"),
        ("--recipe", "megvii,channels=rgb,pad_value=0"),
    )
    record = json.loads(results("strange", photo).read_text())
    record["detections"][0]["box"][0] += 30
    (strange := SCRATCH / "strange.jsonl").write_text(json.dumps(record))
    runs = {
        "--help": (0, "--help"),
        "detect --help": (0, "detect", "--help"),
        "demo": (0, "demo", *out, SCRATCH / "demo.png"),
        "inspect": (0, "inspect", model()),
        "detect, a photo": (0, "detect", photo, *with_model),
        "detect --draw, 12 megapixels": (
            0,
            "detect",
            BIG_PHOTO,
            *with_model,
            "--draw",
            *out,
            SCRATCH / "big",
        ),
        f"detect --draw, {len(photos())} photos": (
            0,
            "detect",
            folder,
            *with_model,
            "--draw",
            *out,
            SCRATCH / "all",
        ),
        "prepare": (0, "prepare", model(), *out, SCRATCH / "width.onnx"),
        "compare, agreeing": (0, "compare", photo, results("same", photo), *with_model),
        "compare, one fault": (1, "compare", photo, results("one", photo, *swapped), *with_model),
        "compare, two faults": (1, "compare", photo, results("two", photo, *twice), *with_model),
        "compare, no known cause": (1, "compare", photo, strange, *with_model),
        "compare, two faults, conf 0.001": (
            1,
            "compare",
            photo,
            results("low", photo, *twice, "--conf", "0.001"),
            *with_model,
            "--conf",
            "0.001",
        ),
        "compare, one fault, 12 megapixels": (
            1,
            "compare",
            BIG_PHOTO,
            results("big", BIG_PHOTO, *swapped),
            *with_model,
        ),
        f"compare, one fault, {len(photos())} photos": (
            1,
            "compare",
            folder,
            results("all", folder, *swapped),
            *with_model,
        ),
        "vectors": (0, "vectors", "-o", SCRATCH / "kit"),
        "grid": (0, "grid", photo, *with_model, *out, SCRATCH / "grid.png"),
        "profile --no-options": (0, "profile", photo, "--no-options", *with_model),
    }
    if DATA:
        runs[f"eval, {len(photos())} photos"] = (
            0,
            "eval",
            folder,
            DATA / "coco/instances.json",
            *with_model,
        )
    many, truth, files = large_evaluation()
    for path in files:
        runs[f"eval, 5,000 photos of 100 boxes, {path.suffix}"] = (
            0,
            "eval",
            many,
            truth,
            "--results",
            path,
        )
    every = "--format", "coco-dataset", "--format", "yolo-dataset", "--crops"
    runs[f"detect, both data sets and crops, {len(photos())} photos"] = (
        0,
        "detect",
        folder,
        *with_model,
        *every,
        *out,
        SCRATCH / "sets",
    )
    for name, (status, *words) in runs.items():
        table.add(name, *run_process([*NPYOLOX, *words], status))
    return table
