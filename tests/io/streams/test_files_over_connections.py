"""Tests that a file gives the same results through a pipe or over HTTP as from its path."""

import io
import os
import re
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from cameras import SCENE, Server, http_reply, numbered_frame, play
from PIL import Image
from videos import write_clip, write_scene_video

from npyolox import ImageError
from npyolox.io.streams import http, reader
from npyolox.io.streams.source import find_video_on_stdin

pytestmark = pytest.mark.filterwarnings("ignore:.*stated no length")
FRAME_COUNT = 40


@pytest.fixture
def clip(working_folder):
    return Path(write_clip("a.ts", [numbered_frame(number) for number in range(FRAME_COUNT)]))


def records_of(results):
    """Return the results as dicts, without the name of their source."""
    return [{**found.to_dict(), "source": None} for found in results]


def write_to_new_fifo(write):
    """Make the FIFO "pipe", and call ``write`` with its open file on another thread."""

    def open_and_write():
        with open("pipe", "wb", buffering=0) as fifo:
            write(fifo)

    os.mkfifo("pipe")
    threading.Thread(target=open_and_write, daemon=True).start()


@pytest.mark.parametrize("with_length", [True, False])
def test_a_clip_over_http_is_read_once(with_length, clip, shapes_detector):
    statuses = []
    with Server(http_reply(clip.read_bytes(), with_length=with_length)) as server:
        results = list(shapes_detector.stream(server.address, on_status=statuses.append))
    assert records_of(results) == records_of(shapes_detector.stream(clip))
    assert len(server.requests) == 1
    assert [status.event for status in statuses] == ["connected", "ended"]
    assert ("--live" in str(statuses[-1])) == (not with_length)


def test_a_pipe_drops_nothing_even_if_it_arrives_as_a_camera_does(working_folder, shapes_detector):
    write_to_new_fifo(lambda fifo: play(fifo.write, frames=20, rate=50))
    with pytest.warns(UserWarning, match="--live") as warnings:
        stream = shapes_detector.stream("pipe")
        results = [next(stream)]
        time.sleep(0.2)
        results += stream
    assert [found.timestamp for found in results] == [number / 50 for number in range(20)]
    assert all(found.time is None for found in results)
    assert len(warnings) == 1


def test_a_live_pipe_drops_frames_and_ends_with_its_writer(working_folder, shapes_detector):
    write_to_new_fifo(lambda fifo: play(fifo.write, frames=40, rate=100))
    results = [found for found in shapes_detector.stream("pipe", live=True) if not time.sleep(0.1)]
    assert len(results) < 40
    assert sum(1 + found.dropped for found in results) == 40


@pytest.mark.parametrize(("duration", "frame_count"), [(None, 3 * FRAME_COUNT), (2, 50)])
def test_joined_clips_in_a_pipe_are_timed_as_in_a_file(
    duration, frame_count, clip, shapes_detector
):
    Path("joined.ts").write_bytes(clip.read_bytes() * 3)
    write_to_new_fifo(lambda fifo: fifo.write(clip.read_bytes() * 3))
    options = {"duration": duration, "vid_stride": 5}
    piped = records_of(shapes_detector.stream("pipe", **options))
    assert piped == records_of(shapes_detector.stream("joined.ts", **options))
    assert [record["timestamp"] for record in piped] == [n / 25 for n in range(0, frame_count, 5)]


@pytest.mark.parametrize("is_redirected_file", [False, True])
def test_standard_input_loses_none_of_the_bytes_that_identify_it(
    is_redirected_file, working_folder, shapes_detector, monkeypatch
):
    video = Path(write_scene_video("a.mp4" if is_redirected_file else "a.mkv"))
    if not is_redirected_file:
        write_to_new_fifo(lambda fifo: fifo.write(video.read_bytes()))
    with open(video if is_redirected_file else "pipe") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        results = list(shapes_detector.stream(find_video_on_stdin()))
    assert results[0].source == "stdin"
    assert records_of(results) == records_of(shapes_detector.stream(video))


def test_a_list_of_paths_on_standard_input_is_left_unread(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"a.jpg\n"))))
    assert find_video_on_stdin() is None
    assert sys.stdin.read() == "a.jpg\n"


def test_an_mp4_with_its_index_at_the_end_is_read_with_range_requests(
    working_folder, shapes_detector
):
    noise = np.random.default_rng(0).integers(0, 256, (8, 240, 320, 3), np.uint8)
    content = Path(write_clip("a.mp4", noise, options={"crf": "10"})).read_bytes()

    def reply_with_range(request):
        first_byte = int(re.search(rb"Range: bytes=(\d+)-", request)[1])
        return http_reply(content[first_byte:], "206 Partial Content")

    with Server(reply_with_range) as server:
        results = list(shapes_detector.stream(server.address))
    assert records_of(results) == records_of(shapes_detector.stream("a.mp4"))
    with Server(http_reply(content)) as server, pytest.raises(ImageError, match="index at the end"):
        list(shapes_detector.stream(server.address))


@pytest.mark.parametrize("with_length", [True, False])
@pytest.mark.parametrize("content_type", ["image/png", "application/octet-stream"])
def test_a_photo_over_http_gives_its_own_result_once(with_length, content_type, shapes_detector):
    alpha = np.full(SCENE.shape[:2], 255, np.uint8)
    alpha[:, :160] = 0
    file = io.BytesIO()
    Image.fromarray(np.dstack([SCENE, alpha])).save(file, "PNG")
    reply = http_reply(file.getvalue(), with_length=with_length, Content_Type=content_type)
    with Server(reply) as server:
        results = list(shapes_detector.stream(server.address))
    assert records_of(results) == records_of([shapes_detector(file.getvalue())])
    assert records_of(results) != records_of([shapes_detector(SCENE)])


def test_an_oversized_photo_is_refused(shapes_detector, monkeypatch):
    monkeypatch.setattr(http, "_MAX_PHOTO_BYTES", 1000)
    with (
        Server(http_reply(bytes(2000), Content_Type="image/jpeg")) as server,
        pytest.raises(ImageError, match="larger than"),
    ):
        list(shapes_detector.stream(server.address))


def test_a_cut_download_gives_its_frames_and_then_an_error(clip, shapes_detector):
    reply = http_reply(clip.read_bytes())
    errors = []
    with Server(reply[:-2000]) as server:
        results = list(shapes_detector.stream(server.address, on_error=errors.append))
    assert 0 < len(results) < FRAME_COUNT
    assert ["before the stated length" in str(error) for error in errors] == [True]


def test_a_file_may_pause_for_longer_than_a_camera(clip, shapes_detector, monkeypatch):
    class SlowServer(Server):
        def serve(self, client):
            self.receive_request(client)
            reply = http_reply(clip.read_bytes())
            client.sendall(reply[:-2000])
            time.sleep(0.8)
            client.sendall(reply[-2000:])

    monkeypatch.setattr(http, "MAX_SILENCE", 0.5)
    with SlowServer() as server:
        assert len(list(shapes_detector.stream(server.address))) == FRAME_COUNT


def test_a_truncated_pipe_is_reported(working_folder, shapes_detector):
    content = Path(write_scene_video("a.mkv")).read_bytes()
    write_to_new_fifo(lambda fifo: fifo.write(content[: len(content) // 2]))
    with pytest.raises(ImageError, match="pipe: damaged or truncated"):
        list(shapes_detector.stream("pipe"))


def test_skip_leaves_out_frames_of_a_named_pipe_and_of_a_named_file(clip, shapes_detector):
    write_to_new_fifo(lambda fifo: fifo.write(clip.read_bytes()))
    wanted = {("piped", 3), ("stored", 5)}
    stream = shapes_detector.stream(
        {"piped": "pipe", "stored": clip}, skip=lambda *frame: frame not in wanted
    )
    assert {(found.source, found.frame) for found in stream} == wanted


@pytest.mark.parametrize("live", [False, True])
def test_a_duration_ends_the_wait_for_a_fifo_with_no_writer(
    live, working_folder, shapes_detector, monkeypatch
):
    monkeypatch.setattr(reader, "MAX_SILENCE", 0.1)
    os.mkfifo("pipe")
    with pytest.raises(ImageError, match=r"no video for 0\.1 s"):
        list(shapes_detector.stream("pipe", duration=0.1, live=live))
    # The FIFO has no reader left that could take the data of a later stream.
    with pytest.raises(OSError, match=r"No such device|not configured"):
        os.open("pipe", os.O_WRONLY | os.O_NONBLOCK)


def test_a_playlist_cannot_make_ffmpeg_open_another_source(working_folder, shapes_detector):
    with Server(http_reply()) as other_server:
        segment = f"#EXTINF:1,\n{other_server.address}/a.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n{segment}\n#EXT-X-ENDLIST\n"
        Path("list.mp4").write_text(playlist)
        write_scene_video("a.mp4")
        Path("joined.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
        with Server(http_reply(playlist.encode())) as server:
            for source in ["list.mp4", "joined.mp4", f"{server.address}/a.m3u8"]:
                with pytest.raises(ImageError, match="not a video"):
                    list(shapes_detector.stream(source))
    assert other_server.requests == []
