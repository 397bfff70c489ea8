"""Cameras and servers on loopback, which the tests can make misbehave.

`Camera` sends MPEG-TS over TCP or HTTP, `RtspCamera` speaks RTSP, and `Server` replies to each
connection with any function. Every frame shows its own number, which `number_of` reads back.
"""

import contextlib
import re
import socket
import ssl
import subprocess
import threading
import time
from fractions import Fraction
from types import SimpleNamespace

import av

from npyolox.scenes import make_scene

RATE = 25
SCENE = make_scene(1, (240, 320), 4).image
ENDLESS_VIDEO_HEADER = b"HTTP/1.1 200 OK\r\nContent-Type: video/mp2t\r\n\r\n"

# A frame's number is drawn in its top left corner, as black and white squares of this size.
NUMBER_BITS = 16
BIT_SIZE = 8
# These are more frames than FFmpeg inspects while it opens a stream.
FRAMES_BEFORE_STALL = 40


def numbered_frame(number):
    pixels = SCENE.copy()
    for bit in range(NUMBER_BITS):
        pixels[:BIT_SIZE, BIT_SIZE * bit : BIT_SIZE * (bit + 1)] = 255 * (number >> bit & 1)
    return pixels


def number_of(pixels):
    centre = BIT_SIZE // 2
    is_white = [pixels[centre, BIT_SIZE * bit + centre, 1] > 128 for bit in range(NUMBER_BITS)]
    return sum(int(white) << bit for bit, white in enumerate(is_white))


def play(write, frames=None, rate=RATE, stopped=lambda: False, key_interval=10):
    """Encode MPEG-TS in real time, and pass it to ``write``. ``frames=None`` plays for ever."""

    def write_all(data):
        write(data)
        return len(data)

    # These options make each frame leave the muxer at once, and let the receiver see its end.
    options = {"flush_packets": "1", "omit_video_pes_length": "0"}
    with av.open(SimpleNamespace(write=write_all), "w", "mpegts", options) as container:
        encode_in_real_time(container, frames, rate, stopped, key_interval)


def encode_in_real_time(container, frames, rate, stopped, key_interval=10):
    options = {"preset": "ultrafast", "tune": "zerolatency", "g": str(key_interval)}
    stream = container.add_stream("libx264", rate, options, width=320, height=240)
    start_time = time.monotonic()
    number = 0
    while number != frames and not stopped():
        time.sleep(max(start_time + number / rate - time.monotonic(), 0))
        frame = av.VideoFrame.from_ndarray(numbered_frame(number), "rgb24")
        frame.pts = number
        frame.time_base = Fraction(1, rate)
        container.mux(stream.encode(frame))
        number += 1


def http_reply(body=b"", status="200 OK", with_length=True, **headers):
    """Return a complete HTTP reply. An underscore in a header's name stands for a hyphen."""
    if with_length:
        headers["Content_Length"] = len(body)
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
    return f"HTTP/1.1 {status}\r\n{''.join(lines)}\r\n".encode() + body


@contextlib.contextmanager
def closed_port():
    """Provide a port on loopback that is reserved, and that refuses every connection."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def write_certificate(folder):
    """Write a self-signed certificate for "localhost", and return its path and a server context."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    command += " -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    subprocess.run(
        [*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return certificate, context


class Server:
    """Accepts connections while its ``with`` block runs, and serves each on its own thread.

    Args:
        reply: The bytes to send after a request, or a function that makes them from the request.
            Subclasses override `serve` instead.
        tls: An ``ssl.SSLContext``, to serve over TLS.

    Attributes:
        requests: The bytes of each request that has arrived.
    """

    def __init__(self, reply=b"", scheme="http", tls=None):
        self._reply = reply
        self._tls = tls
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(0.02)
        self._threads = [threading.Thread(target=self._accept_clients)]
        self.stopped = threading.Event()
        self.requests = []
        self.port = self._listener.getsockname()[1]
        self.address = f"{scheme}://127.0.0.1:{self.port}"

    def __enter__(self):
        self._threads[0].start()
        return self

    def __exit__(self, *exception):
        self.stopped.set()
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def serve(self, client):
        request = self.receive_request(client)
        if request:
            client.sendall(self._reply(request) if callable(self._reply) else self._reply)

    def receive_request(self, client):
        request = client.recv(65536)
        if request:
            self.requests.append(request)
        return request

    def _accept_clients(self):
        while not self.stopped.is_set():
            with contextlib.suppress(TimeoutError):
                client, _ = self._listener.accept()
                thread = threading.Thread(target=self._serve_until_client_leaves, args=[client])
                thread.start()
                self._threads.append(thread)

    def _serve_until_client_leaves(self, client):
        client.settimeout(10)
        with contextlib.suppress(OSError, av.FFmpegError), client:
            if self._tls is None:
                self.serve(client)
            else:
                with self._tls.wrap_socket(client, server_side=True) as encrypted_client:
                    self.serve(encrypted_client)


class Camera(Server):
    """Sends MPEG-TS in real time.

    Args:
        script: For each connection in turn, the number of frames before it is closed, or "stall"
            for one that falls silent. Later connections play for ever.
        http: The bytes to send before the video, to serve HTTP instead of plain TCP. If they have
            a Content-Length, they are the entire reply.
    """

    def __init__(self, script=(), http=None, rate=RATE):
        super().__init__(scheme="http" if http else "tcp")
        self._script = list(script)
        self._http = http
        self._rate = rate

    def serve(self, client):
        if self._http:
            self.receive_request(client)
            client.sendall(self._http)
            if b"Content-Length" in self._http:
                return
        else:
            self.requests.append(b"")
        step = self._script.pop(0) if self._script else None
        frames = FRAMES_BEFORE_STALL if step == "stall" else step
        play(client.sendall, frames, self._rate, self.stopped.is_set)
        if step == "stall":
            self.stopped.wait()


class RtspCamera(Server):
    """An RTSP camera that sends H.264 only over UDP.

    Args:
        reply_to_tcp: What it does when asked for TCP: "udp" answers as if UDP had been asked for,
            and "refuse" answers with status 461.
    """

    SESSION_DESCRIPTION = (
        "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\n"
        "a=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1\r\na=control:track1\r\n"
    )

    def __init__(self, reply_to_tcp):
        super().__init__(scheme="rtsp")
        self._reply_to_tcp = reply_to_tcp

    def serve(self, client):
        udp_port = None
        while request := self.receive_request(client).decode():
            method = request.split()[0]
            status, headers, body = "200 OK", "Session: 1\r\n", ""
            if method == "DESCRIBE":
                body = self.SESSION_DESCRIPTION
                headers = f"Content-Type: application/sdp\r\nContent-Length: {len(body)}\r\n"
            elif method == "SETUP" and (ports := re.search(r"client_port=(\d+)-\d+", request)):
                udp_port = ports[1]
                headers += f"Transport: RTP/AVP;unicast;{ports[0]}\r\n"
            elif method == "SETUP" and self._reply_to_tcp == "udp":
                headers += "Transport: RTP/AVP;unicast\r\n"
            elif method == "SETUP":
                status = "461 Unsupported Transport"
            sequence = re.search(r"CSeq: \d+", request)[0]
            client.sendall(f"RTSP/1.0 {status}\r\n{sequence}\r\n{headers}\r\n{body}".encode())
            if method == "PLAY":
                with av.open(f"rtp://127.0.0.1:{udp_port}", "w", "rtp") as container:
                    encode_in_real_time(container, None, RATE, self.stopped.is_set)
                return
