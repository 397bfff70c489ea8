import csv
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import datetime, timezone
from pathlib import Path

import av
import pytest
from cameras import SCENE, Camera, number_of, play
from videos import write_clip, write_scene_video

from npyolox import Detections, ImageError
from npyolox.errors import hide_credentials
from npyolox.io import live

COMMAND = [sys.executable, "-m", "npyolox", "detect", "-m", "shapes"]
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: video/mp2t\r\n\r\n"


def records(path="out/detections.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def frames_in(path):
    with av.open(str(path)) as container:
        return sum(1 for _ in container.decode())


def whole_file(body, status="200 OK"):
    return f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def test_results_come_while_it_plays(shapes_detector):
    with Camera() as camera:
        results = list(shapes_detector.stream(camera.address, duration=1, pixels=True))
    last = results[-1]
    assert len(results) > 1
    assert last.frame + 1 == sum(1 + found.dropped for found in results)
    assert last.frame == number_of(last.pixels)
    assert last.timestamp < 1
    assert set(shapes_detector(SCENE).class_id) <= set(last.class_id)
    assert results[0].time < last.time <= datetime.now(timezone.utc)
    assert Detections.from_dict(last.to_dict()).to_dict() == last.to_dict()


def test_it_outlives_20_dropped_connections_and_a_stall(shapes_detector, monkeypatch):
    monkeypatch.setattr(live, "STALL", 1.0)
    with (
        Camera([3] * 20 + ["stall"]) as camera,
        pytest.warns(UserWarning, match="was lost") as said,
    ):
        numbers = []
        for found in shapes_detector.stream(camera.address, duration=100):
            numbers.append(found.frame)
            if len(camera.requests) > 21 and found.frame > 80:
                break
    assert len(camera.requests) >= 22
    assert numbers == sorted(set(numbers))
    assert len(said) == 1


def test_a_slow_detector_gets_the_newest_frame(shapes_detector):
    with Camera() as camera:
        stream = shapes_detector.stream(camera.address, pixels=True)
        next(stream)
        time.sleep(1)
        due = (time.monotonic() - camera.started) * 25
        found = next(stream)
        stream.close()
    assert found.dropped > 10
    assert number_of(found.pixels) > due - 12


def test_an_address_that_never_answers(cli, monkeypatch):
    monkeypatch.setattr(live, "FIRST_FRAME", 0.5)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"rtsp://me:hunter2@127.0.0.1:{unused.getsockname()[1]}/a"
        run = cli("detect", address, "-m", "shapes", "-o", "out")
    assert run.refused("no video within", "refused")
    assert "hunter2" not in run.err
    assert not Path("out").exists()
    with Camera(http=whole_file(b"", "401 Unauthorized")) as camera:
        assert cli("detect", camera.address, "-m", "shapes").refused("401")
    assert cli("detect", "camera:97", "-m", "shapes").refused("camera:97")


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://me:p@ss/w#rd@cam:554/a", "rtsp://cam:554/a"),
        ("rtsp://me:key=1@cam/a", "rtsp://cam/a"),
        ("srt://cam:9?passphrase=a@b&mode=caller", "srt://cam:9?passphrase=***&mode=caller"),
        ("http://me:x@cam/v?loginpas=x&channel=2", "http://cam/v?loginpas=***&channel=2"),
        ("rtsp://cam/channel=1_password=x", "rtsp://cam/channel=***"),
        ("rtsp://me:a/key=b@cam/x?pwd=c@d", "rtsp://cam/x?pwd=***"),
        ("rtsp://me:12/3@cam/x", "rtsp://cam/x"),
        ("http://cam/a@2x.mjpg?mail=me@x.org", "http://cam/a@2x.mjpg?mail=***"),
    ],
)
def test_passwords_are_hidden(address, shown):
    assert hide_credentials(address) == shown


def test_a_password_is_sent_and_kept_nowhere(cli):
    with Camera([25], http=STREAM) as camera:
        address = camera.address.replace("//", "//me:hunter2@") + "/v?token=hunter2"
        formats = "--format", "csv", "--format", "yolo", "--crops", "--draw"
        run = cli("detect", address, "-m", "shapes", "-o", "out", "--duration", 2, *formats)
    assert run.status == 0
    assert b"hunter2" in camera.requests[0]
    assert "was lost" in run.err
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert {".csv", ".txt", ".jpg", ".mp4"} <= {path.suffix for path in files}
    assert not any(b"hunter2" in os.fsencode(path) + path.read_bytes() for path in files)
    assert "hunter2" not in run.out + run.err
    for words in (
        ["rtps://me:hunter2@cam"],
        ["rtsp:/me:hunter2@cam"],
        ["me:hunter2@cam/a"],
        ["a.jpg", address],
        [f"--{address}"],
    ):
        run = cli("detect", *words, "-m", "shapes")
        assert run.status == 2
        assert "hunter2" not in run.err


def test_only_the_users_own_address_is_opened(cli, shapes_detector, photos):
    with Camera(http=STREAM) as camera:
        playlist = (
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{camera.address}/a.ts\n#EXT-X-ENDLIST\n"
        )
        Path("list.mp4").write_text(playlist)
        write_scene_video("a.mp4")
        Path("joined.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
        for name in "list.mp4", "joined.mp4":
            assert cli("detect", name, "-m", "shapes").refused("not a video")
        with Camera(http=whole_file(playlist.encode())) as lister:
            assert cli("detect", lister.address + "/a.m3u8", "-m", "shapes").refused("not a video")
        listed = subprocess.run(
            [*COMMAND, "-"], input=camera.address, text=True, capture_output=True
        )
        assert listed.returncode == 2
        assert "only as the one source" in listed.stderr
        with pytest.raises(ImageError, match="only as the one source"):
            list(shapes_detector.stream([camera.address]))
    assert not camera.requests


@pytest.mark.parametrize("way", ["pipe", "redirect", "fifo", "http"])
def test_a_file_drops_no_frame_however_it_comes(way, working_folder, shapes_detector):
    video = Path(write_clip("a.mp4" if way == "redirect" else "a.ts", [SCENE] * 60))
    if way in ("pipe", "redirect"):
        with video.open("rb") as file:
            given = {"input": file.read()} if way == "pipe" else {"stdin": file}
            assert subprocess.run([*COMMAND, "-", "-o", "out"], **given).returncode == 0
        results = list(map(Detections.from_dict, records()))
    elif way == "fifo":
        os.mkfifo("camera")
        threading.Thread(target=Path("camera").write_bytes, args=[video.read_bytes()]).start()
        results = list(
            shapes_detector.stream("camera", then=lambda _, found: time.sleep(0.01) or found)
        )
    else:
        with Camera(http=whole_file(video.read_bytes())) as camera:
            results = list(shapes_detector.stream(camera.address))
    assert [found.frame for found in results] == list(range(60))
    assert results[-1].timestamp == pytest.approx(59 / 25)


def test_a_file_is_known_by_its_duration_or_its_burst(working_folder, shapes_detector):
    with Camera(
        http=STREAM + Path(write_clip("a.mkv", [SCENE] * 20)).read_bytes(), script=[0]
    ) as camera:
        assert len(list(shapes_detector.stream(camera.address, duration=30))) == 20
    os.mkfifo("camera")

    def send():
        with open("camera", "wb", buffering=0) as fifo:
            fifo.write(data)
            time.sleep(1.5)

    data = Path(write_clip("a.ts", [SCENE] * 150)).read_bytes()
    threading.Thread(target=send).start()
    assert len(list(shapes_detector.stream("camera"))) == 150


def test_a_piped_file_is_not_resumed_and_its_damage_is_told(working_folder):
    data = Path(write_scene_video("a.mkv", times=range(0, 4000, 40))).read_bytes()

    def detect(content, *flags):
        return subprocess.run(
            [*COMMAND, "-", "-o", "out", *flags], input=content, capture_output=True
        )

    cut = detect(data[: len(data) // 4])
    assert cut.returncode == 1
    assert b"truncated" in cut.stderr
    assert (before := records())
    assert b"cannot be resumed" in detect(data, "--resume").stderr
    assert records() == before
    assert b"preset was" in detect(data, "--resume", "--conf", "0.5").stderr


def test_a_camera_in_a_pipe_does_drop(working_folder, shapes_detector):
    os.mkfifo("camera")

    def send():
        with open("camera", "wb", buffering=0) as fifo:
            play(fifo.write, 70)

    threading.Thread(target=send).start()
    results = list(shapes_detector.stream("camera", then=lambda _, found: time.sleep(0.2) or found))
    assert len(results) < 30
    assert results[-1].frame == 69


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_whole_files(how, working_folder):
    with Camera() as camera:
        flags = "-o", "out", "--draw", "--format", "jsonl", "--format", "csv"
        process = subprocess.Popen([*COMMAND, camera.address, *flags])
        journal = Path("out/detections.jsonl")
        while process.poll() is None and not (
            journal.exists() and journal.read_text().count("\n") > 45
        ):
            time.sleep(0.05)
        process.send_signal(how)
        assert process.wait(30) == (-how if how == signal.SIGKILL else 0)
    written, (video,) = records(), Path("out/drawn").iterdir()
    with open("out/detections.csv", newline="") as file:
        assert all(row["time"] for row in csv.DictReader(file))
    assert frames_in(video) > 0 if how == signal.SIGKILL else frames_in(video) == len(written)


def test_a_recording_is_added_to_or_replaced_only_on_request(cli, photos):
    with Camera() as camera:
        words = "detect", camera.address, "-m", "shapes", "-o", "out", "--draw", "--duration", 0.2
        assert cli(*words).status == 0
        first = records()
        assert cli(*words).refused("earlier recording")
        with open("out/detections.jsonl", "a") as file:
            file.write('{"cut')
        assert cli(*words, "--overwrite").refused("not as a run wrote it")
        assert cli(*words, "--resume").status == 0
        numbers = [record["frame"] for record in records()]
        assert records()[: len(first)] == first != records()
        assert numbers == sorted(set(numbers))
        assert len(list(Path("out/drawn").iterdir())) == 2
        assert cli(*words, "--overwrite").status == 0
        assert records()[0]["time"] > first[-1]["time"]
        assert len(list(Path("out/drawn").iterdir())) == 1
        assert cli("detect", photos, "-m", "shapes", "-o", "out").refused("live recording")
        assert cli(*words, "--format", "coco").refused("video frames")
        assert cli("detect", camera.address, "-m", "shapes", "--duration", 0.1).out.count(" frame ")


def test_python_exits_cleanly_under_a_stream_that_is_left_open():
    with Camera() as camera:
        code = f"import npyolox; s = npyolox.Detector('shapes').stream({camera.address!r}); next(s)"
        assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
