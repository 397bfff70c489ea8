"""Tests of what is particular to MJPEG, snapshots, RTSP, RTMP, logins and TLS."""

import base64
import hashlib
import io
import itertools
import re
import shutil
import socket

import certifi
import pytest
from cameras import (
    SCENE,
    RtspCamera,
    Server,
    http_reply,
    number_of,
    numbered_frame,
    write_certificate,
)
from PIL import Image

from npyolox import ImageError
from npyolox.io.streams import network
from npyolox.io.streams.tls import ca_file

RTSP_UNAUTHORISED = b"RTSP/1.0 401 Unauthorized\r\nCSeq: 1\r\n\r\n"


def jpeg_of(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    return file.getvalue()


def first_results(detector, address, count, **options):
    with detector.stream(address, pixels=True, on_status=lambda _: None, **options) as stream:
        return list(itertools.islice(stream, count))


@pytest.mark.parametrize(
    ("first_part_start", "content_type"),
    [
        (
            b"--frame\r\nContent-Type: image/jpeg\r\n\r\n",
            "multipart/x-mixed-replace;boundary=frame",
        ),
        (b"--frame\r\nContent-Type: image/jpeg\r\n\r\n", "application/octet-stream"),
        (b"Content-Type: image/jpeg\r\n\r\n", "multipart/x-mixed-replace;boundary=frame"),
        (b"", "multipart/x-mixed-replace;boundary=frame"),
    ],
    ids=["standard", "no multipart type", "no first boundary", "no first headers"],
)
def test_multipart_mjpeg_is_live(first_part_start, content_type, shapes_detector):
    separator = b"\r\n--frame\r\nContent-Type: image/jpeg\r\n\r\n"
    body = first_part_start + separator.join(jpeg_of(numbered_frame(n)) for n in range(3))
    with Server(http_reply(body, with_length=False, Content_Type=content_type)) as server:
        results = first_results(shapes_detector, server.address, 5, drop=False)
    assert [number_of(found.pixels) for found in results] == [0, 1, 2, 0, 1]
    assert [found.frame for found in results] == [0, 1, 2, 3, 4]


def test_a_live_snapshot_address_is_polled_and_outlives_a_damaged_photo(shapes_detector):
    def reply_with_snapshot(request):
        number = len(server.requests)
        photo = jpeg_of(numbered_frame(number))
        return http_reply(photo[:100] if number == 3 else photo, Content_Type="image/jpeg")

    with Server(reply_with_snapshot) as server:
        options = {"live": True, "drop": False, "camera_rate": 50}
        results = first_results(shapes_detector, server.address, 4, **options)
    assert [number_of(found.pixels) for found in results] == [1, 2, 4, 5]
    assert all(found.time for found in results)


@pytest.mark.parametrize("reply_to_tcp", ["udp", "refuse"])
def test_rtsp_falls_back_to_udp(reply_to_tcp, shapes_detector):
    with RtspCamera(reply_to_tcp) as camera:
        (found,) = first_results(shapes_detector, camera.address, 1)
    assert found.image_shape == SCENE.shape[:2]
    setups = [request for request in camera.requests if request.startswith(b"SETUP")]
    assert [b"RTP/AVP/TCP" in setup for setup in setups] == [True, False]


@pytest.mark.parametrize(
    ("scheme", "reply", "cause"),
    [
        ("rtsp", RTSP_UNAUTHORISED, "check the user name and the password"),
        ("rtsp", b"RTSP/1.0 404 Not Found\r\nCSeq: 1\r\n\r\n", "check the path"),
        ("rtmp", b"", "check the password"),
        ("http", http_reply(status="403 Forbidden"), "check the user name and the password"),
        ("http", http_reply(status="404 Not Found"), "check the path"),
        ("http", http_reply(b"<html>Welcome to the camera</html>"), "web pages"),
        ("http", b"RTSP/1.0 400 Bad Request\r\n\r\n", "does not reply in HTTP"),
    ],
)
def test_a_mistake_fails_after_one_attempt_with_its_fix(scheme, reply, cause, shapes_detector):
    with Server(reply, scheme) as server, pytest.raises(ImageError, match=cause):
        list(shapes_detector.stream(f"{server.address}/app/stream"))
    assert len(server.requests) == 1


def test_an_unknown_host_is_named_as_the_cause(shapes_detector, monkeypatch):
    def fail_to_resolve(*arguments):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail_to_resolve)
    with pytest.raises(ImageError, match="the host name is not known"):
        list(shapes_detector.stream("rtsp://localhost/a", connect_timeout=0.5))


def has_basic_login(request):
    return b"Basic " + base64.b64encode(b"me:pass#word") in request


def has_digest_login(request, algorithm="md5"):
    def digest(text):
        return hashlib.new(algorithm, text.encode()).hexdigest()

    expected = digest(f"{digest('me:camera:pass#word')}:abc:{digest('GET:/photo')}")
    return f'response="{expected}"'.encode() in request


@pytest.mark.parametrize(
    ("challenge", "has_login"),
    [
        ('Basic realm="camera"', has_basic_login),
        ('Digest realm="camera", nonce="abc"', has_digest_login),
        (
            'Digest realm="camera", nonce="abc", algorithm=SHA-256',
            lambda request: has_digest_login(request, "sha256"),
        ),
    ],
)
def test_an_http_login_is_tried_only_once(challenge, has_login, shapes_detector):
    def reply(request):
        if has_login(request):
            return http_reply(jpeg_of(SCENE))
        return http_reply(status="401 Unauthorized", WWW_Authenticate=challenge)

    with Server(reply) as server:
        address = server.address.replace("//", "//me:pass%23word@") + "/photo"
        assert len(list(shapes_detector.stream(address))) == 1
        server.requests.clear()
        with pytest.raises(ImageError, match="refused the login"):
            list(shapes_detector.stream(address.replace("pass", "wrong"), connect_timeout=None))
    assert sum(b"Authorization" in request for request in server.requests) == 1


def test_a_login_does_not_follow_a_redirect_to_another_server(shapes_detector):
    challenge = http_reply(status="401 Unauthorized", WWW_Authenticate='Basic realm="camera"')

    def redirect_after_login(request):
        if not has_basic_login(request):
            return challenge
        return http_reply(status="302 Found", Location=other_server.address)

    with (
        Server(challenge) as other_server,
        Server(redirect_after_login) as server,
        pytest.raises(ImageError, match="refused the login"),
    ):
        list(shapes_detector.stream(server.address.replace("//", "//me:pass%23word@")))
    assert [b"Authorization" in request for request in other_server.requests] == [False]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if shutil.which("openssl") is None:
        pytest.skip("the openssl program is needed to make a certificate")
    return write_certificate(tmp_path_factory.mktemp("tls"))


@pytest.mark.parametrize("scheme", ["https", "rtsps", "rtmps"])
@pytest.mark.parametrize(
    ("host", "is_trusted", "insecure", "refusal"),
    [
        ("localhost", True, False, None),
        ("localhost", False, False, "self.signed"),
        ("127.0.0.1", True, False, "mismatch"),
        ("127.0.0.1", False, True, None),
    ],
)
def test_nothing_is_sent_before_the_certificate_is_verified(
    scheme, host, is_trusted, insecure, refusal, certificate, shapes_detector, monkeypatch
):
    certificate_path, server_context = certificate
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path) if is_trusted else "")
    reply = RTSP_UNAUTHORISED if scheme == "rtsps" else http_reply(status="401 Unauthorized")
    with Server(reply, tls=server_context) as server, pytest.raises(ImageError) as raised:
        address = f"{scheme}://{host}:{server.port}/app/token"
        list(shapes_detector.stream(address, insecure=insecure))
    if refusal:
        assert re.search(f"{refusal}.*--insecure", str(raised.value))
        assert server.requests == []
    else:
        assert "password" in str(raised.value)
        assert server.requests != []


@pytest.mark.parametrize("scheme", ["rtsps", "rtmps"])
def test_ffmpeg_also_verifies_its_own_connection(scheme, certificate, shapes_detector, monkeypatch):
    certificate_path, server_context = certificate
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
    monkeypatch.setattr(network, "check_certificate", lambda host, port: None)
    with Server(scheme=scheme, tls=server_context) as server, pytest.raises(ImageError):
        list(shapes_detector.stream(f"{server.address}/app/token", connect_timeout=0.3))
    assert server.requests == []


def test_the_default_authorities_are_those_of_certifi(monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    assert ca_file() == certifi.where()


def test_a_missing_file_of_authorities_is_named(shapes_detector, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
    with Server(scheme="https") as server, pytest.raises(ImageError, match=r"missing\.pem"):
        list(shapes_detector.stream(server.address))
