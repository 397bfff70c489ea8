import csv
import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from npyolox import ImageError
from npyolox.io.video import read_frames
from npyolox.scenes import make_scene
from npyolox.testing import assert_detections_close

TIMES = [0, 40, 80, 200, 240, 500, 540, 560, 600, 900]  # milliseconds: a variable frame rate
SCENES = [make_scene(seed, (241, 321), 4).image for seed in range(len(TIMES))]


def film(
    path,
    rotation=0,
    times=TIMES,
    codec="libx264rgb",
    pixel_format="rgb24",
    scenes=SCENES,
    **options,
):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"crf": "0" if "rgb" in codec else "10"})
        encoder = stream.codec_context
        encoder.height, encoder.width = np.rot90(scenes[0], -rotation // 90).shape[:2]
        encoder.pix_fmt, encoder.time_base = pixel_format, Fraction(1, 1000)
        encoder.colorspace = 0 if "rgb" in codec else 1  # BT.709, as phones record
        if rotation:
            stream.set_display_rotation(rotation)
        for index, time in enumerate(times):
            stored = np.ascontiguousarray(np.rot90(scenes[index % len(scenes)], -rotation // 90))
            frame = av.VideoFrame.from_ndarray(stored, format="rgb24")
            if "rgb" not in codec:
                frame = frame.reformat(format=pixel_format, dst_colorspace="ITU709")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize("rotation", [0, 90, -90, 180])
def test_frames_are_upright_and_timed(shapes, here, rotation):
    results = list(shapes.stream(film("a.mp4", rotation)))
    assert [(found.frame, round(found.timestamp * 1000)) for found in results] == list(
        enumerate(TIMES)
    )
    for found, image in zip(results, SCENES, strict=True):
        assert_detections_close(found, shapes(image))


def test_the_drawn_video_plays_in_a_browser_at_the_sources_timing(cli):
    assert (
        cli(
            "detect", film("a.mov", -90), "-m", "shapes", "-o", "out", "--draw", "--vid-stride", 3
        ).status
        == 0
    )
    lines = Path("out/detections.jsonl").read_text().splitlines()
    assert [json.loads(line)["frame"] for line in lines] == [0, 3, 6, 9]
    data = Path("out/drawn/a.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open("out/drawn/a.mp4") as container, av.open("a.mov") as source:
        codec, frames = container.streams.video[0].codec_context, list(container.decode(video=0))
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == (
            "h264",
            "yuv420p",
            322,
            242,
        )
        assert container.duration == pytest.approx(source.duration, abs=50_000)
    assert [round(frame.time * 1000) for frame in frames] == TIMES
    change = abs(frames[3].to_ndarray(format="rgb24")[:241, :321].astype(int) - SCENES[3]).max(2)
    assert np.median(change) < 6 and (change > 60).sum() > 200  # the picture, with boxes on it


@pytest.mark.parametrize("flips", [{"hflip": True}, {"vflip": True}])
@pytest.mark.parametrize("degrees", [0, 90])
def test_mirrored_video(here, flips, degrees):
    with av.open("a.mp4", "w") as container:
        stream = container.add_stream(
            "libx264rgb", 25, {"crf": "0"}, width=321, height=241, pix_fmt="rgb24"
        )
        stream.set_display_rotation(degrees, **flips)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(SCENES[0], format="rgb24")))
        container.mux(stream.encode(None))
    expected = np.flip(np.rot90(SCENES[0], degrees // 90), 1 if "hflip" in flips else 0)
    np.testing.assert_array_equal(next(read_frames("a.mp4")).pixels(), expected)


@pytest.mark.parametrize("name", ["a.avi", "a.mkv", "a.ts", "a.flv"])
def test_reordered_frames_keep_their_times(here, name):
    with av.open(name, "w") as container:
        stream = container.add_stream("libx264", 10, width=320, height=240)
        for shift in range(20):
            image = np.roll(SCENES[0][:240, :320], shift, 1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode(None))
    assert [frame.time * 10 for frame in read_frames(name)] == list(range(20))


def test_a_title_that_is_not_utf_8(here):
    data = Path(film("a.mkv")).read_bytes()
    Path("a.mkv").write_bytes(data.replace(b"Lavf", b"L\xe4vf"))
    assert b"Lavf" in data and len(list(read_frames("a.mkv"))) == len(TIMES)


def test_colours_follow_the_videos_own_matrix(here):
    red = np.full((64, 64, 3), (220, 40, 40), np.uint8)
    frame = next(read_frames(film("a.mp4", 0, [0, 40], "libx264", "yuv420p", [red])))
    np.testing.assert_allclose(frame.pixels(), red, atol=4)


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {"movflags": "+faststart"}), ("a.mkv", {})]
)
def test_a_damaged_tail_keeps_the_frames_before_it(cli, name, options):
    data = Path(film(name, times=range(0, 2000, 40), **options)).read_bytes()
    Path(name).write_bytes(data[: len(data) * 6 // 10])
    run = cli("detect", name, "-m", "shapes", "-o", "out", "--format", "csv", "--draw")
    frames = {
        int(row["frame"])
        for row in csv.DictReader(Path("out/detections.csv").read_text().splitlines())
    }
    assert run.status == 1 and f"{name}: damaged or truncated" in run.err
    assert frames == set(range(len(frames))) and 10 < len(frames) < 50
    assert len(list(read_frames("out/drawn/a.mp4"))) == len(frames)


def test_a_resumed_video_has_each_frame_once(cli):
    command = "detect", film("a.mp4"), "-m", "shapes", "-o", "out", "--draw"
    cli(*command)
    whole = Path("out/detections.jsonl").rename("out/detections.partial.jsonl").read_text()
    Path("out/detections.partial.jsonl").write_text(whole[: len(whole) // 2])
    assert cli(*command, "--resume").status == 0
    assert Path("out/detections.jsonl").read_text() == whole
    assert len(list(read_frames("out/drawn/a.mp4"))) == len(TIMES)


def test_each_video_is_drawn_with_its_own_boxes_though_a_resume_parts_its_results(cli):
    videos = film("a.mp4"), film("b.mp4", scenes=SCENES[::-1])
    options = "-m", "shapes", "--draw", "-o"
    for video in videos:
        cli("detect", video, *options, f"alone-{video}")
    cli("detect", videos[1], *options, "out")
    lines = Path("out/detections.jsonl").read_text().splitlines(keepends=True)
    Path("out/detections.jsonl").write_text("".join(lines[:4]))
    assert cli("detect", *videos, *options, "out", "--resume").status == 0
    for video in videos:
        together, alone = (read_frames(f"{run}/drawn/{video}") for run in ("out", f"alone-{video}"))
        for one, other, plain in zip(together, alone, read_frames(video), strict=True):
            np.testing.assert_array_equal(one.pixels(), other.pixels())
            change = abs(one.pixels()[:241, :321].astype(int) - plain.pixels()).max(2)
            assert (change > 60).sum() > 1000  # every frame has boxes


def test_labels_and_refusals(cli, shapes):
    cli("detect", film("a.mp4"), "-m", "shapes", "-o", "out", "--format", "yolo", "--vid-stride", 5)
    assert sorted(path.name for path in Path("out/labels/a").iterdir()) == [
        "000000.txt",
        "000005.txt",
    ]
    assert cli("detect", "a.mp4", "-m", "shapes", "--format", "coco").refused("video")
    Path("b.mp4").write_text("hello")
    with pytest.raises(ImageError, match=r"b\.mp4: not a video"):
        list(shapes.stream("b.mp4"))
