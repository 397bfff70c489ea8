import csv
import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from films import SCENES, TIMES, clip, film

from npyolox import ImageError
from npyolox.io.video import read_frames
from npyolox.testing import assert_detections_close

PICTURE = SCENES[1][:240, :320]
MOVING = [np.roll(PICTURE, 3 * shift, 1) for shift in range(60)]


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
    assert np.median(change) < 6
    assert (change > 60).sum() > 200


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
    clip(name, MOVING[:20])
    assert [frame.time * 25 for frame in read_frames(name)] == list(range(20))


def test_a_title_that_is_not_utf_8(here):
    data = Path(film("a.mkv")).read_bytes()
    Path("a.mkv").write_bytes(data.replace(b"Lavf", b"L\xe4vf"))
    assert b"Lavf" in data
    assert len(list(read_frames("a.mkv"))) == len(TIMES)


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
    assert run.status == 1
    assert f"{name}: damaged or truncated" in run.err
    assert frames == set(range(len(frames)))
    assert 10 < len(frames) < 50
    assert len(list(read_frames("out/drawn/a.mp4"))) == len(frames)


def test_each_video_is_drawn_with_its_own_boxes(cli):
    videos = film("a.mp4"), film("b.mp4", scenes=SCENES[::-1])
    options = "-m", "shapes", "--draw", "-o"
    for video in videos:
        cli("detect", video, *options, f"alone-{video}/")
    cli("detect", videos[1], *options, "out")
    assert cli("detect", *videos, *options, "out", "--resume").status == 0
    for video in videos:
        together, alone = (
            read_frames(f"{run}/drawn/{video}") for run in ("out", f"alone-{video}/")
        )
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


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_an_avi_that_is_cut_anywhere(here, codec):
    data = Path(clip("a.avi", MOVING, codec)).read_bytes()
    with av.open("a.avi") as container:
        between_packets = list(container.demux())[40].pos - 8
    for length in between_packets, len(data) // 2:
        Path("a.avi").write_bytes(data[:length])
        with pytest.raises(ImageError, match="damaged or truncated"):
            list(read_frames("a.avi"))


@pytest.mark.parametrize("length", [188 * 20, 5000])
@pytest.mark.parametrize("zeroed", [False, True])
def test_a_transport_stream_with_a_hole(here, length, zeroed):
    data = Path(clip("a.ts", MOVING)).read_bytes()
    start = len(data) // 2 // 188 * 188 + length % 188
    Path("b.ts").write_bytes(data[:start] + bytes(length * zeroed) + data[start + length :])
    with pytest.raises(ImageError, match="damaged or truncated"):
        list(read_frames("b.ts"))


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts"])
def test_joined_transport_streams_are_whole(here, name):
    Path(name).write_bytes(Path(clip(name, MOVING[:30])).read_bytes() * 2)
    assert [frame.time * 25 for frame in read_frames(name)] == list(range(60))


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("a.h264", "libx264", "yuv420p"),
        ("a.hevc", "libx265", "yuv420p"),
        ("a.mjpeg", "mjpeg", "yuvj420p"),
    ],
)
def test_raw_streams(shapes, here, name, codec, pix_fmt):
    results = list(shapes.stream(clip(name, MOVING[:10], codec, pix_fmt)))
    assert [(found.frame, round(found.timestamp * 25)) for found in results] == [
        (i, i) for i in range(10)
    ]
    assert all(map(len, results))


def test_wide_pixels_are_detected_and_drawn_at_the_display_shape(cli, shapes):
    clip("a.mp4", [PICTURE[:, ::2].copy()], options={"crf": "5"}, sample_aspect_ratio=Fraction(2))
    (found,) = shapes.stream("a.mp4")
    assert found.image_shape == (240, 320)
    assert_detections_close(found, shapes(PICTURE), box_tol=4, score_tol=0.1)
    cli("detect", "a.mp4", "-m", "shapes", "-o", "out", "--draw")
    assert next(read_frames("out/drawn/a.mp4")).pixels().shape == (240, 320, 3)


@pytest.mark.parametrize("white", [4095, 65535])
def test_deep_grey_equals_its_8_bit_twin(here, white):
    greys = PICTURE[..., 1], PICTURE[..., 1] // 20  # the dark frame stays dark
    deep = (np.rint(grey / 255 * white).astype("u2") for grey in greys)
    clip("a.mkv", [av.VideoFrame.from_ndarray(own, "gray16le") for own in deep], "ffv1", "gray16le")
    for frame, grey in zip(read_frames("a.mkv"), greys, strict=True):
        np.testing.assert_array_equal(frame.pixels()[..., 0], grey)


@pytest.mark.parametrize("curve", ["pq", "hlg"])
def test_hdr_is_near_its_sdr_twin(here, curve):
    # BT.2087's matrix, and BT.2100's curves, with white at BT.2408's 203 nits.
    to_2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits, luma = (PICTURE / 255) ** 2.4 @ np.transpose(to_2020) * 203, [0.2627, 0.678, 0.0593]
    if curve == "pq":
        power = (nits / 1e4) ** 0.1593017578125
        coded = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        light = nits / 1000 * (nits / 1000 @ luma + 1e-9)[..., None] ** (-1 / 6)
        high = 0.17883277 * np.log(np.maximum(12 * light - 0.28466892, 1e-9)) + 0.55991073
        coded = np.where(light <= 1 / 12, np.sqrt(3 * light), high)
    y = coded @ luma
    cb, cr = (coded[..., 2] - y) / 1.8814, (coded[..., 0] - y) / 1.4746
    frame = av.VideoFrame(*PICTURE.shape[1::-1], "yuv444p10le")
    for plane, values in zip(
        frame.planes, (64 + 876 * y, 512 + 896 * cb, 512 + 896 * cr), strict=True
    ):
        rows = np.zeros((plane.height, plane.line_size // 2), "<u2")
        rows[:, : plane.width] = np.rint(values)
        plane.update(rows.tobytes())
    frame.colorspace = 9
    frame.color_primaries, frame.color_trc = 9, {"pq": 16, "hlg": 18}[curve]
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": frame.color_trc}
    clip("a.mkv", [frame], "ffv1", "yuv444p10le", **tags)
    (frame,) = read_frames("a.mkv")
    np.testing.assert_array_equal(frame.pixels(), frame.pixels())
    error = abs(frame.pixels().astype(int) - PICTURE)
    assert np.median(error) <= 1
    assert error.mean() < 6


def test_odd_colour_tags_end_no_job(cli):
    clip("log.mp4", MOVING[:2], color_trc=9)
    clip("ycgco.mp4", MOVING[:2], colorspace=8)
    run = cli("detect", "ycgco.mp4", "log.mp4", "-m", "shapes", "-o", "out", "--draw")
    sources = [
        json.loads(line)["source"] for line in Path("out/detections.jsonl").read_text().splitlines()
    ]
    assert sources.count("log.mp4") == 2
    assert (
        sources.count("ycgco.mp4") == 2 or "ycgco.mp4: FFmpeg cannot convert its colours" in run.err
    )
