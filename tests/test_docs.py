"""Run each page's Python blocks, and its npyolox commands, in order."""

import re
import runpy
import shlex
import shutil
from pathlib import Path
from typing import get_args

import av
import numpy as np
import onnx
import pytest
from exports import derive
from opencv_port import Port
from PIL import Image, ImageDraw
from videos import write_clip

from npyolox import LAYOUTS, PRESETS, RECIPES, Stage
from npyolox._base.files import file_digest
from npyolox.cli.main import COMMANDS, main
from npyolox.conventions.class_names import COCO_NAMES
from npyolox.model import official
from npyolox.scenes import make_scene
from npyolox.validate.compare.causes import CAUSES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need a cluster or a compiled program, and have tests of their own.
TESTED_ELSEWHERE = re.compile(r"--scheduler|--check |\$")


@pytest.fixture
def workspace(photos, here, monkeypatch):
    """The files that the examples name. An 80-class copy of `shapes` stands in for yolox-s."""
    Path(".cache").mkdir()
    model = derive(official.SHAPES_MODEL, "megvii", here, len(COCO_NAMES))
    named = onnx.load(model)
    onnx.helper.set_model_props(named, {"names": str(COCO_NAMES)})
    onnx.save(named, model)
    monkeypatch.setitem(official.SHA256, "yolox-s", file_digest(model))
    Path("offline").mkdir()
    for copy in ".cache/yolox_s.onnx", "offline/yolox_s.onnx", "model.onnx":
        shutil.copy(model, copy)
    shutil.copy(photos / "1.jpg", "photo.jpg")
    Path("port").mkdir()
    result = Port(model)("photo.jpg")
    result["input"].tofile("port/input.bin")
    Path("port/detections.csv").write_text(
        "\n".join(",".join(map(str, row)) for row in result["detections"])
    )
    Path("instances.json").write_text(
        '{"images": [{"id": 1, "file_name": "1.jpg"}], "categories": [{"id": 1, "name": "person"}],'
        ' "annotations": [{"image_id": 1, "category_id": 1, "bbox": [90, 0, 200, 200]}]}'
    )
    walk = [Image.new("RGB", (320, 240), (150, 150, 150)) for _ in range(40)]
    for step, frame in enumerate(walk):  # class 0, which the stand-in calls a person
        ImageDraw.Draw(frame).ellipse(
            (20 + 5 * step, 80, 80 + 5 * step, 160), (215, 50, 45), "black"
        )
    write_clip("door.mp4", list(map(np.asarray, walk)))
    with av.open("clip.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, width=320, height=240)
        for _ in range(5):
            container.mux(
                stream.encode(
                    av.VideoFrame.from_image(Image.fromarray(make_scene(1, (240, 320)).image))
                )
            )
        container.mux(stream.encode(None))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, workspace, cli):
    text, scope = page.read_text(encoding="utf-8"), {}
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            if "trackers" in block:
                pytest.importorskip("trackers")
            exec(block, scope)
        for command in (
            re.findall(r"(?:^|bin/)npyolox ([^#\n]*)", block, re.M) if language == "sh" else ()
        ):
            if not TESTED_ELSEWHERE.search(command):
                run = cli(*shlex.split(command))
                assert run.status == 0, (command, run)


def test_every_command_and_cause_is_documented():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in COMMANDS if f"npyolox {name}" not in manual] == []
    assert [name for name in CAUSES if f"`{name}`" not in manual] == []


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "write_api.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run docs/write_api.py"


def test_every_tap_is_documented_and_seen(shapes, scene):
    seen, page = {}, (ROOT / "docs" / "detecting.md").read_text(encoding="utf-8")
    shapes(scene.image, tap=seen.setdefault)
    assert tuple(seen) == get_args(Stage)
    assert all(f"| `{stage}` |" in page for stage in seen)


def test_help_names_the_conventions_and_no_file_of_the_repository(capsys):
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            main([command, "--help"])
    text = re.sub(r"-\n\s+", "-", capsys.readouterr().out)
    assert ".md" not in text
    assert all(name in text for name in (*LAYOUTS, *PRESETS, *RECIPES))
    for preset in PRESETS.values():
        assert re.search(rf"{preset.conf},\s+(iou\s+)?{preset.iou}", text)
