"""The comparison of recipes on photos, tested with real models and COCO photos.

A recipe says how a photo becomes the input tensor. npyolox first estimates it with a probe, which
runs the model on synthetic images. It then runs photos with both possible values of each assumed
part, and keeps the more confident value.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from exports import Export
from videos import write_clip

from npyolox import RECIPES, Detector, compare, load_image, prepare
from npyolox.deploy.detector import with_photos
from npyolox.model.recognition import input_recipe
from npyolox.model.recognition.recipe_comparison import RecipeSample
from npyolox.model.session import Model

pytestmark = pytest.mark.usefixtures("working_folder")


def save_model_that_expects(data, model_name, channels, normalization):
    """Save a copy of a real model that expects this channel order and normalisation."""
    export = Export(data / "models" / f"nano-{model_name}.onnx").with_expected_input(
        channels, normalization
    )
    return export.save(Path("model.onnx"), [export.flat_rows()])


@pytest.mark.parametrize("normalization", ["none", "unit", "imagenet"])
@pytest.mark.parametrize("channels", ["bgr", "rgb"])
@pytest.mark.parametrize("model_name", ["megvii-416", "person-192"])
def test_every_channel_order_and_normalization_is_found(
    real_data, coco_photos, model_name, channels, normalization
):
    detector = Detector(save_model_that_expects(real_data, model_name, channels, normalization))
    assert detector.info.recipe.normalization == normalization  # The probe alone finds this.

    sample = RecipeSample([str(path) for path in coco_photos], stop_early=True)
    info = with_photos(detector, sample).info
    expected_recipe = f"megvii,channels={channels},normalization={normalization}"
    assert info.recipe == RECIPES.resolve(expected_recipe)
    assert (info.names is None) == (model_name == "person-192")


def test_photos_correct_a_wrongly_assumed_normalization(real_data, coco_photos, monkeypatch):
    # With this unreachable limit, the probe mistakes 0..1 input for ImageNet's normalisation.
    monkeypatch.setattr(input_recipe, "_MIN_RELATIVE_RESPONSE_FOR_UNIT_INPUT", 9)
    model = save_model_that_expects(real_data, "megvii-416", "rgb", "unit")
    assert Detector(model).info.recipe.normalization == "imagenet"
    assert Detector(model, photos=coco_photos).info.recipe.normalization == "unit"


def test_all_commands_find_the_same_recipe(real_data, coco_photos, cli):
    model = save_model_that_expects(real_data, "megvii-416", "rgb", "none")
    photos = real_data / "coco/images"
    run = cli("eval", photos, real_data / "coco/instances.json", "-m", model, "--json")
    assert json.loads(run.out)["AP"] == pytest.approx(32.27, abs=0.05)
    assert run.err.count("using --recipe megvii,channels=rgb") == 1

    inspection = json.loads(cli("inspect", model, photos, "--json").out)
    assert inspection["assumed"] == ["padding"]
    assert "rgb gives" in inspection["evidence"]["recipe"]

    assert cli("prepare", model, "-o", "checked.onnx", "--photos", photos).status == 0
    prepare(model, "unchecked.onnx")
    checked = Detector("checked.onnx").info
    unchecked = Detector("unchecked.onnx").info
    assert (checked.recipe.channels, checked.assumed) == ("rgb", {"padding"})
    assert (unchecked.recipe.channels, unchecked.assumed) == ("bgr", {"channels", "padding"})

    for shard in ("0/2", "1/2"):
        run = cli("detect", photos, "-m", "unchecked.onnx", "-o", "out", "--shard", shard)
        assert run.status == 0
        assert ("channels=rgb" in run.err) == (shard == "0/2")
    report = compare(photos, "out", model)
    assert report
    assert not report.causes


def test_a_resumed_job_keeps_the_recipe_that_it_started_with(real_data, coco_photos, cli):
    model = save_model_that_expects(real_data, "megvii-416", "rgb", "none")
    Path("photos").mkdir()
    for added_photos in (coco_photos[:2], coco_photos[2:40]):
        for photo in added_photos:
            shutil.copy(photo, "photos")
        assert cli("detect", "photos", "-m", model, "-o", "out", "--resume").status == 0
    manifest = json.loads(Path("out/.npyolox-run").read_text())
    assert manifest["settings"]["recipe"] == "megvii"


def test_compare_on_one_photo_says_that_results_with_the_other_channel_order_may_be_right(
    real_data, coco_photos
):
    model = save_model_that_expects(real_data, "megvii-416", "rgb", "none")
    rgb_detections = Detector(model, recipe="megvii,channels=rgb")(coco_photos[0])
    cause = compare(coco_photos[0], rgb_detections, model).causes[0]
    assert cause.id == "channel-order"
    assert "may be no fault" in cause.fix


def test_no_comparison_runs_for_a_given_recipe_or_too_few_photos(
    real_data, coco_photos, monkeypatch
):
    model = real_data / "models/nano-megvii-416.onnx"
    with_given_recipe = Detector(model, recipe="megvii")
    with_assumed_recipe = Detector(model)
    monkeypatch.setattr(Model, "run", None)  # Any inference is now an error.
    assert with_photos(with_given_recipe, coco_photos).info == with_given_recipe.info
    assert with_photos(with_assumed_recipe, coco_photos[:4]).info.assumed == {"channels", "padding"}


def test_a_right_assumption_is_kept_on_random_subsets(real_data, coco_photos):
    detector = Detector(real_data / "models/nano-person-192.onnx")
    photos = [load_image(path) for path in coco_photos]
    rng = np.random.default_rng(0)
    for _ in range(20):
        indices = rng.permutation(len(photos))[: rng.integers(5, 40)]
        sample = RecipeSample([photos[i] for i in indices], stop_early=True)
        assert with_photos(detector, sample).info.recipe == RECIPES["megvii"]


def test_many_copies_of_a_misleading_photo_do_not_change_the_recipe(real_data, coco_photos):
    model = real_data / "models/nano-megvii-416.onnx"
    right_detector = Detector(model, recipe="megvii,channels=bgr")
    wrong_detector = Detector(model, recipe="megvii,channels=rgb")

    def score(detector, photo):
        return sum(detector(photo).confidence ** 4)

    misleading_photo = max(
        coco_photos[:30],
        key=lambda photo: score(wrong_detector, photo) - score(right_detector, photo),
    )
    assert score(wrong_detector, misleading_photo) > 1.1 * score(right_detector, misleading_photo)
    write_clip("still.mp4", [load_image(misleading_photo)[:320, :320].copy()] * 40)
    for photos in ("still.mp4", [misleading_photo] * 40):
        assert Detector(model, photos=photos).info.recipe == RECIPES["megvii"]
