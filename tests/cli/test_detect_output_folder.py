"""Test how ``npyolox detect -o DIR`` treats its output folder.

These tests cover ``--resume``, ``--overwrite``, shards, and the protection of existing files. With
``--shard I/N``, the photos are split into N parts, called shards, and only part I is processed. The
``detect`` fixture, in conftest.py, runs the command on the embedded model, in a folder that holds
photos/0.jpg to photos/3.jpg.
"""

import shutil
from pathlib import Path

from PIL import Image

from npyolox.io.results.readers import read_results

OTHER_MODEL_PATH = Path(__file__).parents[1] / "data" / "shapes-legacy.onnx"


def read_all_files(folder):
    """Return the content of every file in a folder and its subfolders, by path."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def count_distinct_files(folder):
    """Return the number of files in a folder, counting files with equal content only once."""
    return len(set(read_all_files(folder).values()))


def test_photos_with_the_same_stem_get_separate_output_files(detect):
    Path("other").mkdir()
    shutil.copy("photos/2.jpg", "other/1.jpg")
    Image.open("photos/3.jpg").save("other/1.bmp")

    run = detect("photos/1.jpg", "other", "-o", "out", "--draw", "--format", "yolo")
    assert run.status == 0
    assert count_distinct_files("out/labels") == 3
    assert count_distinct_files("out/drawn") == 3


def test_overwrite_replaces_neither_the_users_files_nor_the_inputs(detect):
    Path("out/labels").mkdir(parents=True)
    Path("out/labels/1.txt").write_text("ground truth")
    assert detect("photos", "-o", "out", "--format", "yolo", "--overwrite").refused("1.txt exists")

    assert detect("photos", "-o", "out", "--draw").status == 0
    files_before = read_all_files("out")
    assert detect("out/drawn", "-o", "out", "--draw", "--overwrite").refused("is an input")
    assert read_all_files("out") == files_before


def test_the_results_of_an_earlier_command_are_changed_only_with_overwrite(detect):
    output_option = ["-o", "photos/out"]
    detect("photos", *output_option, "--draw")
    files_before = read_all_files("photos")

    plain_run = detect("photos", *output_option, "--format", "csv")
    assert plain_run.refused("--resume", "--overwrite")
    resume_with_other_conf = detect("photos", *output_option, "--draw", "--resume", "--conf", 0.5)
    assert resume_with_other_conf.refused("conf=0.5")
    resume_with_fewer_photos = detect("photos/1.jpg", *output_option, "--draw", "--resume")
    assert resume_with_fewer_photos.refused("0.jpg")
    assert read_all_files("photos") == files_before

    # The drawn pictures lie inside the source folder, but resuming must not treat them as photos.
    assert detect("photos", *output_option, "--draw", "--resume").status == 0
    assert read_all_files("photos") == files_before

    assert detect("photos/1.jpg", *output_option, "--format", "csv", "--overwrite").status == 0
    file_names = [path.name for path in read_all_files("photos/out")]
    visible_file_names = [name for name in file_names if not name.startswith(".")]
    assert visible_file_names == ["detections.csv"]


def test_resume_accepts_a_new_photo_unless_its_output_name_is_taken(detect, photos):
    (photos / "day").mkdir()
    (photos / "1.jpg").rename(photos / "day/1.jpg")
    arguments = ["photos", "-o", "out", "--format", "yolo", "--resume"]
    detect(*arguments)

    shutil.copy(photos / "2.jpg", photos / "9.jpg")
    assert detect(*arguments).status == 0
    labels_before = read_all_files("out/labels")
    assert len(labels_before) == 5

    # This photo would be saved as labels/1.txt, which already holds the labels of day/1.jpg.
    shutil.copy(photos / "2.jpg", photos / "1.jpg")
    assert detect(*arguments).refused("day/1.jpg")
    assert read_all_files("out/labels") == labels_before


def test_resume_refuses_a_different_model(detect, cli):
    detect("photos", "-o", "out")
    run = cli("detect", "photos", "-m", OTHER_MODEL_PATH, "-o", "out", "--resume")
    assert run.refused("SHA-256")


def test_drawn_pictures_are_used_as_sources_only_if_the_user_names_their_folder(
    detect, cli, shapes_detector
):
    # The fifth photo has a name close to the file system's limit of 255 bytes.
    long_stem = "a" * 250
    shutil.copy("photos/1.jpg", f"photos/{long_stem}.jpg")
    num_photos = 5
    assert detect("photos", "-o", "photos/out", "--draw").status == 0

    assert len(list(shapes_detector.stream("photos"))) == num_photos
    assert detect("photos/**/*.jpg").out.count("\n") == num_photos
    assert cli("compare", "photos", "photos/out", "-m", "shapes").status == 0

    assert detect("photos/out/drawn/*.jpg").out.count("\n") == num_photos


def test_the_results_of_all_shards_together_equal_the_results_without_shards(detect):
    for shard_index in range(3):
        assert detect("photos", "-o", "out", "--shard", f"{shard_index}/3", "--draw").status == 0

    shard_files = Path("out").glob("detections-*-of-3.jsonl")
    text_of_all_shards = "".join(path.read_text() for path in shard_files)
    unsharded_run = detect("photos", "--format", "jsonl")
    assert sorted(text_of_all_shards.splitlines()) == unsharded_run.out.splitlines()
    assert len(read_results("out").rows) == 4

    # A shard of a two-part split cannot be added to the results of a three-part split.
    assert detect("photos", "-o", "out", "--shard", "0/2", "--draw").refused("earlier run")


def test_a_shard_without_photos_succeeds_and_prints_nothing(detect):
    run = detect("photos", "--shard", "7/9")
    assert run.status == 0
    assert run.out == ""
    assert run.err == ""


def test_compare_refuses_results_with_a_missing_shard(detect, cli):
    detect("photos", "-o", "out", "--shard", "0/2", "--format", "yolo")
    assert cli("compare", "photos", "out", "-m", "shapes").refused("shard 1/2 is missing")


def test_a_shard_is_refused_if_the_photos_changed_since_another_shard_ran(detect, photos):
    detect("photos", "-o", "out", "--shard", "0/2", "--format", "yolo")
    shutil.copy(photos / "2.jpg", photos / "00.jpg")
    run = detect("photos", "-o", "out", "--shard", "1/2", "--format", "yolo", "--resume")
    assert run.refused("4 files", "5 files")
