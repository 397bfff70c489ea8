"""Test ``--resume`` and ``--overwrite`` on photos and video files.

A run is the work of one ``npyolox detect -o DIR``. It recognises its sources and its outputs by
their content. A resumed run must end like a fresh one, and no run may lose a file of the user's.
"""

import itertools
import json
import os
import shutil
import socket
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from inferences import record_batch_sizes
from outcomes import read_visible_files
from PIL import Image
from videos import write_scene_video

from npyolox._base import outputs
from npyolox.deploy import cluster
from npyolox.deploy.jobs.file_journal import FileJournal
from npyolox.deploy.jobs.manifest import Manifest

YOLO = "--format", "yolo"


def interrupt_after(monkeypatch, num_results):
    """Simulate Ctrl-C at the moment when a record beyond this number would enter the journal."""
    append = FileJournal.append
    counter = itertools.count()

    def append_or_interrupt(journal, record):
        if next(counter) == num_results:
            raise KeyboardInterrupt
        append(journal, record)

    monkeypatch.setattr(FileJournal, "append", append_or_interrupt)


@pytest.mark.parametrize("options", [[], ["--format", "csv"], [*YOLO, "--draw"]])
def test_a_replaced_photo_is_done_again_though_its_size_and_time_are_the_same(detect, options):
    size = max(path.stat().st_size for path in Path("photos").iterdir())
    Path("photos/1.jpg").write_bytes(Path("photos/1.jpg").read_bytes().ljust(size))
    detect("photos", "-o", "out", *options)
    before = read_visible_files("out")
    times = os.stat("photos/1.jpg")
    Path("photos/1.jpg").write_bytes(Path("photos/3.jpg").read_bytes().ljust(size))
    os.utime("photos/1.jpg", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert detect("photos", "-o", "out", "--resume", *options).status == 0
    detect("photos", "-o", "fresh", *options)
    assert before != read_visible_files("out") == read_visible_files("fresh")


def test_a_moved_tree_resumes_without_doing_anything_again(detect, monkeypatch, working_folder):
    detect("photos", "-o", "out", *YOLO)
    for name in "photos", "out":
        shutil.copytree(name, f"moved/{name}")
    monkeypatch.setattr(FileJournal, "append", None)
    monkeypatch.chdir("moved")
    assert detect("photos", "-o", "out", "--resume", *YOLO).status == 0
    monkeypatch.chdir(working_folder)
    assert detect("moved/photos", "-o", "moved/out", "--resume", *YOLO).status == 0


def test_another_folders_photo_of_the_same_name_is_refused(detect, monkeypatch, working_folder):
    for day, photo in ("mon", 1), ("tue", 2):
        Path(day, "p").mkdir(parents=True)
        shutil.copy(f"photos/{photo}.jpg", f"{day}/p/IMG_1.jpg")
    monkeypatch.chdir(working_folder / "mon")
    detect("p", "-o", "../all", "--resume")
    before = read_visible_files("../all")
    monkeypatch.chdir(working_folder / "tue")
    assert detect("p", "-o", "../all", "--resume").refused("mon/p/IMG_1.jpg", "another file")
    assert read_visible_files("../all") == before


def test_a_damaged_video_that_was_repaired_is_processed_again(detect):
    whole = Path(write_scene_video("a.mkv", times=range(0, 2000, 40))).read_bytes()
    Path("a.mkv").write_bytes(whole[: len(whole) // 3] + whole[len(whole) // 2 :])
    detect("a.mkv", "-o", "out", *YOLO, "--draw")
    assert len(read_visible_files("out/labels")) < 50
    Path("a.mkv").write_bytes(whole)
    assert detect("a.mkv", "-o", "out", *YOLO, "--draw", "--resume").status == 0
    detect("a.mkv", "-o", "fresh", *YOLO, "--draw")
    assert read_visible_files("out") == read_visible_files("fresh")
    assert len(read_visible_files("out/labels")) == 50


@pytest.mark.parametrize("gone", ["labels", "drawn"])
def test_missing_outputs_are_written_again(detect, gone):
    command = "photos", write_scene_video("a.mp4"), "-o", "out", *YOLO, "--draw", "--resume"
    detect(*command)
    before = read_visible_files("out")
    shutil.rmtree(f"out/{gone}")
    assert detect(*command).status == 0
    assert read_visible_files("out") == before


def test_a_new_photo_that_would_turn_the_coco_ids_into_text_is_refused(detect):
    command = "photos", "-o", "out", "--format", "coco", "--resume"
    detect(*command)
    shutil.copy("photos/1.jpg", "photos/002.jpg")
    assert detect(*command).refused("would change")
    results = json.loads(Path("out/detections.json").read_text())
    assert {result["image_id"] for result in results} == {0, 1, 2, 3}


@pytest.mark.parametrize("mode", ["--resume", "--overwrite"])
@pytest.mark.parametrize("photo_was_repaired", [False, True])
def test_a_label_written_by_hand_is_kept(detect, mode, photo_was_repaired):
    Path("photos/4.jpg").write_text("hello")
    detect("photos", "-o", "out", *YOLO)
    Path("out/labels/4.txt").write_text("mine")
    if photo_was_repaired:
        shutil.copy("photos/1.jpg", "photos/4.jpg")
    run = detect("photos", "-o", "out", *YOLO, mode)
    assert run.status
    assert "4.txt exists" in run.err or not photo_was_repaired
    assert read_visible_files("out/labels")["4.txt"] == b"mine"
    assert len(read_visible_files("out/labels")) == 5


def test_an_edited_label_outlives_resuming_and_another_format(detect):
    detect("photos", "-o", "out", *YOLO)
    Path("out/labels/1.txt").write_text("")
    shutil.copy("photos/1.jpg", "photos/4.jpg")
    assert detect("photos", "-o", "out", *YOLO, "--resume").status == 0
    assert detect("photos", "-o", "out", *YOLO, "--overwrite").refused("1.txt exists")
    assert len(read_visible_files("out/labels")) == 5
    assert detect("photos", "-o", "out", "--overwrite").status == 0
    assert read_visible_files("out/labels") == {"1.txt": b""}


@pytest.mark.parametrize("mode", ["--resume", "--overwrite"])
@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_edited_results_are_kept(detect, kind, mode):
    detect("photos", "-o", "out", "--format", kind)
    path = Path(f"out/detections.{kind}")
    path.write_text(edited := path.read_text().replace("red", "pink"))
    assert detect("photos", "-o", "out", "--format", kind, mode).refused(path.name)
    assert path.read_text() == edited


def test_overwrite_keeps_a_users_file_among_a_videos_labels(detect):
    detect(write_scene_video("a.mp4"), "-o", "out", *YOLO)
    Path("out/labels/a/classes.txt").write_text("mine")
    assert detect("a.mp4", "-o", "out", *YOLO, "--overwrite", "--vid-stride", 9).status == 0
    assert sorted(read_visible_files("out/labels/a")) == ["000000.txt", "000009.txt", "classes.txt"]


def test_overwrite_waits_until_the_new_job_works(detect, monkeypatch):
    detect("photos", "-o", "out")
    before = read_visible_files("out")
    monkeypatch.setattr(cluster, "_SCHEDULER_TIMEOUT_SECONDS", 1)
    with socket.socket() as closed:  # bound, so that it is ours, but not listening
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        assert detect("photos", "-o", "out", "--overwrite", "--scheduler", address).refused("Dask")
    for name in "a.jpg", "b.jpg":
        Path(name).write_text("hello")
    assert detect("a.jpg", "b.jpg", "-o", "out", "--overwrite").status == 2
    assert read_visible_files("out") == before


def test_results_are_on_disk_before_the_journal_goes(detect, monkeypatch):
    synced = set()
    sync = outputs._sync_path

    def record_and_sync(path):
        if Path("out/detections.partial.jsonl").exists():
            synced.add(os.path.relpath(path, "out"))
        sync(path)

    monkeypatch.setattr(outputs, "_sync_path", record_and_sync)
    detect("photos", "-o", "out", "--format", "csv", "--draw")
    assert synced >= {*read_visible_files("out"), ".npyolox-journal", "drawn", "."}


def test_what_a_power_cut_blanked_is_written_again(detect, monkeypatch):
    command = "photos", *YOLO, "--draw", "--resume", "-o"
    detect(*command, "fresh")
    with monkeypatch.context() as patch:
        interrupt_after(patch, 3)
        assert detect(*command, "out").status == 130
    Path("out/labels/0.txt").write_bytes(b"")
    Path("out/drawn/1.jpg").write_bytes(bytes(999))
    journal = Path("out/detections.partial.jsonl")
    journal.write_bytes(journal.read_bytes()[:-50] + bytes(49) + b"\n")
    assert detect(*command, "out").status == 0
    assert read_visible_files("out") == read_visible_files("fresh")


def test_a_resumed_video_has_each_frame_once_and_its_own_boxes(detect, monkeypatch):
    command = (
        write_scene_video("a.mp4"),
        write_scene_video("b.mp4", times=[0, 40, 80]),
        "--draw",
        "--resume",
        "-o",
    )
    detect(*command, "fresh")
    with monkeypatch.context() as patch:
        interrupt_after(patch, 2)
        detect(*command[1:], "out")
    assert detect(*command, "out").status == 0
    assert read_visible_files("out") == read_visible_files("fresh")


def test_a_photo_that_cannot_be_drawn_or_named_does_not_affect_the_others(detect):
    Image.fromarray(np.zeros((20, 70_000), np.uint8)).save("photos/0a.tif")
    for suffix in "jpg", "png":
        shutil.copy("photos/1.jpg", f"photos/{'1' * 251}.{suffix}")
    for _ in range(2):
        run = detect("photos", "-o", "out", *YOLO, "--draw", "--resume")
        assert run.status == 1
        assert "0a.tif: " in run.err
        assert "more than JPEG can hold" in run.err
        assert "11.png: cannot write" in run.err
        assert "too long" in run.err
        assert len(read_visible_files("out/labels")) == 5
        assert len(read_visible_files("out/drawn")) == 4


def test_an_output_that_looks_like_a_file_is_refused(detect):
    assert detect("photos", "-o", "out.json").refused("takes a folder")
    assert not Path("out.json").exists()


def test_a_csv_with_a_file_name_that_is_not_utf_8_can_be_read_back(detect, cli):
    os.rename("photos/1.jpg", b"photos/caf\xe9.jpg")
    detect("photos", "-o", "out", "--format", "csv")
    assert cli("compare", "photos", "out", "-m", "shapes").status == 0


@pytest.mark.parametrize(
    ("first_format", "further_format"),
    [
        *(("jsonl", name) for name in ("csv", "coco", "yolo", "coco-dataset", "yolo-dataset")),
        ("csv", "jsonl"),
        ("coco-dataset", "yolo-dataset"),
    ],
)
def test_a_further_format_is_written_from_the_journal(
    detect, monkeypatch, first_format, further_format
):
    detect("photos", "-o", "fresh", "--format", first_format, "--format", further_format)
    detect("photos", "-o", "out", "--format", first_format)
    batch_sizes = record_batch_sizes(monkeypatch)
    assert detect("photos", "-o", "out", "--format", further_format, "--resume").status == 0
    assert batch_sizes == []
    assert read_visible_files("out") == read_visible_files("fresh")


def test_an_edited_file_does_not_keep_the_photos_other_files_from_being_written(detect):
    command = ["photos", "-o", "out", "--format", "yolo-dataset", "--crops", "--resume"]
    detect(*command)
    (first_crop,) = Path("out/crops").glob("*/1_0.jpg")
    (second_crop,) = Path("out/crops").glob("*/1_1.jpg")
    first_crop.write_text("mine")
    Path("out/labels/1.txt").write_text("mine")
    files_before = read_visible_files("out")
    second_crop.unlink()  # A missing crop makes the job process its photo again.
    assert detect(*command).status == 1
    assert read_visible_files("out") == files_before


def test_a_run_that_ended_before_it_had_a_manifest_leaves_nothing_behind(detect, cli):
    with mock.patch.object(Manifest, "save", side_effect=KeyboardInterrupt):
        detect("photos", "-o", "out")
    assert list(read_visible_files("out")) == ["detections.partial.jsonl"]
    for shard in ("0/2", "1/2"):
        detect("photos", "-o", "out", "--shard", shard)
    assert cli("compare", "photos", "out", "-m", "shapes").status == 0


def test_shards_can_add_a_format_one_after_the_other(detect):
    both_formats = ["--format", "jsonl", "--format", "csv"]
    for folder, options in [("fresh", both_formats), ("out", []), ("out", both_formats)]:
        for shard in ("0/2", "1/2"):
            run = detect("photos", "-o", folder, "--shard", shard, "--resume", *options)
            assert run.status == 0
    assert read_visible_files("out") == read_visible_files("fresh")


def test_an_open_file_cannot_be_deleted_in_these_tests(tmp_path):
    path = tmp_path / "open.txt"
    with path.open("w"), pytest.raises(PermissionError):
        path.unlink()
