"""Photos settle the recipe."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from exports import Export
from videos import write_clip

from npyolox import RECIPES, Detector, compare, load_image, prepare
from npyolox.deploy.detector import tried_on
from npyolox.model.session import Model


def wanting(data, name, channels, normalization):
    export = Export(data / "models" / f"nano-{name}.onnx").wanting(channels, normalization)
    return export.save(Path("m.onnx"), [export.flat()])


@pytest.mark.parametrize("normalization", ["none", "unit", "imagenet"])
@pytest.mark.parametrize("channels", ["bgr", "rgb"])
@pytest.mark.parametrize("name", ["megvii-416", "person-192"])
def test_every_order_and_scale_is_found(data, coco_photos, here, name, channels, normalization):
    detector = Detector(wanting(data, name, channels, normalization))
    assert detector.info.recipe.normalization == normalization  # from the probe alone
    settled = tried_on(detector, list(map(str, coco_photos)), quick=True).info
    assert settled.recipe == RECIPES.resolve(f"megvii,{channels=!s},{normalization=!s}")
    assert (settled.names is None) == (name == "person-192")


def test_photos_correct_a_wrongly_assumed_mean(data, coco_photos, here, monkeypatch):
    monkeypatch.setattr("npyolox.model.probe._FINE_SHARE", 9)
    path = wanting(data, "megvii-416", "rgb", "unit")
    assert Detector(path).info.recipe.normalization == "imagenet"
    assert Detector(path, photos=coco_photos).info.recipe.normalization == "unit"


def test_the_commands_share_one_answer(data, coco_photos, cli):
    model, photos = wanting(data, "megvii-416", "rgb", "none"), data / "coco/images"
    run = cli("eval", photos, data / "coco/instances.json", "-m", model, "--json")
    assert json.loads(run.out)["AP"] == pytest.approx(32.27, abs=0.05)
    assert run.err.count("using --recipe megvii,channels=rgb") == 1

    facts = json.loads(cli("inspect", model, photos, "--json").out)
    assert facts["assumed"] == ["padding"]
    assert "rgb gives" in facts["evidence"]["recipe"]
    assert cli("prepare", model, "-o", "known.onnx", "--photos", photos).status == 0
    prepare(model, "unknown.onnx")
    known, unknown = (Detector(name).info for name in ("known.onnx", "unknown.onnx"))
    assert (known.recipe.channels, known.assumed) == ("rgb", {"padding"})
    assert (unknown.recipe.channels, unknown.assumed) == ("bgr", {"channels", "padding"})

    for shard in "0/2", "1/2":
        run = cli("detect", photos, "-m", "unknown.onnx", "-o", "out", "--shard", shard)
        assert run.status == 0
        assert ("channels=rgb" in run.err) == (shard == "0/2")
    report = compare(photos, "out", model)
    assert report
    assert not report.causes


def test_a_resumed_run_keeps_its_recipe(data, coco_photos, cli):
    model = wanting(data, "megvii-416", "rgb", "none")
    Path("some").mkdir()
    for photos in coco_photos[:2], coco_photos[2:40]:
        for photo in photos:
            shutil.copy(photo, "some")
        assert cli("detect", "some", "-m", model, "-o", "out", "--resume").status == 0
    assert json.loads(Path("out/.npyolox-run").read_text())["settings"]["recipe"] == "megvii"


def test_one_photo_leaves_room_for_the_port_to_be_right(data, coco_photos, here):
    model = wanting(data, "megvii-416", "rgb", "none")
    theirs = Detector(model, recipe="megvii,channels=rgb")(coco_photos[0])
    cause = compare(coco_photos[0], theirs, model).causes[0]
    assert cause.id == "channel-order"
    assert "may be no fault" in cause.fix


def test_a_known_recipe_and_a_few_photos_cost_nothing(data, coco_photos, monkeypatch):
    path, photos = data / "models/nano-megvii-416.onnx", list(map(str, coco_photos))
    given, assumed = Detector(path, recipe="megvii"), Detector(path)
    monkeypatch.setattr(Model, "run", None)
    assert tried_on(given, photos).info == given.info
    assert tried_on(assumed, photos[:4]).info.assumed == {"channels", "padding"}


def test_a_right_assumption_stands(data, coco_photos):
    detector = Detector(data / "models/nano-person-192.onnx")
    photos, rng = list(map(load_image, coco_photos)), np.random.default_rng(0)
    for _ in range(20):
        folder = [photos[i] for i in rng.permutation(79)[: rng.integers(5, 40)]]
        assert tried_on(detector, folder, quick=True).info.recipe == RECIPES["megvii"]


def test_a_fixed_camera_counts_as_one_photo(data, coco_photos, here):
    path = data / "models/nano-megvii-416.onnx"
    right, wrong = (Detector(path, recipe=f"megvii,channels={own}") for own in ("bgr", "rgb"))
    misleading = max(
        coco_photos[:30],
        key=lambda p: sum(wrong(p).confidence ** 4) - sum(right(p).confidence ** 4),
    )
    assert sum(wrong(misleading).confidence ** 4) > 1.1 * sum(right(misleading).confidence ** 4)
    write_clip("still.mp4", [load_image(misleading)[:320, :320].copy()] * 40)
    for photos in "still.mp4", [misleading] * 40:
        assert Detector(path, photos=photos).info.recipe == RECIPES["megvii"]
