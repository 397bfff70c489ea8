"""Every photo is done exactly once, or counted as passed over."""

import io
import ntpath
import os
import shutil
import sys
import types
from pathlib import Path

import pytest
from films import film
from PIL import Image

from npyolox._base import files
from npyolox.io import output_names, sources
from npyolox.io.sources import expand_source


@pytest.fixture
def detect(cli, photos):
    return lambda *words: cli("detect", "-m", "shapes", *words)


def done(run):
    return [line.partition(":")[0] for line in run.out.splitlines()]


def put(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("photos/1.jpg", name)


def test_linked_folders_are_searched_once(detect):
    put("top/real/a.jpg", "outside/b.jpg")
    for link, target in (
        ("again", "real"),
        ("far", "../outside"),
        ("far2", "../outside"),
        ("up", ".."),
    ):
        Path("top", link).symlink_to(target)
    Path("top/real/loop").symlink_to(".")
    for source in "top", "top/**/*.jpg", "top/**", "t*/**/**/?.jpg":
        assert expand_source(source) == ["top/far/b.jpg", "top/real/a.jpg"]
    assert done(detect("top/real", "top/again", "top/again/a.jpg")) == ["top/real/a.jpg"]


def test_only_the_pictures_that_a_run_drew_are_passed_over(detect):
    put("drawn/set/1.jpg", "drawn/set/drawn/mine.jpg")
    detect("drawn/set/1.jpg", "-o", "drawn/set", "--draw")
    for source in "drawn/set", "drawn", "drawn/**/*.jpg":
        run = detect(source)
        assert done(run) == ["drawn/set/1.jpg", "drawn/set/drawn/mine.jpg"]
        assert "1 picture(s) that a run drew" in run.err
    assert len(expand_source("drawn/set/drawn")) == len(expand_source("*/set/drawn/*.jpg")) == 2


def test_what_is_passed_over_is_counted(detect, shapes):
    film("photos/a.mp4")
    put("photos/.hidden/1.jpg", "photos/raw.dng")
    page = Image.open("photos/1.jpg")
    page.save("photos/scan.tif", save_all=True, append_images=[page, page])
    run = detect("photos")
    assert run.status == 0
    assert len(done(run)) == 5
    assert run.err.count("\n") == 1
    for words in "1 video", "2 further page", "1 hidden folder", "1 file(s) without":
        assert words in run.err
    with pytest.warns(UserWarning, match="passed over 1 video"):
        assert [found.pages for found in shapes.stream("photos")] == [1, 1, 1, 1, 3]


@pytest.mark.parametrize("name", ["b.jpg", "b.mp4"])
def test_a_fifo_is_named_and_skipped(detect, name):
    os.mkfifo(f"photos/{name}")
    run = detect("photos/*", "-o", "out")
    assert run.status == 1
    assert f"{name}: a pipe" in run.err
    assert "4 result(s)" in run.err


def test_a_pipe_with_a_photo_in_it_is_read(shapes, photos):
    reader, writer = os.pipe()
    os.write(writer, (photos / "1.jpg").read_bytes())
    os.close(writer)
    assert len(shapes(f"/dev/fd/{reader}")) == len(shapes(photos / "1.jpg"))
    os.close(reader)


def test_standard_input_that_is_no_list_is_never_walked(detect, monkeypatch):
    walked = []
    monkeypatch.setattr(sources, "expand_source", lambda *arguments: walked.append(arguments))
    photo, video = Path("photos/1.jpg").read_bytes(), Path(film("a.mp4")).read_bytes()
    for content in photo + b"\0/\0", video, "./photos/1.jpg\n".encode("utf-16"), b"Notes\n/\n":
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert detect("-").refused("not a list of paths")
        assert not walked


def test_frames_come_in_natural_order_also_in_shards_and_on_resuming(detect):
    put("f/10.jpg", "f/2.jpg", "f/d10/1.jpg", "f/d9/1.jpg")
    detect("f", "-o", "out")
    put("f/1.jpg")
    order = ["f/1.jpg", "f/2.jpg", "f/10.jpg", "f/d9/1.jpg", "f/d10/1.jpg"]
    assert done(detect("f")) == expand_source("f/**/*.jpg") == order
    detect("f", "-o", "out", "--resume")
    assert Path("out/detections.jsonl").read_text() == detect("f", "--format", "jsonl").out
    shards = [done(detect("f", "--shard", f"{index}/2")) for index in range(2)]
    assert sorted(shards[0] + shards[1]) == sorted(order)
    assert all(shard == sorted(shard, key=order.index) for shard in shards)


def test_stems_on_two_windows_drives(monkeypatch):
    for module in files, output_names:
        monkeypatch.setattr(module, "os", types.SimpleNamespace(path=ntpath, sep="\\"))
    assert list(output_names.output_stems(["C:\\a\\1.jpg", "D:\\a\\1.jpg"]).values()) == [
        "C/a/1",
        "D/a/1",
    ]
