"""Tests that frames of any colour space and bit depth are converted to the right 8-bit RGB."""

import json
from pathlib import Path

import av
import numpy as np
import pytest
from videos import make_even_sized_image, make_moving_frames, write_clip, write_scene_video

from npyolox.io.video import read_frames

IMAGE = make_even_sized_image()

# FFmpeg identifies colour matrices, primaries and transfer curves by the codes of ITU-T H.273.
MATRIX_YCGCO = 8
MATRIX_BT2020 = 9
PRIMARIES_BT2020 = 9
TRANSFER_LOGARITHMIC = 9
TRANSFER_PQ = 16
TRANSFER_HLG = 18

# This matrix, from ITU-R BT.2087, converts linear BT.709 RGB to linear BT.2020 RGB.
BT709_TO_BT2020 = np.array(
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
)
BT2020_LUMA_WEIGHTS = np.array([0.2627, 0.678, 0.0593])
SDR_GAMMA = 2.4
SDR_WHITE_NITS = 203  # ITU-R BT.2408 shows ordinary white at this brightness in an HDR video.


def encode_pq(nits):
    """Convert RGB brightness in nits to a signal from 0 to 1, by the PQ curve of ITU-R BT.2100."""
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def encode_hlg(nits):
    """Convert RGB brightness in nits to a signal from 0 to 1, by the HLG curve of ITU-R BT.2100."""
    display_light = nits / 1000  # The reference display peaks at 1000 nits.
    luminance = display_light @ BT2020_LUMA_WEIGHTS + 1e-9
    scene_light = display_light * luminance[..., None] ** (-1 / 6)
    dark_signal = np.sqrt(3 * scene_light)
    bright_signal = (
        0.17883277 * np.log(np.maximum(12 * scene_light - 0.28466892, 1e-9)) + 0.55991073
    )
    return np.where(scene_light <= 1 / 12, dark_signal, bright_signal)


def make_10_bit_frame(rgb_signal):
    """Return an ``[H, W, 3]`` signal from 0 to 1 as a PyAV frame in limited-range BT.2020 YCbCr."""
    red, _green, blue = np.moveaxis(rgb_signal, 2, 0)
    luma = rgb_signal @ BT2020_LUMA_WEIGHTS
    blue_chroma = (blue - luma) / 1.8814
    red_chroma = (red - luma) / 1.4746
    plane_values = [64 + 876 * luma, 512 + 896 * blue_chroma, 512 + 896 * red_chroma]

    height, width = luma.shape
    frame = av.VideoFrame(width, height, "yuv444p10le")
    for plane, values in zip(frame.planes, plane_values, strict=True):
        # FFmpeg pads each row to `line_size` bytes, and a value takes two bytes.
        padded_rows = np.zeros((height, plane.line_size // 2), "<u2")
        padded_rows[:, :width] = np.rint(values)
        plane.update(padded_rows.tobytes())
    return frame


def test_colours_are_converted_with_the_matrix_that_the_video_states(working_folder):
    red = np.full((64, 64, 3), (220, 40, 40), np.uint8)
    # `write_scene_video` encodes with the BT.709 matrix, whereas FFmpeg's default is BT.601.
    write_scene_video("a.mp4", times=[0, 40], codec="libx264", pixel_format="yuv420p", scenes=[red])
    np.testing.assert_allclose(next(read_frames("a.mp4")).pixels(), red, atol=4)


@pytest.mark.parametrize("white", [4095, 65535])
def test_16_bit_grey_equals_the_8_bit_original(working_folder, white):
    bright_image = IMAGE[..., 1]
    # The reader estimates the value of white from the pixels. It must keep the estimate from the
    # bright frame, so that the dark frame stays dark.
    dark_image = bright_image // 20
    originals = [bright_image, dark_image]
    frames = [
        av.VideoFrame.from_ndarray(np.rint(original / 255 * white).astype(np.uint16), "gray16le")
        for original in originals
    ]
    write_clip("a.mkv", frames, "ffv1", "gray16le")
    for frame, original in zip(read_frames("a.mkv"), originals, strict=True):
        np.testing.assert_array_equal(frame.pixels()[..., 0], original)


@pytest.mark.parametrize(
    ("encode_signal", "transfer"),
    [(encode_pq, TRANSFER_PQ), (encode_hlg, TRANSFER_HLG)],
    ids=["pq", "hlg"],
)
def test_hdr_is_close_to_the_sdr_original(working_folder, encode_signal, transfer):
    linear_rgb = (IMAGE / 255) ** SDR_GAMMA
    nits = linear_rgb @ BT709_TO_BT2020.T * SDR_WHITE_NITS
    hdr_frame = make_10_bit_frame(encode_signal(nits))
    tags = {"colorspace": MATRIX_BT2020, "color_primaries": PRIMARIES_BT2020, "color_trc": transfer}
    for name, value in tags.items():
        setattr(hdr_frame, name, value)
    write_clip("a.mkv", [hdr_frame], "ffv1", "yuv444p10le", **tags)

    (frame,) = read_frames("a.mkv")
    first_conversion = frame.pixels()
    second_conversion = frame.pixels()
    np.testing.assert_array_equal(first_conversion, second_conversion)
    errors = abs(frame.pixels().astype(int) - IMAGE)
    assert np.median(errors) <= 1
    assert errors.mean() < 6


def test_a_video_with_unusual_colour_tags_is_read_or_reported_without_stopping_detect(cli):
    write_clip("log.mp4", make_moving_frames(2), color_trc=TRANSFER_LOGARITHMIC)
    write_clip("ycgco.mp4", make_moving_frames(2), colorspace=MATRIX_YCGCO)
    run = cli("detect", "ycgco.mp4", "log.mp4", "-m", "shapes", "-o", "out", "--draw")

    lines = Path("out/detections.jsonl").read_text().splitlines()
    sources = [json.loads(line)["source"] for line in lines]
    assert sources.count("log.mp4") == 2
    # FFmpeg may be unable to convert YCgCo. In that case, the video must be reported by name.
    if sources.count("ycgco.mp4") != 2:
        assert "ycgco.mp4: FFmpeg cannot convert the video's colours" in run.err
