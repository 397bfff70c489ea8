"""Tests of the orientation and timing of video frames, and of the video that ``--draw`` writes."""

import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from videos import (
    FRAME_RATE,
    FRAME_TIMES_MS,
    SCENE_HEIGHT,
    SCENE_WIDTH,
    SCENES,
    make_even_sized_image,
    make_moving_frames,
    write_clip,
    write_scene_video,
)

from npyolox import ImageError
from npyolox.io.video import read_frames
from npyolox.testing import assert_detections_close

# A pixel that changes by more than this, out of 255, was drawn on rather than just compressed.
DRAWN_PIXEL_THRESHOLD = 60


def measure_pixel_changes(drawn_pixels, source_pixels):
    """Return each pixel's largest change in any channel, without the padding to even sides."""
    unpadded = drawn_pixels[:SCENE_HEIGHT, :SCENE_WIDTH].astype(int)
    return abs(unpadded - source_pixels).max(axis=2)


@pytest.mark.parametrize("rotation", [0, 90, -90, 180])
def test_frames_are_upright_and_keep_their_times(shapes_detector, working_folder, rotation):
    results = list(shapes_detector.stream(write_scene_video("a.mp4", rotation)))
    assert [detections.frame for detections in results] == list(range(len(FRAME_TIMES_MS)))
    assert [round(detections.timestamp * 1000) for detections in results] == FRAME_TIMES_MS
    for detections, scene in zip(results, SCENES, strict=True):
        assert_detections_close(detections, shapes_detector(scene))


def test_the_drawn_video_plays_in_a_browser_with_the_timing_of_its_source(cli):
    write_scene_video("a.mov", rotation=-90)
    run = cli("detect", "a.mov", "-m", "shapes", "-o", "out", "--draw", "--vid-stride", 3)
    assert run.status == 0
    lines = Path("out/detections.jsonl").read_text().splitlines()
    assert [json.loads(line)["frame"] for line in lines] == [0, 3, 6, 9]

    # A browser needs the index (moov) to start playing, so the index must precede the data (mdat).
    content = Path("out/drawn/a.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")

    with av.open("out/drawn/a.mp4") as drawn_video, av.open("a.mov") as source_video:
        codec = drawn_video.streams.video[0].codec_context
        frames = list(drawn_video.decode(video=0))
        assert codec.name == "h264"
        assert codec.pix_fmt == "yuv420p"
        # The scene's sides are odd, and the encoder pads them to be even.
        assert codec.width == SCENE_WIDTH + 1
        assert codec.height == SCENE_HEIGHT + 1
        # PyAV gives durations in microseconds.
        assert drawn_video.duration == pytest.approx(source_video.duration, abs=50_000)
    assert [round(frame.time * 1000) for frame in frames] == FRAME_TIMES_MS

    changes = measure_pixel_changes(frames[3].to_ndarray(format="rgb24"), SCENES[3])
    assert np.median(changes) < 6
    assert np.count_nonzero(changes > DRAWN_PIXEL_THRESHOLD) > 200


@pytest.mark.parametrize(("flip_option", "flipped_axis"), [("hflip", 1), ("vflip", 0)])
@pytest.mark.parametrize("degrees", [0, 90])
def test_a_display_matrix_can_mirror_the_frames(working_folder, flip_option, flipped_axis, degrees):
    with av.open("a.mp4", "w") as container:
        stream = container.add_stream("libx264rgb", FRAME_RATE, {"crf": "0"})
        stream.width = SCENE_WIDTH
        stream.height = SCENE_HEIGHT
        stream.pix_fmt = "rgb24"
        stream.set_display_rotation(degrees, **{flip_option: True})
        container.mux(stream.encode(av.VideoFrame.from_ndarray(SCENES[0], format="rgb24")))
        container.mux(stream.encode(None))
    expected = np.flip(np.rot90(SCENES[0], degrees // 90), flipped_axis)
    np.testing.assert_array_equal(next(read_frames("a.mp4")).pixels(), expected)


@pytest.mark.parametrize("name", ["a.avi", "a.mkv", "a.ts", "a.flv"])
def test_frames_that_are_stored_out_of_order_get_their_display_times(working_folder, name):
    # By default, H.264 uses B-frames, which are stored out of display order.
    write_clip(name, make_moving_frames(20))
    assert [frame.time * FRAME_RATE for frame in read_frames(name)] == list(range(20))


def test_metadata_that_is_not_utf_8_is_ignored(working_folder):
    content = Path(write_scene_video("a.mkv")).read_bytes()
    encoder_name = b"Lavf"  # FFmpeg writes this name into the metadata.
    assert encoder_name in content
    Path("a.mkv").write_bytes(content.replace(encoder_name, "Lävf".encode("latin-1")))
    assert len(list(read_frames("a.mkv"))) == len(FRAME_TIMES_MS)


def test_each_video_is_drawn_with_its_own_boxes_when_detect_is_resumed(cli):
    videos = [write_scene_video("a.mp4"), write_scene_video("b.mp4", scenes=SCENES[::-1])]
    options = ["-m", "shapes", "--draw"]
    for video in videos:
        cli("detect", video, *options, "-o", f"alone-{video}/")
    cli("detect", "b.mp4", *options, "-o", "together")
    assert cli("detect", *videos, *options, "-o", "together", "--resume").status == 0

    for video in videos:
        frame_triples = zip(
            read_frames(f"together/drawn/{video}"),
            read_frames(f"alone-{video}/drawn/{video}"),
            read_frames(video),
            strict=True,
        )
        for drawn_together, drawn_alone, source_frame in frame_triples:
            np.testing.assert_array_equal(drawn_together.pixels(), drawn_alone.pixels())
            changes = measure_pixel_changes(drawn_together.pixels(), source_frame.pixels())
            assert np.count_nonzero(changes > DRAWN_PIXEL_THRESHOLD) > 1000


def test_yolo_labels_of_a_video_are_named_by_frame_number(cli):
    cli(
        "detect",
        write_scene_video("a.mp4"),
        "-m",
        "shapes",
        "-o",
        "out",
        "--format",
        "yolo",
        "--vid-stride",
        5,
    )
    label_names = sorted(path.name for path in Path("out/labels/a").iterdir())
    assert label_names == ["000000.txt", "000005.txt"]


def test_the_coco_format_is_refused_for_a_video(cli):
    assert cli("detect", write_scene_video("a.mp4"), "-m", "shapes", "--format", "coco").refused(
        "video"
    )


def test_a_text_file_with_a_video_suffix_is_refused(shapes_detector, working_folder):
    Path("b.mp4").write_text("hello")
    with pytest.raises(ImageError, match=r"b\.mp4: not a video"):
        list(shapes_detector.stream("b.mp4"))


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.h264", "libx264", "yuv420p"),
        ("a.hevc", "libx265", "yuv420p"),
        ("a.mjpeg", "mjpeg", "yuvj420p"),
    ],
)
def test_streams_without_a_container_are_read_at_25_frames_per_second(
    shapes_detector, working_folder, name, codec, pixel_format
):
    results = list(
        shapes_detector.stream(write_clip(name, make_moving_frames(10), codec, pixel_format))
    )
    assert [detections.frame for detections in results] == list(range(10))
    assert [round(detections.timestamp * 25) for detections in results] == list(range(10))
    assert all(len(detections) > 0 for detections in results)


def test_a_video_with_wide_pixels_is_detected_and_drawn_at_its_display_size(cli, shapes_detector):
    image = make_even_sized_image()
    half_width_image = image[:, ::2].copy()
    write_clip("a.mp4", [half_width_image], options={"crf": "5"}, sample_aspect_ratio=Fraction(2))

    (detections,) = shapes_detector.stream("a.mp4")
    assert detections.image_shape == (240, 320)
    assert_detections_close(detections, shapes_detector(image), box_tol=4, score_tol=0.1)

    cli("detect", "a.mp4", "-m", "shapes", "-o", "out", "--draw")
    assert next(read_frames("out/drawn/a.mp4")).pixels().shape == (240, 320, 3)
