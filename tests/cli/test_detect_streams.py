"""Test ``npyolox detect`` on cameras, addresses and pipes.

The cameras are servers on the loopback interface. The ``detect`` fixture runs the command in this
process, with the embedded model. A test that needs a real pipe or a signal starts a new process.
"""

import csv
import io
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import av
import pytest
from cameras import (
    ENDLESS_VIDEO_HEADER,
    SCENE,
    Camera,
    Server,
    closed_port,
    http_reply,
    write_certificate,
)
from outcomes import read_visible_files
from recordings import count_video_frames, read_frame_numbers, read_records
from videos import FRAME_RATE, write_clip, write_scene_video

from npyolox import Detector

COMMAND = [sys.executable, "-m", "npyolox", "detect", "-m", "shapes"]
JSONL = Path("out/detections.jsonl")
SECRET = "hunter2"


def run_with_input(data, *arguments):
    return subprocess.run([*COMMAND, *arguments], input=data, capture_output=True, timeout=120)


def wait_until(process, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.05)


def count_results():
    return JSONL.read_text().count("\n") if JSONL.exists() else 0


def read_video_seconds(path):
    with av.open(str(path)) as container:
        return container.duration / av.time_base


# Several cameras


def test_named_cameras_share_the_result_files_and_have_their_own_videos(detect):
    with Camera() as door, Camera() as yard:
        cameras = [f"door={door.address}", f"yard={yard.address}"]
        run = detect(*cameras, "-o", "out", "--draw", "--duration", 2)
    assert run.status == 0
    records = read_records(JSONL)
    assert {record["source"] for record in records} == {"door", "yard"}
    for name in ("door", "yard"):
        num_results = sum(record["source"] == name for record in records)
        assert count_video_frames(f"out/drawn/{name}.mp4") == num_results


def test_two_addresses_without_names_both_run_and_get_different_names(detect):
    with Camera(http=ENDLESS_VIDEO_HEADER) as camera:
        addresses = [f"{camera.address}/v?camera={number}" for number in (1, 2)]
        run = detect(*addresses, "--live", "--duration", 2, "--format", "jsonl")
    assert run.status == 0
    assert len({json.loads(line)["source"] for line in run.out.splitlines()}) == 2


def test_a_camera_that_never_answers_is_reported_and_the_other_runs(detect):
    with Camera() as door, closed_port() as port:
        cameras = [f"door={door.address}", f"yard=tcp://127.0.0.1:{port}"]
        run = detect(*cameras, "-o", "out", "--connect-timeout", 2, "--duration", 2.5)
    assert run.status == 1
    assert "error: yard: no video within 2 s" in run.err
    assert {record["source"] for record in read_records(JSONL)} == {"door"}


def test_no_folder_is_made_if_no_camera_answers(detect):
    with closed_port() as port:
        run = detect(
            f"rtsp://me:{SECRET}@127.0.0.1:{port}/a", "-o", "out", "--connect-timeout", 0.3
        )
    assert run.status == 2
    assert "--connect-timeout" in run.err
    assert SECRET not in run.err
    assert not Path("out").exists()


def test_connections_are_logged_and_no_secret_is_written_anywhere(detect):
    with Camera([10], http=ENDLESS_VIDEO_HEADER) as camera:
        address = camera.address.replace("//", f"//me:{SECRET}@") + f"/{SECRET}?pwd=a&{SECRET}"
        Path("cameras.txt").write_text(f"# The front door\n{address}\n")
        outputs = ["-o", "out", "--format", "csv", "--format", "yolo", "--crops", "--draw"]
        run = detect("--sources", "cameras.txt", "--drop", "--duration", 3, *outputs)
    assert run.status == 0
    assert SECRET.encode() in camera.requests[0]
    log_line = re.compile(r"npyolox: [\d-]{10} [\d:]{8} \S+ (connected|was lost|recovered)")
    assert log_line.findall(run.err)[:3] == ["connected", "was lost", "recovered"]

    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert {".csv", ".txt", ".jpg", ".mp4"} <= {path.suffix for path in files}
    for path in files:
        assert SECRET.encode() not in os.fsencode(path) + path.read_bytes()
    assert SECRET not in run.out + run.err


@pytest.mark.parametrize(
    "arguments",
    [
        f"rtps://me:{SECRET}@cam",
        f"rtsp:/me:{SECRET}@cam",
        f"me:{SECRET}@cam/a",
        f"door=cam/live/{SECRET} camera:0",
        f"door=cam/live/{SECRET}",
        f"door=cam/stream?token={SECRET}",
        f"door=me:pa/{SECRET}@cam/stream",
        f"door=rtsp;//me:{SECRET}@cam/stream",
        f"cam/stream?token={SECRET}",
        f"me:pa/{SECRET}@cam/stream",
        f"rtsp;//me:{SECRET}@cam/stream",
        f"--sources me:pa/{SECRET}@cam/stream",
        f"door/1=rtsp://cam/{SECRET}",
        f"--rtsp://me:{SECRET}@cam",
        f"photos --door=rtsp://cam/{SECRET}",
        f"--sources rtsp://cam/{SECRET}",
        f"photos --duration rtsp://cam/{SECRET}",
    ],
)
def test_a_mistyped_command_does_not_repeat_a_secret(detect, arguments):
    run = detect(*arguments.split())
    assert run.refused()
    assert SECRET not in run.err


def test_a_self_signed_certificate_needs_insecure(detect, working_folder):
    _, server_context = write_certificate(working_folder)
    reply = http_reply(Path("photos/1.jpg").read_bytes())
    with Server(reply, scheme="https", tls=server_context) as server:
        assert detect(server.address).refused("certificate", "--insecure")
        assert server.requests == []
        assert detect(server.address, "--insecure").status == 0


def test_the_options_reach_the_stream(detect, monkeypatch):
    received = {}
    stream = Detector.stream

    def record_options(detector, sources, **options):
        received.update(options, is_live=[source.is_live for source in sources])
        return stream(detector, [])

    monkeypatch.setattr(Detector, "stream", record_options)
    options = "--live --no-drop --insecure --connect-timeout inf --camera-size 1280x720"
    assert detect("camera:0", "photos/1.jpg", *options.split(), "--camera-rate", 7.5).status == 0
    expected = {
        "is_live": [True, True],
        "drop": False,
        "insecure": True,
        "connect_timeout": float("inf"),
        "camera_size": (720, 1280),
        "camera_rate": 7.5,
    }
    assert {name: received[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("arguments", "expected_fragment"),
    [
        ("", "at least one SOURCE"),
        ("--sources missing.txt", "missing.txt"),
        ("photos --duration 1", "--duration applies only"),
        ("photos --insecure", "--insecure applies only"),
        ("photos -o out --segment 60", "--segment applies only"),
        ("camera:97 --segment 60", "-o DIR"),
        ("camera:97 -o out --segment 0", "at least 1 second"),
        ("camera:97 -o out --segment nan", "at least 1 second"),
        ("camera:97 -o out --format coco", "video frames"),
        ("camera:97 -o out --shard 0/2", "--shard"),
        ("camera:97 --camera-size big", "1280x720"),
        ("camera:97 photos", "source 2"),
        ("door=camera:97 Door=camera:98", "two sources"),
    ],
)
def test_bad_usage_is_reported_in_one_line(detect, arguments, expected_fragment):
    assert detect(*arguments.split()).refused(expected_fragment)


# Pipes and downloads, which are read as files


@pytest.mark.parametrize("with_length", [True, False])
def test_a_clip_over_http_is_read_once_and_only_an_unknown_length_mentions_live(
    detect, with_length
):
    clip = Path(write_clip("a.ts", [SCENE] * 40)).read_bytes()
    with Server(http_reply(clip, with_length=with_length)) as server:
        run = detect(server.address, "-o", "out")
    assert run.status == 0
    assert read_frame_numbers(JSONL) == list(range(40))
    assert run.err.count("--live") == (0 if with_length else 1)


def test_a_photo_over_http_gives_the_outputs_of_the_photo(detect):
    outputs = ["--format", "yolo", "--draw", "--crops"]
    detect("photos/1.jpg", "-o", "from-file", *outputs)
    with Server(http_reply(Path("photos/1.jpg").read_bytes())) as server:
        assert detect(f"1={server.address}/snapshot", "-o", "from-http", *outputs).status == 0
    assert read_visible_files("from-http") == read_visible_files("from-file")


def test_joined_clips_in_a_pipe_are_drawn_as_long_as_from_a_named_file(detect):
    joined_clips = Path(write_clip("a.ts", [SCENE] * FRAME_RATE)).read_bytes() * 3
    Path("joined.ts").write_bytes(joined_clips)
    detect("joined.ts", "-o", "named", "--draw")
    assert run_with_input(joined_clips, "-", "-o", "out", "--draw").returncode == 0

    named_records = read_records("named/detections.jsonl")
    assert len(named_records) == 3 * FRAME_RATE
    assert read_records(JSONL) == [{**record, "source": "stdin"} for record in named_records]
    assert read_video_seconds("named/drawn/joined.mp4") == pytest.approx(3, abs=0.05)
    assert read_video_seconds("out/drawn/stdin.mp4") == pytest.approx(3, abs=0.05)

    limited = run_with_input(joined_clips, "-", "--duration", "2", "--format", "jsonl")
    assert limited.stdout.count(b"\n") == 2 * FRAME_RATE


def test_a_named_video_file_can_be_read_and_drawn_like_a_stream(detect):
    write_clip("a.mp4", [SCENE] * 5)
    assert detect("door=a.mp4", "-o", "out", "--draw").status == 0
    assert {record["source"] for record in read_records(JSONL)} == {"door"}
    assert count_video_frames("out/drawn/door.mp4") == 5


def test_a_piped_file_reports_its_damage_and_cannot_be_resumed(working_folder):
    video = Path(write_scene_video("a.mkv", times=range(0, 4000, 40))).read_bytes()
    truncated = run_with_input(video[: len(video) // 4], "-", "-o", "out")
    assert truncated.returncode == 1
    assert b"truncated" in truncated.stderr
    records = read_records(JSONL)
    assert records

    resumed = run_with_input(video, "-", "-o", "out", "--resume")
    assert resumed.returncode == 2
    assert b"cannot be resumed" in resumed.stderr
    assert read_records(JSONL) == records


def test_an_address_in_a_list_of_paths_is_not_opened(detect, monkeypatch):
    with Camera(http=ENDLESS_VIDEO_HEADER) as camera:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(camera.address.encode())))
        assert detect("-").refused("URL")
    assert camera.requests == []


# Signals


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_whole_files(working_folder, signal_number):
    options = ["-o", "out", "--draw", "--format", "jsonl", "--format", "csv"]
    with Camera() as camera, subprocess.Popen([*COMMAND, f"a={camera.address}", *options]) as job:
        # A video is written in fragments of one second, so this waits for the first of those.
        try:
            wait_until(job, lambda: count_results() > 45)
        finally:
            job.send_signal(signal_number)
        job.wait(timeout=30)

    with open("out/detections.csv", newline="") as file:
        assert all(row["time"] for row in csv.DictReader(file))
    num_results = len(read_records(JSONL))
    if signal_number == signal.SIGKILL:
        assert 0 < count_video_frames("out/drawn/a.mp4") <= num_results
    else:
        assert job.returncode == 0
        assert count_video_frames("out/drawn/a.mp4") == num_results


def test_sigterm_ends_a_job_that_waits_for_a_camera_and_a_fifo_with_no_writer(working_folder):
    os.mkfifo("pipe")
    with closed_port() as port:
        command = [*COMMAND, "pipe", f"tcp://127.0.0.1:{port}", "--connect-timeout", "inf"]
        with subprocess.Popen([*command, "-o", "out"], stderr=subprocess.PIPE) as job:
            first_line = job.stderr.readline()
            job.terminate()
            assert job.wait(timeout=30) == 0
    assert b"not connected yet" in first_line
    assert not Path("out").exists()
