"""Tests of live sources in `Detector.stream`: turns, dropping, reconnecting and stopping."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import datetime, timezone
from pathlib import Path

import pytest
from cameras import (
    ENDLESS_VIDEO_HEADER,
    FRAMES_BEFORE_STALL,
    SCENE,
    Camera,
    Server,
    closed_port,
    http_reply,
    number_of,
    numbered_frame,
    play,
)
from videos import write_clip

from npyolox import Detections, ImageError
from npyolox.io.stream_item import StreamItem
from npyolox.io.streams import decoding, network
from npyolox.io.streams.inbox import Inbox
from npyolox.io.streams.source import parse_source


def events_of(statuses, source):
    return [status.event for status in statuses if status.source == source]


def test_a_live_result_says_where_and_when_it_is_from(shapes_detector):
    with Camera() as camera:
        stream = shapes_detector.stream({"door": camera.address}, duration=0.5, pixels=True)
        results = list(stream)
    last = results[-1]
    assert last.source == "door"
    assert last.frame == number_of(last.pixels)
    assert last.frame + 1 == sum(1 + found.dropped for found in results)
    assert 0 < last.timestamp < 0.5
    assert results[0].time <= last.time <= datetime.now(timezone.utc)
    assert set(shapes_detector(SCENE).class_id) <= set(last.class_id)
    assert Detections.from_dict(last.to_dict()).to_dict() == last.to_dict()
    assert stream.status("door").is_live
    assert stream.status("door").frame_rate == 25


def test_a_slow_detector_gets_the_newest_frame(shapes_detector):
    with Camera(rate=100) as camera, shapes_detector.stream(camera.address, pixels=True) as stream:
        first = next(stream)
        time.sleep(0.5)
        second = next(stream)
    assert second.dropped > 5
    assert number_of(second.pixels) == second.frame == first.frame + second.dropped + 1


def test_a_fast_source_gets_no_more_turns_than_a_slow_one():
    inbox = Inbox()
    turns = []
    for _ in range(6):
        for source in ["fast", "fast", "slow", "fast", "other"]:
            inbox.put_or_replace(StreamItem(SCENE, source))
        turns.append(inbox.take(timeout=0).source)
    assert turns == ["fast", "slow", "other"] * 2


def test_two_addresses_and_photos_are_all_read(shapes_detector, photos):
    with Camera() as first, Camera() as second:
        addresses = [first.address, second.address]
        expected = {parse_source(address).name for address in addresses}
        expected |= {str(path) for path in photos.iterdir()}
        with shapes_detector.stream([*addresses, photos]) as stream:
            for found in itertools.islice(stream, 500):
                expected.discard(found.source)
                if not expected:
                    break
    assert expected == set()


def test_cameras_that_are_down_do_not_delay_another(shapes_detector):
    class SilentServer(Server):
        def serve(self, client):
            self.stopped.wait()

    statuses = []
    with Camera() as camera, SilentServer(scheme="rtsp") as silent, closed_port() as port:
        sources = {
            "silent": silent.address,
            "off": f"rtsp://127.0.0.1:{port}",
            "up": camera.address,
        }
        options = {"duration": 0.3, "connect_timeout": None, "on_status": statuses.append}
        results = list(shapes_detector.stream(sources, **options))
    assert {found.source for found in results} == {"up"}
    assert events_of(statuses, "silent") == []
    assert events_of(statuses, "off") == ["waiting"]


def test_each_camera_reconnects_by_itself(shapes_detector, monkeypatch):
    monkeypatch.setattr(network, "MAX_SILENCE", 1.5)
    monkeypatch.setattr(decoding, "MAX_SILENCE", 1.5)
    statuses = []
    numbers = []
    with Camera([3] * 5 + ["stall"], rate=50) as flaky, Camera() as steady:
        sources = {"flaky": flaky.address, "steady": steady.address}
        with shapes_detector.stream(sources, on_status=statuses.append) as stream:
            for found in stream:
                if found.source == "flaky":
                    numbers.append(found.frame)
                    if events_of(statuses, "flaky").count("recovered") == 6:
                        break
    assert events_of(statuses, "flaky") == ["connected"] + ["lost", "recovered"] * 6
    assert events_of(statuses, "steady") == ["connected"]
    assert numbers == sorted(set(numbers))
    # The frame that FFmpeg held back during the stall is too old to be a result.
    assert numbers[-2] < 5 * 3 + FRAMES_BEFORE_STALL - 1
    assert [status.cause for status in statuses if status.cause][-1] == "no data arrives"


def test_with_drop_an_http_camera_with_a_backlog_reconnects(working_folder, shapes_detector):
    backlog = Path(write_clip("a.ts", [SCENE] * 250, options={"preset": "ultrafast"})).read_bytes()
    with (
        Server(ENDLESS_VIDEO_HEADER + backlog) as server,
        shapes_detector.stream(server.address, drop=True) as stream,
        pytest.warns(UserWarning, match="was lost"),
    ):
        assert any(found.frame >= 500 for found in stream)


def test_a_camera_that_fails_for_good_leaves_the_others_running(shapes_detector):
    errors = []
    with Camera() as camera, Server(http_reply(status="401 Unauthorized")) as locked:
        sources = {"locked": locked.address, "open": camera.address}
        with shapes_detector.stream(sources, on_error=errors.append) as stream:
            assert next(found.source for found in stream if errors) == "open"
    assert str(errors[0]).startswith("locked: the server refused the login")


def test_a_login_that_is_refused_while_reconnecting_is_reported_once(photos, shapes_detector):
    photo = http_reply((photos / "0.jpg").read_bytes())
    busy, refusal = http_reply(status="503 Busy"), http_reply(status="401 Unauthorized")
    replies = itertools.chain([photo, busy, refusal, refusal], itertools.repeat(photo))
    statuses = []
    with Server(lambda request: next(replies)) as server:
        options = {"live": True, "drop": False, "camera_rate": 50, "on_status": statuses.append}
        with shapes_detector.stream({"door": server.address}, **options) as stream:
            assert len(list(itertools.islice(stream, 2))) == 2
    assert events_of(statuses, "door") == ["connected", "lost", "lost", "recovered"]
    assert "refused the login" in statuses[2].message


def test_the_connect_timeout_names_the_last_cause(shapes_detector):
    with closed_port() as port, pytest.raises(ImageError, match=r"within 0\.5 s .*was refused"):
        list(shapes_detector.stream(f"rtsp://127.0.0.1:{port}", connect_timeout=0.5))


def test_with_no_connect_timeout_it_waits_for_a_path_to_appear(working_folder, shapes_detector):
    clip = Path(write_clip("a.ts", [SCENE] * 3)).read_bytes()
    replies = [http_reply(status="404 Not Found")] * 2 + [http_reply(clip)]
    statuses = []
    with Server(lambda request: replies.pop(0)) as server:
        options = {"connect_timeout": None, "on_status": statuses.append}
        assert len(list(shapes_detector.stream({"late": server.address}, **options))) == 3
    assert events_of(statuses, "late") == ["waiting", "connected", "ended"]


class CameraJoinedAfterKeyFrame(Server):
    """Leaves out its first frames, so that the client must wait 2 s for the next key frame."""

    def serve(self, client):
        chunk_numbers = itertools.count()

        def send_all_but_first(chunk):
            if next(chunk_numbers) >= 3:
                client.sendall(chunk)

        play(send_all_but_first, rate=50, stopped=self.stopped.is_set, key_interval=100)


def test_it_waits_past_the_connect_timeout_for_a_key_frame(shapes_detector):
    with CameraJoinedAfterKeyFrame(scheme="tcp") as camera:
        options = {"connect_timeout": 1.7, "drop": False, "pixels": True}
        with shapes_detector.stream(camera.address, **options) as stream:
            assert number_of(next(stream).pixels) == 100


@pytest.fixture
def frames_never_decode(monkeypatch):
    def discard_packets(av, container, packets, name, damage_reports):
        for _ in packets:
            yield from ()

    monkeypatch.setattr(decoding, "decode_frames", discard_packets)


@pytest.mark.parametrize("hangs_up", [False, True])
def test_data_that_never_decodes_fails(hangs_up, frames_never_decode, shapes_detector, monkeypatch):
    if not hangs_up:
        monkeypatch.setattr(decoding, "_MAX_KEY_FRAME_WAIT", 0.1)
    statuses = []

    def stop_endless_attempts(status):
        statuses.append(status)
        if events_of(statuses, "door").count("lost") == 2:
            stream.stop()

    with Camera([3] * 10 if hangs_up else [], rate=100) as camera:
        options = {"connect_timeout": 1, "on_status": stop_endless_attempts}
        stream = shapes_detector.stream({"door": camera.address}, **options)
        with pytest.raises(
            ImageError, match=r"door: no video within 1 s .*no frame can be decoded"
        ):
            list(stream)


def test_with_no_connect_timeout_data_that_never_decodes_is_reported(shapes_detector, monkeypatch):
    monkeypatch.setattr(decoding, "_MAX_KEY_FRAME_WAIT", 0.1)

    def stop_at_failure(status):
        if status.cause:
            stream.stop()

    with CameraJoinedAfterKeyFrame(scheme="tcp") as camera:
        options = {"connect_timeout": None, "on_status": stop_at_failure}
        stream = shapes_detector.stream({"door": camera.address}, **options)
        assert next(stream, None) is None
    assert stream.status("door").event == "waiting"
    assert "no frame can be decoded" in stream.status("door").cause


def test_a_live_file_plays_in_a_loop(working_folder, shapes_detector):
    clip = write_clip("a.mp4", [numbered_frame(number) for number in range(3)])
    with shapes_detector.stream(clip, live=True, drop=False, pixels=True) as stream:
        results = list(itertools.islice(stream, 5))
    assert [number_of(found.pixels) for found in results] == [0, 1, 2, 0, 1]
    assert [found.frame for found in results] == [0, 1, 2, 3, 4]


def test_another_thread_can_stop_a_disconnected_stream(shapes_detector):
    def stop_from_another_thread(status):
        threading.Thread(target=stream.stop).start()

    with closed_port() as port:
        options = {"connect_timeout": None, "on_status": stop_from_another_thread}
        stream = shapes_detector.stream(f"rtsp://127.0.0.1:{port}", **options)
        assert list(stream) == []


def test_stop_also_ends_an_endless_stream_of_images(shapes_detector):
    stream = shapes_detector.stream(itertools.repeat(SCENE))
    next(stream)
    stream.stop()
    assert len(list(itertools.islice(stream, 20))) < 20


def test_a_signal_ends_a_process_that_has_blocked_and_abandoned_streams(working_folder):
    os.mkfifo("no_writer")
    program = """
import signal, sys, npyolox
detector = npyolox.Detector("shapes")
abandoned = detector.stream(sys.argv[1])
next(abandoned)
blocked = detector.stream(["no_writer", "-", sys.argv[1]])
signal.signal(signal.SIGTERM, lambda *_: blocked.stop())
next(blocked)
print("running", flush=True)
list(blocked)
"""
    with Camera() as camera:
        command = [sys.executable, "-c", program, camera.address]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert process.stdout.readline() == b"running\n"
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) == 0
