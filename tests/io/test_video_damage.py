"""Tests that a damaged video gives its readable frames and an error, and an intact one no error."""

import csv
from pathlib import Path

import av
import pytest
from videos import FRAME_RATE, make_moving_frames, write_clip, write_scene_video

from npyolox import ImageError
from npyolox.io.video import read_frames

AVI_CHUNK_HEADER_BYTES = 8
TRANSPORT_PACKET_BYTES = 188


@pytest.mark.parametrize(
    ("name", "container_options"), [("a.mp4", {"movflags": "+faststart"}), ("a.mkv", {})]
)
def test_the_frames_before_a_truncation_are_detected_and_drawn(cli, name, container_options):
    full_frame_count = 50
    write_scene_video(
        name, times=[40 * index for index in range(full_frame_count)], **container_options
    )
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: len(content) * 6 // 10])

    run = cli("detect", name, "-m", "shapes", "-o", "out", "--format", "csv", "--draw")
    assert run.status == 1
    assert f"{name}: damaged or truncated" in run.err

    rows = csv.DictReader(Path("out/detections.csv").read_text().splitlines())
    frame_numbers = {int(row["frame"]) for row in rows}
    assert frame_numbers == set(range(len(frame_numbers)))
    assert 10 < len(frame_numbers) < full_frame_count
    assert len(list(read_frames("out/drawn/a.mp4"))) == len(frame_numbers)


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_a_truncated_avi_is_reported_even_if_it_ends_between_packets(working_folder, codec):
    content = Path(write_clip("a.avi", make_moving_frames(60), codec)).read_bytes()
    with av.open("a.avi") as container:
        packets = list(container.demux())
        packet_boundary = packets[40].pos - AVI_CHUNK_HEADER_BYTES

    for length in [packet_boundary, len(content) // 2]:
        Path("a.avi").write_bytes(content[:length])
        with pytest.raises(ImageError, match="damaged or truncated"):
            list(read_frames("a.avi"))


@pytest.mark.parametrize("gap_length", [20 * TRANSPORT_PACKET_BYTES, 5000])
@pytest.mark.parametrize("is_zero_filled", [False, True])
def test_a_gap_in_a_transport_stream_is_reported(working_folder, gap_length, is_zero_filled):
    content = Path(write_clip("a.ts", make_moving_frames(60))).read_bytes()
    # The first gap removes complete packets. The second gap starts and ends inside packets.
    middle_packet = len(content) // 2 // TRANSPORT_PACKET_BYTES
    gap_start = middle_packet * TRANSPORT_PACKET_BYTES + gap_length % TRANSPORT_PACKET_BYTES
    filler = bytes(gap_length) if is_zero_filled else b""
    Path("b.ts").write_bytes(content[:gap_start] + filler + content[gap_start + gap_length :])
    with pytest.raises(ImageError, match="damaged or truncated"):
        list(read_frames("b.ts"))


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts"])
def test_concatenated_transport_streams_are_read_as_one_intact_video(working_folder, name):
    content = Path(write_clip(name, make_moving_frames(30))).read_bytes()
    Path(name).write_bytes(content + content)
    assert [frame.time * FRAME_RATE for frame in read_frames(name)] == list(range(60))
