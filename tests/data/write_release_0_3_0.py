"""Write release-0.3.0.tar.xz, which holds run folders, models, data sets and a live recording.

tests/test_release_0_3_0.py opens these files with the current code. This script is the record of
how they were made. It runs only with a checkout of release 0.3.0, whose tests folder it also uses:

    PYTHONPATH=path/to/release-0.3.0 python write_release_0_3_0.py

A run is one call of ``npyolox detect``, and a run folder is its output folder. A prepared model is
an ONNX file from ``npyolox prepare``, whose metadata stores facts about the model, such as its
recipe (its preprocessing rules).

Everything is made from the embedded model and from generated scenes. The archive is a tar.xz file,
because that format stores the almost equal weights of the three models only once.
"""

import os
import shutil
import sys
import tarfile
import threading
from pathlib import Path
from unittest import mock

from PIL import Image

import npyolox
from npyolox.cli.main import main
from npyolox.deploy.jobs.run_folder import RunFolder
from npyolox.scenes import make_scene

ARCHIVE = Path(__file__).absolute().with_name("release-0.3.0.tar.xz")
RELEASE_CHECKOUT = Path(npyolox.__file__).parents[1]
SHAPES_MODEL = RELEASE_CHECKOUT / "npyolox" / "assets" / "shapes.onnx"
# A run folder stores the working directory, so the files are made at a path that names no user.
WORKING_FOLDER = Path("/tmp/project")

EXIT_STATUS_AFTER_CTRL_C = 130


def check_that_the_release_was_imported():
    assert npyolox.__version__ == "0.3.0"
    # Development after a release keeps the version number, so check the location as well.
    assert RELEASE_CHECKOUT.samefile(os.environ["PYTHONPATH"])
    assert RELEASE_CHECKOUT not in ARCHIVE.parents


def run_command(*arguments, expected_status=0):
    assert main(list(arguments)) == expected_status


def detect(output_folder, *options, source="photos", expected_status=0):
    arguments = ["detect", source, "-m", "shapes", "-o", output_folder, *options]
    run_command(*arguments, expected_status=expected_status)


def write_photos():
    os.mkdir("photos")
    for seed in range(4):
        Image.fromarray(make_scene(seed, (120, 160), count=4).image).save(f"photos/{seed}.jpg")


def write_finished_runs():
    formats = ["--format", "jsonl", "--format", "csv", "--format", "coco", "--format", "yolo"]
    detect("all-formats", *formats, "--draw", "--crops")
    detect("coco", "--format", "coco")
    detect("sharded", "--format", "csv", "--shard", "0/2")

    # A run folder stores its settings, so this run sets many options that the others leave out.
    rules = ["--preset", "megvii", "--conf", "0.3,red ellipse=0.5", "--max-det", "2"]
    classes = ["--classes", "0,1,2,3,4,5,6,7"]
    tiles = ["--tile-size", "128", "--tile-overlap", "32"]
    drawing = ["--draw", "--line-width", "1", "--colors", "red,#00ff80", "--no-scores"]
    detect("many-options", *rules, *classes, *tiles, *drawing)


def write_interrupted_run():
    """Leave a run that Ctrl-C has stopped after two photos.

    The third photo's label and picture are already written, but its result is not yet in the
    journal, the file in which a run lists the photos that it has finished.
    """
    original_append = RunFolder.append

    def append_two_results_only(folder, record):
        if folder.count == 2:
            raise KeyboardInterrupt
        original_append(folder, record)

    with mock.patch.object(RunFolder, "append", append_two_results_only):
        detect(
            "interrupted", "--format", "yolo", "--draw", expected_status=EXIT_STATUS_AFTER_CTRL_C
        )


def write_data_sets():
    detect("coco-dataset", "--format", "coco-dataset")
    detect("yolo-dataset", "--format", "yolo-dataset")


def write_prepared_models():
    run_command("prepare", "shapes", "-o", "prepared.onnx")
    # Given a path instead of the name "shapes", npyolox infers the recipe from trial inferences.
    # These cannot determine every part of the recipe, so the file marks some parts as assumed.
    run_command("prepare", str(SHAPES_MODEL), "-o", "prepared-assumed-recipe.onnx")

    # If a model was exported with an NMS, `prepare` removes the NMS and stores the NMS settings.
    sys.path.insert(0, str(RELEASE_CHECKOUT / "tests"))
    from exports import Export

    export = Export(SHAPES_MODEL)
    export.save("with-nms.onnx", export.table("box score class"))
    recipe = ["--recipe", "megvii,placement=center"]
    run_command("prepare", "with-nms.onnx", *recipe, "-o", "prepared-nms-removed.onnx")
    os.remove("with-nms.onnx")


def write_live_recording():
    """Record from a FIFO that sends the photos as multipart JPEG, as many webcams do.

    The stream is also stored, as camera.mjpeg, so that the tests can send it again.
    """
    stream = b""
    for photo in sorted(Path("photos").iterdir()):
        jpeg = photo.read_bytes()
        header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
        stream += header.encode() + jpeg + b"\r\n"
    stream += b"--frame--\r\n"
    Path("camera.mjpeg").write_bytes(stream)

    os.mkfifo("camera")
    threading.Thread(target=Path("camera").write_bytes, args=[stream], daemon=True).start()
    detect("recording", "--format", "jsonl", "--format", "csv", "--no-drop", source="camera")
    os.remove("camera")


def remove_owner(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def write_archive():
    check_that_the_release_was_imported()
    WORKING_FOLDER.mkdir()
    try:
        os.chdir(WORKING_FOLDER)
        write_photos()
        write_finished_runs()
        write_interrupted_run()
        write_data_sets()
        write_prepared_models()
        write_live_recording()
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for name in sorted(os.listdir()):
                archive.add(name, filter=remove_owner)
    finally:
        shutil.rmtree(WORKING_FOLDER)


if __name__ == "__main__":
    write_archive()
