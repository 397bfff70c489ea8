"""Tiles on mosaics of the COCO photos, beside sahi and one pass at full size."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from harness import DATA, NPYOLOX, SCRATCH, Table, model, race, run_process
from PIL import Image

import npyolox
from npyolox.conventions.class_names import COCO_NAMES

CONF = 0.05
SAHI = "sahi around `Detector`"


def tables() -> Iterator[Table]:
    if not DATA:
        return
    table = Table(
        "Tiles",
        ("Nano on 24 megapixels", "AP", "AP, held out", "Seconds", "Against sahi", "Peak MB"),
    )
    sets = mosaics((1, 2)), mosaics((3, 4), (750, 570))
    npyolox.prepare(model(), fast := SCRATCH / "tiles.onnx")
    settings = {
        "no tiles": (model(), {}, []),
        "one pass at full size, prepared": (
            fast,
            {"imgsz": (4000, 6016)},
            ["--imgsz", "4000x6016"],
        ),
        "`--tile`, fixed size": (model(), {"tile": True}, ["--tile"]),
        "`--tile`, prepared": (fast, {"tile": True}, ["--tile"]),
    }
    runners: dict[str, Callable[[str], npyolox.Detections]] = {
        name: npyolox.Detector(path, conf=CONF, **options)
        for name, (path, options, _) in settings.items()
    }
    if find_spec("sahi"):
        runners[SAHI] = sahi_runner(runners["no tiles"])
        runners["sahi around Megvii's demo code"] = sahi_runner(megvii_detector())
    photos = sorted(map(str, sets[0][0].iterdir()))
    times = race(runners, photos, 3)
    for name, runner in runners.items():
        peak = ""
        if name in settings:
            path, _, flags = settings[name]
            peak = run_process([*NPYOLOX, "detect", photos[0], "-m", path, "--conf", CONF, *flags])[
                1
            ]
        ratio = times.get(SAHI, np.nan) / times[name]
        scores = (average_precision(runner, *own) for own in sets)
        table.add(name, *scores, times[name] / 1000, f"{ratio:.2f}x", peak)
    yield table


def average_precision(
    runner: Callable[[str], npyolox.Detections], folder: Path, truth: Path
) -> str:
    with (results := SCRATCH / "tiles.jsonl").open("w") as file:
        for path in map(str, folder.iterdir()):
            print(json.dumps({**runner(path).to_dict(), "source": path}), file=file)
    return f"{npyolox.evaluate(folder, truth, results, COCO_NAMES).overall['AP']:.1f}"


def megvii_detector() -> Callable[[np.ndarray], npyolox.Detections]:
    import megvii_demo
    import onnxruntime

    session = onnxruntime.InferenceSession(model())
    return lambda rgb: npyolox.Detections.from_table(
        megvii_demo.detect(session, rgb[..., ::-1], CONF)
    )


def sahi_runner(detector: Callable[..., npyolox.Detections]) -> Callable[[str], npyolox.Detections]:
    """Return sahi with 416 px tiles and its other defaults."""
    logging.getLogger("sahi").disabled = True
    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction

    class Adapter(DetectionModel):
        def load_model(self) -> None:
            self.model = detector

        def perform_inference(self, image: np.ndarray) -> None:
            self._original_predictions = detector(image)

        def _create_object_prediction_list_from_original_predictions(
            self, shift_amount_list: list[int], full_shape_list: list[int] | None
        ) -> None:
            shift, shape = np.ravel(shift_amount_list).tolist(), full_shape_list
            shape = None if shape is None else np.ravel(shape).tolist()
            self._object_prediction_list_per_image = [
                [
                    ObjectPrediction(list(box), class_id, name, None, score, shift, shape)
                    for box, score, class_id, name in self._original_predictions.tolist()
                    if box[0] < box[2] and box[1] < box[3]
                ]
            ]

    adapter = Adapter(confidence_threshold=CONF, device="cpu")

    def run(path: str) -> npyolox.Detections:
        found = get_sliced_prediction(path, adapter, 416, 416, verbose=0).object_prediction_list
        rows = [[*own.bbox.to_xyxy(), own.score.value, own.category.id] for own in found]
        return npyolox.Detections.from_table(np.array(rows))

    return run


def mosaics(seeds: tuple[int, ...], cell: tuple[int, int] = (600, 400)) -> tuple[Path, Path]:
    """Write 6000x4000 mosaics of shuffled photos, each fitted to its cell, with annotations."""
    assert DATA
    coco = json.loads((DATA / "coco/instances.json").read_text())
    (folder := SCRATCH / f"mosaics-{seeds[0]}-{cell[0]}").mkdir()
    places = [
        (x, y) for y in range(0, 4001 - cell[1], cell[1]) for x in range(0, 6001 - cell[0], cell[0])
    ]
    images, boxes = [], []
    for seed in seeds:
        mosaic = Image.new("RGB", (6000, 4000), (114, 114, 114))
        order = np.resize(np.random.default_rng(seed).permutation(coco["images"]), len(places))
        for (x, y), image in zip(places, order, strict=True):
            scale = min(cell[0] / image["width"], cell[1] / image["height"])
            size = round(image["width"] * scale), round(image["height"] * scale)
            mosaic.paste(Image.open(DATA / "coco/images" / image["file_name"]).resize(size), (x, y))
            for box in coco["annotations"]:
                if box["image_id"] == image["id"]:
                    bbox = (np.multiply(box["bbox"], scale) + np.array([x, y, 0, 0])).tolist()
                    boxes.append(
                        {**box, "image_id": seed, "bbox": bbox, "area": box["area"] * scale**2}
                    )
        mosaic.save(folder / f"{seed}.jpg", quality=92)
        images.append({"id": seed, "file_name": f"{seed}.jpg"})
    truth = folder.with_suffix(".json")
    truth.write_text(json.dumps({**coco, "images": images, "annotations": boxes}))
    return folder, truth
