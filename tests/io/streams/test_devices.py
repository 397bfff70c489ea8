"""Tests of camera devices. Nearly all replace FFmpeg's drivers by a mock, and need no camera."""

import errno
import itertools
import sys
import threading
from types import SimpleNamespace

import av
import pytest
from cameras import numbered_frame
from videos import write_clip

from npyolox import ImageError
from npyolox.io.streams import decoding, devices

AVFMT_FLAG_NONBLOCK = 4
WINDOWS_DEVICES = [
    av.device.DeviceInfo("@device_cm_1", "Microphone", False, ["audio"]),
    av.device.DeviceInfo("@device_pnp_1", "USB Camera", False, ["video"]),
    av.device.DeviceInfo("@device_pnp_2", "Rear Camera", False, ["video"]),
]


class MockDevice:
    """A container that reports EAGAIN before each frame of a clip, and then stalls."""

    def __init__(self, clip, when_stalled):
        self._clip = clip
        self._packets = (packet for packet in clip.demux() if packet.size > 0)
        self._when_stalled = when_stalled

    def demux(self):
        packet = next(self._packets, None)
        if packet is None:
            self._when_stalled()
        else:
            yield packet
        raise av.error.BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")

    def __getattr__(self, name):
        return getattr(self._clip, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._clip.close()


@pytest.fixture
def driver(working_folder, monkeypatch):
    """Replace the camera drivers, and return a record of how they were called."""
    write_clip("a.mkv", [numbered_frame(number) for number in range(10)], options={"bf": "0"})
    driver = SimpleNamespace(calls=[], when_stalled=lambda: None, error=None)
    open_file = av.open

    def open_device(device, format, container_options, **arguments):
        driver.calls.append((format, device, container_options))
        if driver.error:
            raise driver.error
        # FFmpeg really parses the flags, so this checks that it understands their spelling.
        clip = open_file("a.mkv", container_options={"fflags": container_options["fflags"]})
        driver.flags = clip.flags
        return MockDevice(clip, driver.when_stalled)

    monkeypatch.setattr(av, "open", open_device)
    monkeypatch.setattr(av, "enumerate_input_devices", lambda driver_name: WINDOWS_DEVICES)
    monkeypatch.setattr(devices, "sys", SimpleNamespace(platform="linux"))
    return driver


@pytest.mark.parametrize(
    ("platform", "address", "driver_name", "device", "default_rate"),
    [
        ("linux", "camera:2", "v4l2", "/dev/video2", None),
        ("linux", "/dev/v4l/by-id/usb-camera", "v4l2", "/dev/v4l/by-id/usb-camera", None),
        ("win32", "camera:0", "dshow", "video=@device_pnp_1", None),
        ("win32", "camera:Rear Camera", "dshow", "video=@device_pnp_2", None),
        ("darwin", "camera:0", "avfoundation", "0:none", "30.0"),
    ],
)
def test_a_camera_opens_with_its_systems_driver_and_stays_open_between_frames(
    platform, address, driver_name, device, default_rate, driver, shapes_detector
):
    devices.sys.platform = platform
    with shapes_detector.stream(address, drop=False) as stream:
        assert [found.frame for found in itertools.islice(stream, 10)] == list(range(10))
    ((used_driver, used_device, options),) = driver.calls
    assert (used_driver, used_device) == (driver_name, device)
    assert options.get("framerate") == default_rate
    assert driver.flags & AVFMT_FLAG_NONBLOCK


@pytest.mark.skipif(sys.platform != "linux", reason="V4L2 exists only on Linux")
def test_the_real_linux_driver_is_reached(shapes_detector):
    with pytest.raises(ImageError, match="no such camera"):
        list(shapes_detector.stream("camera:9999", camera_size=(480, 640), camera_rate=15))


def test_the_size_and_rate_reach_the_driver(driver, shapes_detector):
    with shapes_detector.stream("camera:0", camera_size=(720, 1280), camera_rate=15) as stream:
        next(stream)
    _, _, options = driver.calls[0]
    assert (options["video_size"], options["framerate"]) == ("1280x720", "15.0")


def test_a_missing_camera_on_windows_gets_a_list_of_cameras(driver, shapes_detector):
    devices.sys.platform = "win32"
    with pytest.raises(ImageError, match=r"has camera:0 \(USB Camera\), camera:1 \(Rear Camera\)"):
        list(shapes_detector.stream("camera:2"))


@pytest.mark.parametrize(
    ("code", "fix"),
    [
        (errno.ENOENT, "plugged in"),
        (errno.EACCES, "group 'video'"),
        (errno.EBUSY, "close that program"),
        (errno.EIO, "--camera-rate"),
    ],
)
def test_an_error_of_the_driver_gets_a_fix(code, fix, driver, shapes_detector):
    driver.error = av.error.OSError(code, "an error")
    with pytest.raises(ImageError, match=f"camera:0: .*{fix}"):
        list(shapes_detector.stream("camera:0"))


def test_a_stalled_camera_is_opened_again(driver, shapes_detector, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_SILENCE", 0.2)
    statuses = []
    with shapes_detector.stream("camera:0", drop=False, on_status=statuses.append) as stream:
        assert [found.frame for found in itertools.islice(stream, 12)] == list(range(12))
    assert [status.event for status in statuses] == ["connected", "lost", "recovered"]


def test_the_duration_ends_a_stream_whose_driver_is_blocked(driver, shapes_detector):
    unblocked = threading.Event()
    driver.when_stalled = unblocked.wait
    try:
        assert list(shapes_detector.stream("camera:0", duration=0.3))
    finally:
        unblocked.set()
