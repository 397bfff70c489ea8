"""Tests of how addresses are parsed and named, and that their secrets appear nowhere."""

import logging
import traceback
from pathlib import Path

import pytest
from cameras import ENDLESS_VIDEO_HEADER, Camera, Server, closed_port, http_reply

from npyolox import ImageError, InputError, load_image
from npyolox.errors import hide_credentials
from npyolox.io.sources import expand_source
from npyolox.io.streams import connection
from npyolox.io.streams.source import (
    MAX_OPEN_SOURCES,
    SourceKind,
    parse_argument,
    parse_source,
    read_sources_file,
)

SECRET = "hunter2"


def everything_in(error):
    """Return an error's traceback, and the errors chained to it even if Python would hide them."""
    text = "".join(traceback.format_exception(error))
    for linked_error in (error.__cause__, error.__context__):
        if linked_error is not None:
            text += everything_in(linked_error)
    return text


@pytest.mark.parametrize(
    ("address", "kind", "is_live"),
    [
        ("RTSP://camera/1", SourceKind.NETWORK, True),
        ("rtmps://camera/app/key", SourceKind.NETWORK, True),
        ("srt://camera:9000", SourceKind.NETWORK, True),
        ("udp://@:5000", SourceKind.NETWORK, True),
        ("tcp://[::1]:5000", SourceKind.NETWORK, True),
        ("https://camera/video", SourceKind.HTTP, None),
        ("camera:0", SourceKind.DEVICE, True),
        ("-", SourceKind.PIPE, False),
        ("clip.mp4", SourceKind.PATH, False),
        (r"C:\clips\a@b.mp4", SourceKind.PATH, False),
    ],
)
def test_the_address_says_what_is_live(address, kind, is_live):
    source = parse_source(address)
    assert (source.kind, source.is_live) == (kind, is_live)
    assert parse_source(address, live=True).is_live


def test_different_addresses_get_different_names():
    endings = ["/v?camera=1", "/v?camera=2", "/v?chID=1", "/v?chID=2", "/trackID=1", "/trackID=2"]
    names = {
        parse_source(f"rtsp://recorder{ending}").name for ending in [*endings, ":8554/v", "/v"]
    }
    assert len(names) == len(endings) + 2


def test_a_name_is_the_same_in_every_run_and_after_a_change_of_password():
    source = parse_source("rtsp://me:old@10.0.0.5:554/stream1")
    assert source.name == source.stem == "rtsp-10.0.0.5-554-61bb1cf6cf"
    assert parse_source("rtsp://me:new@10.0.0.5:554/stream1").name == source.name


@pytest.mark.parametrize(
    "address",
    [
        f"rtsp://me:{SECRET}@camera/a",
        f"rtsp://{SECRET}@camera/a",
        f"rtmp://camera/live/{SECRET}",
        f"http://camera/v?pwd=ab&{SECRET}",
        f"rtsp://camera/user=me_password={SECRET}_channel=1",
        f"rtsp://me:p@{SECRET}/x@camera/a",
        f"rtsp://{SECRET}:12?34@camera/a",
    ],
)
def test_a_source_shows_no_secret(address):
    source = parse_source(address)
    assert SECRET not in f"{source.name} {source.stem} {source!r}"


@pytest.mark.parametrize(
    ("address", "advice"),
    [
        (f"rtsp://me:{SECRET}#1@127.0.0.1/a", "%23"),
        (f"rtsp://me:{SECRET}?x@127.0.0.1/a", "%3F"),
        (f"rtsp://me:{SECRET}/x@127.0.0.1/a", "%2F"),
        (f"rtsp://me:[{SECRET}]@[127.0.0.1/a", "%5B"),
        (f"rtsp://127.0.0.1/{SECRET}\n", "line break"),
        (f"rtps://127.0.0.1/{SECRET}", "scheme must be"),
        (f"rtsp:/127.0.0.1/{SECRET}", "valid address"),
        (f" rtsp://127.0.0.1/{SECRET}", "valid address"),
        (f"me:pw@127.0.0.1/{SECRET}", "valid address"),
        (Path(f"rtsp://127.0.0.1/{SECRET}"), "as a string"),
        ({f"rtsp://127.0.0.1/{SECRET}": "door"}, "name must be"),
    ],
)
def test_a_bad_address_is_explained_without_being_quoted(address, advice, shapes_detector):
    with pytest.raises(InputError, match=advice) as raised:
        shapes_detector.stream(address)
    assert SECRET not in everything_in(raised.value)


def test_a_url_is_not_opened_or_quoted_where_only_files_are_read(shapes_detector):
    with Server(http_reply()) as server:
        url = server.address.replace("//", f"//me:{SECRET}@") + f"/{SECRET}.jpg"
        for read in (
            shapes_detector,
            expand_source,
            lambda path: list(shapes_detector.stream(iter([path]))),
        ):
            with pytest.raises(InputError, match="a URL is not opened here") as raised:
                read(url)
            assert SECRET not in everything_in(raised.value)
    assert server.requests == []


def test_a_secret_is_sent_but_appears_in_no_result_status_or_log(shapes_detector, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    statuses = []
    with Camera([3], http=ENDLESS_VIDEO_HEADER) as camera:
        address = camera.address.replace("//", f"//me:{SECRET}@") + f"/{SECRET}?pwd=ab&{SECRET}"
        with shapes_detector.stream(address, live=True, on_status=statuses.append) as stream:
            record = next(found.to_dict() for found in stream if len(statuses) >= 3)
    assert f"GET /{SECRET}?pwd=ab&{SECRET} ".encode() in camera.requests[0]
    messages = [str(status) for status in statuses]
    assert SECRET not in f"{record} {statuses} {messages} {caplog.text} {capfd.readouterr()}"


@pytest.mark.parametrize("scheme", ["rtsp", "rtsps", "rtmp", "http", "https"])
def test_a_failed_connection_shows_no_secret(scheme, shapes_detector):
    with closed_port() as port, pytest.raises(ImageError) as raised:
        address = f"{scheme}://me:{SECRET}@127.0.0.1:{port}/{SECRET}/{SECRET}"
        list(shapes_detector.stream(address, connect_timeout=0.2))
    assert SECRET not in everything_in(raised.value)


def test_an_unexpected_error_shows_no_secret(shapes_detector, monkeypatch):
    def fail_and_quote(av, url, insecure):
        raise KeyError(url)

    monkeypatch.setattr(connection, "open_network_stream", fail_and_quote)
    address = f"rtsp://127.0.0.1/{SECRET}"
    with pytest.raises(ImageError, match="unexpected KeyError in") as raised:
        list(shapes_detector.stream(address))
    assert SECRET not in everything_in(raised.value)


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
def test_any_other_message_that_quotes_an_address_hides_its_password(address, shown):
    assert hide_credentials(address) == shown


def test_an_argument_may_start_with_a_name(photos):
    Path("date=photos").mkdir()
    Path("date=photos/0.jpg").touch()
    assert parse_argument("door=rtsp://camera/v?a=b").name == "door"
    assert parse_argument("door=rtsp://camera/v?a=b").address == "rtsp://camera/v?a=b"
    assert parse_argument("first=photos/0.jpg").name == "first"
    for argument in ["rtsp://camera/v?a=b", "date=photos", "date=photos/*.jpg"]:
        assert parse_argument(argument).address == argument


@pytest.mark.parametrize("live", [False, True])
def test_a_named_source_that_is_no_file_is_reported_by_its_name(live, shapes_detector):
    with pytest.raises(ImageError, match=r"door.* neither a file nor a valid address") as raised:
        list(shapes_detector.stream({"door": f"camera/{SECRET}.mp4"}, live=live))
    assert SECRET not in everything_in(raised.value)


@pytest.mark.parametrize("pattern", ["day=*/*.jpg", "?ay=1/*.jpg", "*/12:00*@2x.jpg"])
def test_a_glob_that_resembles_a_name_or_an_address_still_matches(pattern, working_folder):
    Path("day=1").mkdir()
    Path("day=1/12:00@2x.jpg").touch()
    assert expand_source(parse_argument(pattern).address) == ["day=1/12:00@2x.jpg"]


def test_a_sources_file_is_read_as_an_editor_saves_it(working_folder):
    text = "\ufeff# Cameras\r\nfront door = rtsp://camera/1 \r\n\r\n  camera:0\r\n"
    Path("cameras.txt").write_bytes(text.encode())
    sources = read_sources_file("cameras.txt")
    assert [source.name for source in sources] == ["front door", "camera:0"]
    assert [source.address for source in sources] == ["rtsp://camera/1", "camera:0"]


@pytest.mark.parametrize(
    "line", [f'door="rtsp://camera/{SECRET}"', f"door=camera/{SECRET}", f"rtsp://me:{SECRET}#@c"]
)
def test_a_bad_line_of_a_sources_file_is_numbered_but_not_quoted(line, working_folder):
    Path("cameras.txt").write_text(f"camera:0\n{line}\n")
    with pytest.raises(InputError, match=r"cameras\.txt, line 2") as raised:
        read_sources_file("cameras.txt")
    assert SECRET not in everything_in(raised.value)


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ({"door": "camera:0", "Door": "camera:1"}, {}, "two sources are called"),
        (["camera:0", "camera:0"], {}, "two sources are called"),
        ({"a": "-", "b": "-"}, {}, "only once"),
        ({"../door": "camera:0"}, {}, "name must be"),
        ({None: "camera:0"}, {}, "name must be"),
        ({"door": 0}, {}, "must be a string"),
        ({"door": "."}, {}, "a folder cannot"),
        ([f"camera:{index}" for index in range(MAX_OPEN_SOURCES + 1)], {}, "at most"),
        (iter([]), {"live": True}, "need an address"),
        ("camera:0", {"scheduler": "unused"}, "cluster"),
        ("camera:0", {"duration": 0}, "duration must be"),
        ("camera:0", {"connect_timeout": float("nan")}, "connect_timeout must be"),
        ("camera:0", {"camera_rate": "30"}, "camera_rate must be"),
        ("camera:0", {"insecure": "false"}, "insecure must be"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(sources, options, message, shapes_detector):
    with pytest.raises(InputError, match=message):
        shapes_detector.stream(sources, **options)


def test_load_image_refuses_an_address_without_quoting_it():
    address = "http://me:secret@127.0.0.1:9/token/a.jpg"
    with pytest.raises(ImageError, match="a URL is not opened here") as raised:
        load_image(address)
    assert "token" not in str(raised.value)
    assert raised.value.__context__ is None
