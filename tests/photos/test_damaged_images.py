"""Tests that a damaged image file is refused if its pixels are affected, and otherwise is read.

`PIXELS` is a small generated RGB image, and `encode_image` returns the bytes of an image file.
"""

from pathlib import Path

import numpy as np
import pytest
from image_files import PIXELS, build_png, encode_image

from npyolox import ImageError, load_image
from npyolox.scenes import make_scene


def make_png_with_erased_pixels():
    """Return a PNG with 100 zeroed bytes of pixel data. Only the checksum shows the damage."""
    # Without compression, the zeros are read as valid black pixels.
    content = encode_image(PIXELS, "PNG", compress_level=0)
    return content[:-200] + bytes(100) + content[-100:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(encode_image(PIXELS, "JPEG")[:-300], "truncated", id="truncated JPEG"),
        pytest.param(encode_image(PIXELS, "JPEG")[:-8], "truncated", id="barely truncated JPEG"),
        pytest.param(
            encode_image(PIXELS, "JPEG", progressive=True)[:-40],
            "truncated",
            id="truncated progressive JPEG",
        ),
        pytest.param(encode_image(PIXELS, "PNG")[:-300], "truncated", id="truncated PNG"),
        pytest.param(make_png_with_erased_pixels(), "checksum", id="PNG with erased pixels"),
        pytest.param(b"", "empty", id="empty file"),
        pytest.param(b"hello", "not an image", id="text"),
        pytest.param(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "damaged", id="HEIC signature only"),
        pytest.param(
            build_png(100_000, 100_000),
            "100000x100000 is over the limit of 300 megapixels",
            id="too many pixels",
        ),
    ],
)
def test_the_error_for_a_bad_file_gives_its_name_and_the_cause(content, cause, working_folder):
    Path("bad.jpg").write_bytes(content)  # The content decides the format, whatever the suffix.
    with pytest.raises(ImageError, match=rf"bad\.jpg: .*{cause}"):
        load_image("bad.jpg")


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "damaged_exif",
    [
        pytest.param(b"garbage here", id="no header"),
        pytest.param(b"II*\0\xff\xff\xff\x7f", id="header that points past the end"),
        pytest.param(b"MM\0*", id="truncated header"),
    ],
)
def test_unreadable_exif_data_is_ignored(file_format, damaged_exif):
    with_damaged_exif = encode_image(PIXELS, file_format, exif=b"Exif\0\0" + damaged_exif)
    without_exif = encode_image(PIXELS, file_format)
    np.testing.assert_array_equal(load_image(with_damaged_exif), load_image(without_exif))


# The end marker has 2 bytes in a JPEG, and 12 bytes in a PNG. One case removes only half a marker.
@pytest.mark.parametrize(
    ("file_format", "save_options", "removed_byte_count"),
    [("JPEG", {}, 2), ("JPEG", {"progressive": True}, 2), ("JPEG", {}, 1), ("PNG", {}, 12)],
)
def test_a_file_that_lacks_only_its_end_marker_is_read(
    file_format, save_options, removed_byte_count
):
    for seed in range(5):
        content = encode_image(make_scene(seed, (48, 80)).image, file_format, **save_options)
        np.testing.assert_array_equal(
            load_image(content[:-removed_byte_count]), load_image(content)
        )
