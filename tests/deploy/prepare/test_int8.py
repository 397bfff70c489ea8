import logging
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from npyolox import Detector, ModelError, prepare
from npyolox.deploy.prepare import int8
from npyolox.scenes import make_scene
from npyolox.stages.agreement import agreement, agreement_sums

SCENES = [make_scene(seed, (240, 320)).image for seed in range(12)]


@pytest.fixture
def speed(monkeypatch):
    """Tests time nothing: the speed-up is whatever this list holds."""
    speed_up = [2.0]
    monkeypatch.setattr(int8, "_speed_up", lambda *arguments: speed_up[0])
    return speed_up


def test_a_gated_model_agrees_on_other_photos_and_is_safe_without_vnni(cli, speed, shapes):
    Path("photos").mkdir()
    for index, image in enumerate(SCENES):
        Image.fromarray(image).save(f"photos/{index}.png")
    handlers = list(logging.root.handlers)
    run = cli("prepare", "shapes", "-o", "m.onnx", "--int8", "--photos", "photos")
    assert run.status == 0
    assert "on 8 other photos" in run.out
    assert "quantising" in run.err
    assert logging.root.handlers == handlers
    detector, unseen = Detector("m.onnx"), [make_scene(seed).image for seed in range(50, 60)]
    assert 0.9 < agreement(sum(agreement_sums(shapes(own), detector(own)) for own in unseen)) < 1
    assert detector.info == shapes.info
    assert "If" in {n.op_type for n in onnx.load("m.onnx").graph.node}
    weights = [
        own
        for own in map(onnx.numpy_helper.to_array, onnx.load("m.onnx").graph.initializer)
        if own.dtype == np.int8
    ]
    # Two products of a byte and a weight must fit in 16 bits.
    assert len(weights) > 10
    assert 2 * 255 * max(int(abs(own).max()) for own in weights) < 2**15
    assert cli("prepare", "m.onnx", "-o", "n.onnx", "--int8", "--photos", "photos").status == 2


def test_sensitive_layers_are_left_in_float_until_it_passes(here, speed):
    model = onnx.load(Detector("shapes").files[0])
    stored = {own.name: own for own in model.graph.initializer}
    layer, reader = [node for node in model.graph.node if node.op_type == "Conv"][:2]

    def scale(name, where, factor):
        values = onnx.numpy_helper.to_array(stored[name]).copy()
        values[where] *= factor
        stored[name].CopyFrom(onnx.numpy_helper.from_array(values, name))

    # One channel with vast values, which nothing reads, takes all of int8's steps.
    scale(layer.input[1], 0, 3000)
    scale(reader.input[1], np.s_[:, 0], 0)
    onnx.save(model, "fragile.onnx")
    told = []
    outcomes = prepare(
        "fragile.onnx",
        "m.onnx",
        int8=True,
        photos=SCENES,
        min_agreement=0.8,
        on_progress=told.append,
    )
    assert sum("agreement" in line for line in told) > 1
    assert "with 0 more" not in outcomes["int8"]


@pytest.mark.parametrize(("speed_up", "gate"), [(1.0, 0.5), (2.0, 1.0)])
def test_nothing_is_written_unless_it_is_faithful_and_faster(here, speed, speed_up, gate):
    speed[0] = speed_up
    with pytest.raises(ModelError, match="no faster" if speed_up == 1 else "both faithful"):
        prepare("shapes", "m.onnx", int8=True, photos=SCENES, min_agreement=gate)
    assert not Path("m.onnx").exists()


def test_too_little_to_gate_on(cli, photos):
    command = "prepare", "shapes", "-o", "m.onnx", "--int8"
    assert cli(*command).refused("--photos")
    assert "8 photos or more" in cli(*command, "--photos", photos).err
    with pytest.raises(ModelError, match="too few"):
        prepare("shapes", "m.onnx", int8=True, photos=[np.zeros((64, 64, 3), np.uint8)] * 9)
