"""A camera on loopback, which can be made to drop its connections and to stall."""

import contextlib
import socket
import threading
import time
from fractions import Fraction

import av

from npyolox.scenes import make_scene

RATE = 25
SCENE = make_scene(1, (240, 320), 4).image


def play(write, frames=None, rate=RATE, stopped=lambda: False):
    """Encode MPEG-TS in real time. Each frame's number is in its top left corner, as 16 bits."""
    sink = type("Sink", (), {"write": staticmethod(lambda data: write(data) or len(data))})()
    sent, start = [], time.monotonic()
    with av.open(sink, "w", "mpegts", {"flush_packets": "1", "omit_video_pes_length": "0"}) as out:
        options = {"preset": "ultrafast", "tune": "zerolatency", "g": "10"}
        stream = out.add_stream("libx264", rate, options, width=320, height=240)
        while len(sent) != frames and not stopped():
            time.sleep(max(start + len(sent) / rate - time.monotonic(), 0))
            pixels = SCENE.copy()
            for bit in range(16):
                pixels[:8, 8 * bit : 8 * bit + 8] = 255 * (len(sent) >> bit & 1)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = len(sent), Fraction(1, rate)
            sent.append(time.monotonic())
            out.mux(stream.encode(frame))
    return start


def number_of(pixels):
    return sum(int(pixels[4, 8 * bit + 4, 1] > 128) << bit for bit in range(16))


class Camera:
    """Serves one client at a time. ``script`` gives each connection's frames, or "stall"."""

    def __init__(self, script=(), http=None):
        self._script, self._http, self._stopped = list(script), http, False
        self._server = socket.create_server(("127.0.0.1", 0))
        self._server.settimeout(0.05)
        self.port, self.requests, self.started = self._server.getsockname()[1], [], None
        self.address = f"{'http' if http else 'tcp'}://127.0.0.1:{self.port}"
        self._thread = threading.Thread(target=self._serve)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped = True
        self._thread.join()
        self._server.close()

    def _serve(self):
        while not self._stopped:
            with contextlib.suppress(OSError, av.FFmpegError), self._server.accept()[0] as client:
                client.settimeout(5)
                self.requests.append(client.recv(9999) if self._http else b"")
                client.sendall(self._http or b"")
                if self._http and b"Content-Length" in self._http:
                    continue
                step = self._script.pop(0) if self._script else None
                self.started = time.monotonic()
                play(client.sendall, 15 if step == "stall" else step, stopped=lambda: self._stopped)
                if step == "stall":
                    client.recv(1)  # until the client gives up
