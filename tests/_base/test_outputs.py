"""No command replaces one of its inputs, or what is not a regular file."""

import os
import shutil
import stat
from pathlib import Path

import pytest
from exports import Export

from npyolox import InputError
from npyolox.model.official import SHAPES_MODEL

MODEL = "-m m.onnx --names n.txt"
COMMANDS = {
    "prepare m.onnx --names n.txt --check-image a.jpg -o": "new.onnx",
    f"grid a.jpg {MODEL} -o": "new.png",
    f"profile a.jpg --runs 1 {MODEL} --plot": "new.png",
    f"compare a.jpg r.csv {MODEL} -o": "new.png",
}


@pytest.fixture
def inputs(photos):
    export = Export(SHAPES_MODEL)
    export.save("m.onnx", export.maps(), save_as_external_data=True, location="weights.png")
    shutil.copy(photos / "1.jpg", "a.jpg")
    Path("n.txt").write_text("\n".join("abcdefghi"))
    Path("r.csv").write_text("1,2,3,4,0.5,0")
    return {name: Path(name).read_bytes() for name in ("m.onnx", "weights.png", "a.jpg", "n.txt")}


@pytest.mark.parametrize("command", COMMANDS)
def test_no_spelling_replaces_an_input(cli, inputs, command):
    for name in inputs:
        Path(f"link-{name}.png").symlink_to(name)
        Path(f"twin-{name}.png").hardlink_to(name)
        for spelling in f"{name}/", f"none/../{name}", f"link-{name}.png", f"twin-{name}.png":
            assert cli(*command.split(), spelling, "--overwrite").refused("also an input"), spelling
    assert all(Path(name).read_bytes() == data for name, data in inputs.items())
    assert not Path("none").exists()


@pytest.mark.parametrize(("command", "name"), [*COMMANDS.items(), ("demo -o", "new.png")])
def test_only_a_regular_file_is_replaced(cli, inputs, command, name):
    os.mkfifo(name)
    assert cli(*command.split(), name, "--overwrite").refused("not a regular file")
    assert stat.S_ISFIFO(os.stat(name).st_mode)
    assert cli(*command.split(), f"sub/{name}/").refused("is a folder")


def test_a_link_is_written_through(cli):
    Path("real.png").write_text("old")
    Path("link.png").symlink_to("real.png")
    assert cli("demo", "-o", "none/../link.png").refused("--overwrite")
    assert cli("demo", "-o", "link.png", "--overwrite").status == 0
    assert Path("link.png").is_symlink()
    assert Path("real.png").read_bytes().startswith(b"\x89PNG")


def test_an_error_is_never_a_page_long(cli):
    assert len(str(InputError("x" * 100_000))) < 1100
    assert len(cli("detect", "\x01" * 100_000).err) < 1100
