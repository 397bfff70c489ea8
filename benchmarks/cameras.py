"""Run four RTSP cameras through one detector, while one is restarted and another stalls.

    python benchmarks/cameras.py MODEL --seconds 600

It needs Linux, and the programs ``mediamtx`` and ``ffmpeg`` on the PATH. Everything runs on
loopback. It prints the memory over time, the longest pause of the two undisturbed cameras, and the
delay from the decoding of a frame to its result.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from array import array
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

import av

from npyolox import Detections, Detector

RESTARTED = "restarted"
STALLED = "stalled"
STEADY = ("steady-1", "steady-2")
CAMERAS = (RESTARTED, STALLED, *STEADY)
FRAME_RATE = 25

# Once in every cycle, each disturbed camera is out for longer than npyolox tolerates silence.
CYCLE_SECONDS = 45
OUTAGE_SECONDS = 8
# The time of one detection is the median of this many, measured while all cameras are decoded.
TIMED_DETECTIONS = 30
MEMORY_SAMPLES = 12

SERVER_CONFIGURATION = """
logLevel: error
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
rtmp: false
hls: false
webrtc: false
srt: false
paths:
  all_others:
"""


class Cameras:
    """A MediaMTX server, and one ffmpeg process per camera that publishes a clip in a loop."""

    def __init__(self, folder: Path, clip: Path) -> None:
        self._folder = folder
        self._clip = clip
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self._port = unused.getsockname()[1]
        self.addresses = {name: f"rtsp://127.0.0.1:{self._port}/{name}" for name in CAMERAS}

    def start(self) -> None:
        configuration = self._folder / "mediamtx.yml"
        configuration.write_text(SERVER_CONFIGURATION.format(port=self._port))
        server = self._processes["server"] = subprocess.Popen(["mediamtx", configuration])
        while not self._server_is_listening():
            if server.poll() is not None:
                sys.exit("MediaMTX did not start")
            time.sleep(0.1)
        for name in CAMERAS:
            self._publish(name)

    def _server_is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def _publish(self, name: str) -> None:
        command = ["ffmpeg", "-nostdin", "-v", "quiet", "-re", "-stream_loop", "-1"]
        command += ["-i", str(self._clip), "-c", "copy", "-rtsp_transport", "tcp"]
        self._processes[name] = subprocess.Popen([*command, "-f", "rtsp", self.addresses[name]])

    def disturb(self, finished: threading.Event) -> None:
        """Restart one publisher and then freeze another, once per cycle, until the run ends."""
        calm_seconds = CYCLE_SECONDS / 2 - OUTAGE_SECONDS
        while not finished.wait(calm_seconds):
            self._kill(RESTARTED)
            finished.wait(OUTAGE_SECONDS)
            self._publish(RESTARTED)
            if finished.wait(calm_seconds):
                return
            self._processes[STALLED].send_signal(signal.SIGSTOP)
            finished.wait(OUTAGE_SECONDS)
            self._processes[STALLED].send_signal(signal.SIGCONT)

    def _kill(self, name: str) -> None:
        self._processes[name].kill()
        self._processes[name].wait()

    def close(self) -> None:
        for name in self._processes:
            self._kill(name)


class Measurements:
    """The delays and the pauses of the results that have arrived."""

    def __init__(self) -> None:
        self.delays = array("f")  # These are seconds, at four bytes each to keep the memory flat.
        self.results = dict.fromkeys(CAMERAS, 0)
        self.dropped = dict.fromkeys(CAMERAS, 0)
        self.longest_pause = dict.fromkeys(CAMERAS, 0.0)
        self._last_result_time: dict[str, float] = {}

    def add(self, detections: Detections) -> None:
        camera, now = detections.source, time.monotonic()
        self.delays.append((datetime.now(timezone.utc) - detections.time).total_seconds())
        self.results[camera] += 1
        if camera in self._last_result_time:  # Earlier frames were dropped before the start.
            self.dropped[camera] += detections.dropped
        pause = now - self._last_result_time.get(camera, now)
        self.longest_pause[camera] = max(self.longest_pause[camera], pause)
        self._last_result_time[camera] = now


def write_clip(path: Path, video: Path | None, size: str) -> None:
    """Encode ten seconds as a camera would: H.264 without B-frames, with a key frame a second."""
    source = ["-i", str(video)] if video else ["-f", "lavfi", "-i", "testsrc2"]
    encoding = f"-t 10 -an -s {size} -r {FRAME_RATE} -g {FRAME_RATE} -bf 0 -pix_fmt yuv420p"
    command = ["ffmpeg", "-nostdin", "-v", "error", *source, *encoding.split()]
    subprocess.run([*command, "-c:v", "libx264", "-preset", "veryfast", path], check=True)


def resident_megabytes() -> float:
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return resident_pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def time_one_detection(detector: Detector, results: Iterator[Detections]) -> float:
    """Wait until every camera plays, and return the median seconds of a detection by itself."""
    missing_cameras = set(CAMERAS)
    while missing_cameras:
        missing_cameras.discard(next(results).source)
    pixels = next(results).pixels
    durations = []
    for _ in range(TIMED_DETECTIONS):
        start_time = time.perf_counter()
        detector(pixels)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def measure(results: Iterator[Detections], cameras: Cameras, seconds: float) -> Measurements:
    """Consume results for this long while the cameras are disturbed, and print the memory."""
    measurements = Measurements()
    finished = threading.Event()
    disturber = threading.Thread(target=cameras.disturb, args=[finished])
    disturber.start()
    start_time = time.monotonic()
    next_sample_time = 0.0
    try:
        for detections in results:
            measurements.add(detections)
            elapsed = time.monotonic() - start_time
            if elapsed >= min(next_sample_time, seconds):
                print(f"{elapsed:5.0f} s: {resident_megabytes():.0f} MB", flush=True)
                next_sample_time += seconds / MEMORY_SAMPLES
            if elapsed >= seconds:
                break
    finally:
        finished.set()
        disturber.join()
    return measurements


def print_summary(measurements: Measurements, detection_seconds: float, seconds: float) -> None:
    # If a steady camera shows fewer decoded frames than it sends, its decoding has fallen behind,
    # which adds a delay that the figures below do not include.
    print(f"\n| Camera | Results/s | Decoded frames/s (of {FRAME_RATE}) | Longest pause (s) |")
    print("|---|---|---|---|")
    for camera in CAMERAS:
        results = measurements.results[camera]
        decoded = results + measurements.dropped[camera]
        pause = measurements.longest_pause[camera]
        print(f"| {camera} | {results / seconds:.1f} | {decoded / seconds:.1f} | {pause:.2f} |")

    steady_pause = max(measurements.longest_pause[camera] for camera in STEADY)
    print(f"\nLongest pause of the undisturbed cameras: {steady_pause:.2f} s")
    print(f"One detection: {1000 * detection_seconds:.0f} ms")
    percentiles = statistics.quantiles(measurements.delays, n=100)
    delay_by_label = {
        "median": percentiles[49],
        "99th percentile": percentiles[98],
        "maximum": max(measurements.delays),
    }
    for label, delay in delay_by_label.items():
        print(f"Delay, {label}: {1000 * delay:.0f} ms = {delay / detection_seconds:.1f} detections")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a model's name or path, such as yolox-nano")
    parser.add_argument("--seconds", type=float, default=600, help="how long to measure")
    parser.add_argument("--video", type=Path, help="what the cameras show; default: a test pattern")
    parser.add_argument("--size", default="640x360", help="the cameras' WIDTHxHEIGHT")
    arguments = parser.parse_args()
    for program in ("mediamtx", "ffmpeg"):
        if shutil.which(program) is None:
            parser.error(f"{program} is not on the PATH")

    detector = Detector(arguments.model)
    print(f"PyAV {av.__version__}, {detector}, {len(CAMERAS)} cameras of {arguments.size}")
    with tempfile.TemporaryDirectory() as folder:
        clip = Path(folder, "clip.mp4")
        write_clip(clip, arguments.video, arguments.size)
        with contextlib.closing(Cameras(Path(folder), clip)) as cameras:
            cameras.start()
            # With no connect timeout, a path that has no publisher yet is waited for.
            options = {"connect_timeout": None, "on_status": print, "pixels": True}
            with detector.stream(cameras.addresses, **options) as results:
                detection_seconds = time_one_detection(detector, results)
                measurements = measure(results, cameras, arguments.seconds)
    print_summary(measurements, detection_seconds, arguments.seconds)


if __name__ == "__main__":
    main()
