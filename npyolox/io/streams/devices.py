"""This module opens a camera that is attached to this computer, with FFmpeg's driver for it.

The user names a camera as ``camera:0``, as ``camera:NAME``, or on Linux by its path. The rules for
each driver follow FFmpeg's ``libavdevice``: ``v4l2.c``, ``dshow.c`` and ``avfoundation.m``.
"""

from __future__ import annotations

import errno
import sys
from typing import Any

from npyolox.io.streams.failures import Retry, SourceFailure, silence_failure
from npyolox.io.streams.network import QUICK_START_OPTIONS
from npyolox.io.streams.options import MAX_SILENCE, ReadOptions
from npyolox.io.streams.source import CAMERA_PREFIX
from npyolox.io.video import open_input

# This sets AVFMT_FLAG_NONBLOCK, which has a number but no name among FFmpeg's options. Without it,
# V4L2 and DirectShow wait for ever for a camera that has stalled. With it, they report EAGAIN
# between frames, as AVFoundation always does.
_NON_BLOCKING_OPTIONS = {"fflags": "+4"}

# AVFoundation accepts only a rate that the camera lists. FFmpeg's default of 29.97 does not match a
# camera that lists 30, which is the usual rate.
_DEFAULT_MACOS_RATE = 30.0


def open_device(av: Any, address: str, options: ReadOptions) -> Any:
    """Return a PyAV container for a camera, or raise `SourceFailure`."""
    camera = address.removeprefix(CAMERA_PREFIX)
    rate = options.camera_rate
    try:
        if sys.platform == "win32":
            driver, device = "dshow", f"video={_find_directshow_name(av, camera)}"
        elif sys.platform == "darwin":
            driver, device = "avfoundation", f"{camera}:none"  # "none" selects no microphone.
            rate = rate or _DEFAULT_MACOS_RATE
        else:
            driver, device = "v4l2", f"/dev/video{camera}" if camera.isdecimal() else camera

        driver_options = {**QUICK_START_OPTIONS, **_NON_BLOCKING_OPTIONS}
        if options.camera_size:
            height, width = options.camera_size
            driver_options["video_size"] = f"{width}x{height}"
        if rate:
            driver_options["framerate"] = str(rate)
        return open_input(
            av, device, "file", options=driver_options, format=driver, timeout=MAX_SILENCE
        )
    except av.FFmpegError as error:
        raise describe_device_error(av, error) from None


def _find_directshow_name(av: Any, camera: str) -> str:
    """Return the unique name of the camera with this index or name. DirectShow has no indices."""
    devices = av.enumerate_input_devices("dshow")
    cameras = [device for device in devices if "video" in device.media_types]
    for index, device in enumerate(cameras):
        if camera in (str(index), device.description, device.name):
            return str(device.name)
    choices = [f"camera:{index} ({device.description})" for index, device in enumerate(cameras)]
    raise SourceFailure(
        f"there is no such camera; this computer has {', '.join(choices) or 'none'}",
        Retry.AT_START_IF_NO_TIMEOUT,
    )


def describe_device_error(av: Any, error: Any) -> SourceFailure:
    """Return the cause and the fix for a PyAV error of a camera driver."""
    if isinstance(error, av.error.ExitError):  # PyAV has interrupted FFmpeg after the timeout.
        return silence_failure()
    if error.errno in (errno.ENOENT, errno.ENODEV, errno.ENXIO):
        cause = "there is no such camera; check its number, and that it is plugged in"
    elif error.errno in (errno.EACCES, errno.EPERM):
        cause = "permission to use the camera was denied; on Linux, join the group 'video'"
    elif error.errno == errno.EBUSY:
        cause = "another program is using the camera; close that program"
    else:
        # DirectShow and AVFoundation report nearly every problem as "Input/output error".
        cause = (
            f"the camera does not work with these settings ({error.strerror}); check that it "
            "exists, that this program may use it, and that it supports the --camera-size and "
            "--camera-rate (camera_size, camera_rate)"
        )
    return SourceFailure(cause, Retry.AT_START_IF_NO_TIMEOUT)
