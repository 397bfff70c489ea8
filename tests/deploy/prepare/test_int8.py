"""Tests of `prepare` with int8: a quantised model is written only if it is accurate and faster.

Accuracy is measured as agreement: how similar the detections of the quantised and the float model
are, from 0 to 1. The tests use `shapes`, the tiny model that ships with npyolox, on generated
pictures called scenes. The ``cli`` fixture runs a command in an empty temporary folder.
"""

import logging
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from npyolox import Detector, ModelError, prepare
from npyolox.deploy.prepare import int8
from npyolox.model.official import SHAPES_MODEL
from npyolox.scenes import make_scene
from npyolox.stages.agreement import agreement_over_photos

# Of these 12 images, 4 are used for calibration and 8 for testing.
SCENES = [make_scene(seed, (240, 320)).image for seed in range(12)]


def fake_speed_up(monkeypatch, speed_up):
    """Replace the timing of int8 models by a fixed result, so that no test depends on the CPU."""
    monkeypatch.setattr(int8, "_measure_speed_up", lambda *arguments: speed_up)


def multiply_weights(model, name, index, factor):
    """Multiply the values at ``index`` in the model's constant of this name."""
    (tensor,) = [tensor for tensor in model.graph.initializer if tensor.name == name]
    values = onnx.numpy_helper.to_array(tensor).copy()
    values[index] *= factor
    tensor.CopyFrom(onnx.numpy_helper.from_array(values, name))


def test_the_command_writes_an_accurate_model_with_7_bit_weights(cli, shapes_detector, monkeypatch):
    fake_speed_up(monkeypatch, 2.0)
    Path("photos").mkdir()
    for index, image in enumerate(SCENES):
        Image.fromarray(image).save(f"photos/{index}.png")
    # onnxruntime's quantiser must not add a logging handler to the calling program.
    handlers_before = list(logging.root.handlers)

    run = cli("prepare", "shapes", "-o", "int8.onnx", "--int8", "--photos", "photos")
    assert run.status == 0
    assert "on 8 other photos" in run.out  # These are the photos not used for calibration.
    assert "quantising" in run.err
    assert logging.root.handlers == handlers_before

    quantized = Detector("int8.onnx")
    unseen_images = [make_scene(seed).image for seed in range(50, 60)]
    float_results = [shapes_detector(image) for image in unseen_images]
    int8_results = [quantized(image) for image in unseen_images]
    # An agreement of exactly 1 would mean that nothing was quantised.
    assert 0.9 < agreement_over_photos(float_results, int8_results) < 1
    assert quantized.info == shapes_detector.info

    graph = onnx.load("int8.onnx").graph
    # The quantised model keeps the If nodes with which `prepare` skips unneeded class scores.
    assert "If" in {node.op_type for node in graph.node}
    constants = [onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer]
    int8_weights = [values for values in constants if values.dtype == np.int8]
    assert len(int8_weights) > 10
    # A CPU without the VNNI instructions adds two products of a uint8 and a weight in a signed
    # 16-bit integer, so that sum must not be able to overflow.
    largest_weight = max(int(abs(values).max()) for values in int8_weights)
    assert 2 * 255 * largest_weight < 2**15

    second_run = cli("prepare", "int8.onnx", "-o", "twice.onnx", "--int8", "--photos", "photos")
    assert second_run.status == 2
    assert "already prepared or quantised" in second_run.err


def test_sensitive_layers_are_kept_in_float_until_the_agreement_is_reached(
    working_folder, monkeypatch
):
    fake_speed_up(monkeypatch, 2.0)
    # The first layer gets one channel with huge values, which the second layer ignores. The float
    # model still works, but in int8 that channel's range leaves no precision for the others.
    model = onnx.load(SHAPES_MODEL)
    first_layer, second_layer = [node for node in model.graph.node if node.op_type == "Conv"][:2]
    multiply_weights(model, first_layer.input[1], index=0, factor=3000)
    multiply_weights(model, second_layer.input[1], index=np.s_[:, 0], factor=0)
    onnx.save(model, "sensitive.onnx")

    messages = []
    outcomes = prepare(
        "sensitive.onnx",
        "int8.onnx",
        int8=True,
        photos=SCENES,
        min_agreement=0.8,
        on_progress=messages.append,
    )
    attempt_reports = [message for message in messages if "agreement" in message]
    assert len(attempt_reports) > 1
    # The outcome ends "with N more layers in float", where N counts the sensitive layers.
    assert "with 0 more" not in outcomes["int8"]


@pytest.mark.parametrize(
    ("speed_up", "min_agreement", "reason"),
    [(1.0, 0.5, "no faster"), (2.0, 1.0, "both reaches an agreement of 1 and is faster")],
)
def test_a_slow_or_inaccurate_model_is_not_written(
    working_folder, monkeypatch, speed_up, min_agreement, reason
):
    fake_speed_up(monkeypatch, speed_up)
    with pytest.raises(ModelError, match=f"{reason}.*; nothing was written$"):
        prepare("shapes", "int8.onnx", int8=True, photos=SCENES, min_agreement=min_agreement)
    assert not Path("int8.onnx").exists()


def test_too_few_photos_are_refused(cli, photos):
    command = ("prepare", "shapes", "-o", "int8.onnx", "--int8")
    assert cli(*command).refused("--photos")
    # The fixture `photos` is a folder of only four photos.
    assert "8 photos or more" in cli(*command, "--photos", photos).err


def test_photos_with_too_few_objects_are_refused(working_folder):
    black_photos = [np.zeros((64, 64, 3), np.uint8)] * 9
    with pytest.raises(ModelError, match="too few"):
        prepare("shapes", "int8.onnx", int8=True, photos=black_photos)
