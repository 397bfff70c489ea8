"""No command overwrites one of its inputs, or anything that is not a regular file.

The ``cli`` fixture runs a command in an empty working folder. ``cli(...).refused(text)`` is true if
the command failed with a one-line message that contains the text. The ``photos`` fixture is a
folder of generated pictures. `SHAPES_MODEL` is the path of the tiny model that ships with npyolox.
"""

import os
import shutil
import stat
from pathlib import Path

import pytest
from exports import Export

from npyolox import InputError
from npyolox.model.official import SHAPES_MODEL

MODEL_OPTIONS = "-m model.onnx --names names.txt"
# A message is shortened to 1,000 characters. This limit leaves room for the command's prefix.
MAX_PRINTED_ERROR_LENGTH = 1100

# Each key is a command that lacks only its output path. Its value is a valid name for that output.
OUTPUT_NAME_BY_COMMAND = {
    "prepare model.onnx --names names.txt --check-image photo.jpg -o": "new.onnx",
    f"grid photo.jpg {MODEL_OPTIONS} -o": "new.png",
    f"profile photo.jpg --runs 1 {MODEL_OPTIONS} --plot": "new.png",
    f"compare photo.jpg results.csv {MODEL_OPTIONS} -o": "new.png",
}


@pytest.fixture
def input_files(photos):
    """Create the commands' inputs. Return {name: content} for the files that all commands read."""
    # The model is saved again with its weights in a separate file, which is one more input. A test
    # passes that file as the output path of a picture. Its name ends in .png, so that the command
    # refuses it for being an input, and not for its extension.
    export = Export(SHAPES_MODEL)
    export.save(
        "model.onnx", export.head_maps(), save_as_external_data=True, location="weights.png"
    )
    shutil.copy(photos / "1.jpg", "photo.jpg")
    Path("names.txt").write_text("\n".join("abcdefghi"))  # The model has nine classes.
    Path("results.csv").write_text("1,2,3,4,0.5,0")
    names = ["model.onnx", "weights.png", "photo.jpg", "names.txt"]
    return {name: Path(name).read_bytes() for name in names}


@pytest.mark.parametrize("command", OUTPUT_NAME_BY_COMMAND)
def test_an_input_is_not_overwritten_through_another_path_or_a_link(cli, input_files, command):
    for name in input_files:
        symlink = f"symlink-{name}.png"
        hardlink = f"hardlink-{name}.png"
        Path(symlink).symlink_to(name)
        Path(hardlink).hardlink_to(name)
        for output_path in (f"{name}/", f"missing/../{name}", symlink, hardlink):
            run = cli(*command.split(), output_path, "--overwrite")
            assert run.refused("also an input"), output_path

    for name, original_content in input_files.items():
        assert Path(name).read_bytes() == original_content
    assert not Path("missing").exists()


@pytest.mark.parametrize(
    ("command", "output_name"), [*OUTPUT_NAME_BY_COMMAND.items(), ("demo -o", "new.png")]
)
def test_a_named_pipe_or_a_folder_is_refused_as_output(cli, input_files, command, output_name):
    os.mkfifo(output_name)
    assert cli(*command.split(), output_name, "--overwrite").refused("not a regular file")
    assert stat.S_ISFIFO(os.stat(output_name).st_mode)
    assert cli(*command.split(), f"folder/{output_name}/").refused("is a folder")


def test_writing_to_a_symbolic_link_replaces_its_target(cli):
    Path("target.png").write_text("old")
    Path("link.png").symlink_to("target.png")
    assert cli("demo", "-o", "missing/../link.png").refused("--overwrite")
    assert cli("demo", "-o", "link.png", "--overwrite").status == 0
    assert Path("link.png").is_symlink()
    assert Path("target.png").read_bytes().startswith(b"\x89PNG")


def test_a_very_long_error_message_is_shortened(cli):
    assert len(str(InputError("x" * 100_000))) < MAX_PRINTED_ERROR_LENGTH
    # The limit must also hold after each unprintable character is escaped as four characters.
    assert len(cli("detect", "\x01" * 100_000).err) < MAX_PRINTED_ERROR_LENGTH
