"""Write release-0.1.0.zip, which holds each kind of file that npyolox 0.1.0 stored.

tests/test_release_0_1_0.py opens these files with the current code. This script is the record of
how they were made. It imports the modules of release 0.1.0, and runs only with that release:

    PYTHONPATH=path/to/release-0.1.0 python write_release_0_1_0.py
"""

# The linter cannot sort these imports, because the current package lacks some of the modules.
# isort: skip_file

import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from PIL import Image

import npyolox
import npyolox.job
from npyolox.cli.main import main
from npyolox.scenes import make_scene
from npyolox.validate.cases import standard_cases
from npyolox.validate.vectors import write_kit

ARCHIVE_WITHOUT_SUFFIX = Path(__file__).absolute().with_name("release-0.1.0")
# A kit is a folder of test cases for other implementations of YOLOX. The archive's kit has only
# these cases, to keep the archive small.
KIT_CASE_NAMES = (
    "nms-chain",
    "preprocess-megvii-up",
    "preprocess-legacy-up",
    "postprocess-only-nan",
)


def write_photos():
    os.mkdir("photos")
    for seed in range(3):
        Image.fromarray(make_scene(seed, (120, 160)).image).save(f"photos/{seed}.jpg")


def detect(output_folder, *options):
    main(["detect", "photos", "-m", "shapes", "-o", output_folder, *options])


def write_stopped_run():
    """Leave the output folder of a ``detect`` that a write error stopped after the first photo."""
    original_write_text = npyolox.job.write_text

    def write_only_the_first_label(path, lines):
        is_first_photo = path.stem == "0"
        original_write_text(path if is_first_photo else "/dev/null/unwritable", lines)

    os.makedirs("stopped/labels")
    with mock.patch.object(npyolox.job, "write_text", write_only_the_first_label):
        detect("stopped", "--format", "yolo")


def write_archive():
    assert npyolox.__version__ == "0.1.0"
    os.chdir(tempfile.mkdtemp())
    write_photos()
    detect("jsonl")
    detect("coco", "--format", "coco")
    detect("yolo", "--format", "yolo", "--draw")
    detect("sharded", "--format", "csv", "--shard", "0/2")
    write_stopped_run()
    main(["prepare", "shapes", "-o", "prepared.onnx"])
    write_kit("kit", [case for case in standard_cases() if case.name in KIT_CASE_NAMES])
    shutil.make_archive(str(ARCHIVE_WITHOUT_SUFFIX), "zip")


if __name__ == "__main__":
    write_archive()
