import json
import shlex

import pytest
from PIL import Image
from videos import write_scene_video

from npyolox.deploy.prepare import int8


def test_profile(cli, photos):
    run = cli(
        "profile",
        photos,
        "-m",
        "shapes",
        "--runs",
        4,
        "--threads",
        2,
        "--no-options",
        "--json",
        "--plot",
        "p.png",
    )
    result = json.loads(run.out)
    assert list(result["stages"]) == ["load", "resize", "inference", "decode", "nms", "draw"]
    assert sum(stage["share"] for stage in result["stages"].values()) == pytest.approx(1)
    assert all(0 < stage["p50"] <= stage["p95"] for stage in result["stages"].values())
    assert result["anchors"] == 1344 > result["candidates"] > result["detections"] > 1
    assert list(result["sweep"]) == ["1", "2"]
    assert "Conv" in result["operators"]
    assert Image.open("p.png").size == (1200, 360)
    assert "nearly every anchor" in cli("profile", "-m", "shapes", "--runs", 1, "--conf", 0).out


def test_each_option_has_a_speed_an_agreement_and_a_command_that_works(cli, monkeypatch):
    monkeypatch.setattr(int8, "_speed_up", lambda *arguments: 2)
    run = cli(
        "profile",
        write_scene_video("a b.mp4"),
        "-m",
        "shapes",
        "--runs",
        2,
        "--json",
        "--plot",
        "p.png",
    )
    options = {option["name"]: option for option in json.loads(run.out)["options"]}
    assert list(options) == [
        *("as it is", "prepared", "prepared, rect"),
        *("prepared, rect, 224x224", "prepared, rect, 160x160", "int8", "int8, rect"),
    ]
    assert (
        options["prepared"]["agreement"] > 0.999 > options["prepared, rect, 160x160"]["agreement"]
    )
    assert all(option["ms"] > 0 for option in options.values())
    assert Image.open("p.png").width == 1600
    for name in "prepared, rect, 160x160", "int8, rect":
        for command in options[name]["command"].split("; "):
            assert cli(*shlex.split(command)[1:]).status == 0
