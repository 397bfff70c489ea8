import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from npyolox import Detector, ImageError, InputError, load_image
from npyolox.io.names import read_name_lists
from npyolox.photos import files as photo_files
from npyolox.photos import images
from npyolox.scenes import make_scene
from npyolox.testing import assert_detections_close

PIXELS = make_scene(1, (48, 80)).image
GREY = PIXELS[..., 1]


def saved(picture, kind, **options):
    picture = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    picture.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def png_header(width, height, bits=8, colours=2, rows=None):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    size = struct.pack(">IIBBBBB", width, height, bits, colours, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR" + size)
        + chunk(b"IDAT" + (zlib.compress(rows) if rows else b""))
    )


@pytest.fixture(params=["whole", "in bands"])
def banding(request, monkeypatch):
    if request.param == "in bands":
        monkeypatch.setattr(images, "_BAND_PIXELS", 500)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_come_upright(kind, orientation, here):
    (exif := Image.Exif())[0x0112] = orientation
    undo = {
        2: "FLIP_LEFT_RIGHT",
        3: "ROTATE_180",
        4: "FLIP_TOP_BOTTOM",
        5: "TRANSPOSE",
        6: "ROTATE_90",
        7: "TRANSVERSE",
        8: "ROTATE_270",
    }
    stored = Image.fromarray(PIXELS)
    stored = stored.transpose(Image.Transpose[undo[orientation]]) if orientation > 1 else stored
    Path("a").write_bytes(
        data := saved(stored, kind, exif=exif, **({} if kind == "TIFF" else {"quality": 95}))
    )
    for image in data, "a", Image.open("a"), ImageOps.exif_transpose(Image.open("a")):
        assert abs(load_image(image).astype(int) - PIXELS).mean() < 6


@pytest.mark.parametrize(
    ("kind", "deep"),
    [
        ("PNG", GREY.astype("u2") * 257),
        ("TIFF", GREY.astype("u2") * 257),
        ("TIFF", (GREY.astype("u2") * 257).astype(">u2")),
        ("PNG", np.rint(GREY / 255 * 4095).astype("u2")),
        ("TIFF", GREY.astype("i4")),
        ("TIFF", GREY / np.float32(255)),
        ("TIFF", GREY.astype("f4")),
        ("PNG", GREY),
    ],
)
def test_deep_grey_equals_its_8_bit_twin(kind, deep, banding):
    np.testing.assert_array_equal(load_image(saved(deep, kind)), np.dstack([GREY] * 3))


def test_transparency_lies_over_white(banding):
    rgba = np.uint8([[[10, 20, 30, 0], [10, 20, 30, 255], [0, 100, 255, 128]]]).repeat(200, 0)
    for image in rgba, saved(rgba, "PNG"):
        assert load_image(image)[-1].tolist() == [[255, 255, 255], [10, 20, 30], [127, 177, 255]]
    assert load_image(saved(rgba[..., [0, 3]], "PNG"))[-1, :, 2].tolist() == [255, 10, 127]
    palette = Image.fromarray(np.uint8([[0, 1]] * 300)).convert("P")
    palette.putpalette([200, 0, 0, 0, 0, 200])
    for kind in "PNG", "GIF":
        assert load_image(saved(palette, kind, transparency=0))[-1].tolist() == [
            [255] * 3,
            [0, 0, 200],
        ]


@pytest.mark.parametrize(
    ("name", "mode", "kind", "options"),
    [
        ("a.jpg", "CMYK", "JPEG", {"quality": 95}),
        ("a.JPG", "RGB", "JPEG", {"progressive": True, "quality": 95}),
        ("a.webp", "RGB", "WEBP", {"lossless": True}),
        ("a.avif", "RGB", "AVIF", {"quality": 95}),
        ("a.bmp", "RGB", "BMP", {}),
        ("really-png.jpg", "RGB", "PNG", {}),
    ],
)
def test_formats_equal_the_plain_twin(name, mode, kind, options, here):
    Path(name).write_bytes(saved(Image.fromarray(PIXELS).convert(mode), kind, **options))
    assert abs(load_image(name).astype(int) - PIXELS).mean() < 6


@pytest.mark.parametrize("recipe", ["megvii", "centered"])
@pytest.mark.parametrize("shape", [(1, 5000), (5000, 1), (1, 1)])
def test_slivers_run(shape, recipe):
    assert Detector("shapes", recipe=recipe)(np.zeros((*shape, 3), np.uint8)).image_shape == shape


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (saved(PIXELS, "JPEG")[:-300], "truncated"),
        (saved(PIXELS, "PNG")[:-300], "truncated"),
        (b"", "empty"),
        (b"hello", "not an image"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "damaged"),
        (saved(PIXELS, "JPEG", progressive=True)[:-40], "truncated"),
        (saved(PIXELS, "JPEG")[:-8], "truncated"),
        (
            saved(PIXELS, "PNG", compress_level=0)[:-200]
            + bytes(100)
            + saved(PIXELS, "PNG", compress_level=0)[-100:],
            "checksum",
        ),
        (png_header(100_000, 100_000), "100000x100000 is over the limit of 300 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(content, words, here):
    Path("bad.jpg").write_bytes(content)
    with pytest.raises(ImageError, match=rf"bad\.jpg: .*{words}"):
        load_image("bad.jpg")


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_works_and_leaves_pillows_limit_alone(shapes, scene):
    limit = Image.MAX_IMAGE_PIXELS
    data = saved(
        Image.fromarray(scene.image).resize((16320, 12240), Image.Resampling.NEAREST), "JPEG"
    )
    assert sorted(shapes(data).class_id) == sorted(scene.class_id)
    assert limit == Image.MAX_IMAGE_PIXELS


def test_arrays(shapes, scene):
    grey = scene.image[..., 1]
    expected = shapes(np.dstack([grey] * 3)).xyxy
    for same in grey, grey[..., None], np.dstack([grey] * 3 + [np.full_like(grey, 255)]):
        np.testing.assert_array_equal(shapes(same).xyxy, expected)
    for bad, words in (
        (PIXELS / 255, "float64"),
        (PIXELS.astype("u2"), "uint16"),
        (PIXELS.transpose(2, 0, 1), "CHW"),
        (PIXELS[:0], "empty"),
        (PIXELS[None], r"\[1, 48, 80, 3\]"),
    ):
        with pytest.raises(ImageError, match=words):
            shapes(bad)


@pytest.mark.parametrize(
    "text", ["a b\n猫\n", "\ufeffa b\r\n猫\r\n\r\n\r\n", "\n a b \n\n猫", "a b\r猫\r"]
)
def test_class_names_as_people_save_them(text, here):
    Path("names.txt").write_bytes(text.encode())
    assert read_name_lists("names.txt") == [("a b", "猫")]
    with pytest.raises(InputError, match="2 class names for a model with 9 classes"):
        Detector("shapes", names="names.txt")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "gbk"])
def test_class_names_in_another_encoding_are_refused(encoding, here):
    Path("names.txt").write_bytes("cat\n狗\n".encode(encoding))
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_name_lists("names.txt")


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"garbage here", b"II*\0\xff\xff\xff\x7f", b"MM\0*"])
def test_unreadable_exif_is_orientation_1(kind, exif):
    np.testing.assert_array_equal(
        load_image(saved(PIXELS, kind, exif=b"Exif\0\0" + exif)), load_image(saved(PIXELS, kind))
    )


@pytest.mark.parametrize(
    ("kind", "options", "marker"),
    [("JPEG", {}, 2), ("JPEG", {"progressive": True}, 2), ("JPEG", {}, 1), ("PNG", {}, 12)],
)
def test_a_missing_end_marker_costs_nothing(kind, options, marker):
    for seed in range(5):
        data = saved(make_scene(seed, (48, 80)).image, kind, **options)
        np.testing.assert_array_equal(load_image(data[:-marker]), load_image(data))


@pytest.mark.parametrize(
    ("deep", "hot"), [(np.rint(GREY / 255 * 4095).astype("u2"), 4096), (GREY / np.float32(255), 2)]
)
def test_one_hot_pixel_changes_no_other(deep, hot):
    deep = deep.copy()
    deep[0, 0] = hot
    np.testing.assert_array_equal(load_image(saved(deep, "TIFF"))[1:, :, 0], GREY[1:])


@pytest.mark.parametrize("white", [1023, 4095, 65535])
@pytest.mark.parametrize("alpha", [False, True])
@pytest.mark.parametrize(
    ("suffix", "options"), [(".png", []), (".tif", []), (".tif", [cv2.IMWRITE_TIFF_COMPRESSION, 1])]
)
def test_deep_colour_equals_its_8_bit_twin(suffix, options, alpha, white):
    deep = np.rint(PIXELS[..., ::-1] / 255 * white).astype("u2")
    if alpha:
        deep = np.dstack([deep, np.full(GREY.shape, 65535, "u2")])
    np.testing.assert_array_equal(
        load_image(cv2.imencode(suffix, deep, options)[1].tobytes()), PIXELS
    )


def test_12_bit_grey_with_alpha():
    deep = np.dstack([np.rint(GREY / 255 * 4095), np.full(GREY.shape, 4095)]).astype(">u2")
    data = png_header(80, 48, 16, 4, b"".join(b"\0" + row.tobytes() for row in deep))
    np.testing.assert_array_equal(load_image(data)[..., 2], GREY)


def test_a_pil_image_is_never_rotated_twice():
    (exif := Image.Exif())[0x0112] = 6
    data = saved(np.rot90(PIXELS), "PNG", exif=exif)
    by_hand = Image.open(io.BytesIO(data)).rotate(-90, expand=True)
    assert by_hand.getexif()[0x0112] == 6
    np.testing.assert_array_equal(load_image(by_hand), PIXELS)
    np.testing.assert_array_equal(load_image(by_hand.crop((0, 0, 20, 10))), PIXELS[:10, :20])


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic(orientation, monkeypatch):
    stored = Image.fromarray(np.rot90(PIXELS, orientation // 6))
    (exif := Image.Exif())[0x0112] = orientation
    pillow_heif.encode(
        "RGB", stored.size, stored.tobytes(), file := io.BytesIO(), quality=95, exif=exif.tobytes()
    )
    assert abs(load_image(file.getvalue()).astype(int) - PIXELS).mean() < 6
    assert "HEIF" not in Image.OPEN  # the host's Pillow is as it was
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match="'heic' extra"):
        load_image(file.getvalue())


def test_an_applications_pixel_limit_holds(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(ImageError, match="MAX_IMAGE_PIXELS"):
        load_image(saved(PIXELS, "PNG"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "JPEG", "BMP"])
def test_pillows_own_limit_is_passed_without_being_lifted(kind, monkeypatch):
    class Fixed(type(Image)):
        def __setattr__(self, name, value):
            assert name != "MAX_IMAGE_PIXELS"
            super().__setattr__(name, value)

    data = saved(PIXELS, kind, compression="tiff_lzw")
    monkeypatch.setattr(photo_files, "_PILLOWS_OWN_LIMIT", 1000)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    Image.__class__ = Fixed
    try:
        assert load_image(data).shape == PIXELS.shape
    finally:
        Image.__class__ = Fixed.__base__


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("megabytes", [200, 500])
def test_out_of_memory_is_called_so(here, progressive, megabytes):
    Image.new("RGB", (12_000, 9_000)).save("big.jpg", progressive=progressive)
    script = (
        "import resource, npyolox.photos.images as images\n"
        "used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()\n"
        f"resource.setrlimit(resource.RLIMIT_AS, (used + {megabytes} * 10**6,) * 2)\n"
        "images.load_image('big.jpg')"
    )
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "ImageError: big.jpg: out of memory" in error


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_reduced_decode_gives_boxes_in_the_full_photo(shapes, scene, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    large = np.asarray(Image.fromarray(scene.image).resize((2563, 1921)))
    data = saved(np.rot90(large, orientation // 6), "JPEG", exif=exif)
    np.testing.assert_array_equal(
        load_image(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    )
    detector, seen = Detector("shapes", recipe="megvii,decode=reduced"), {}
    found = detector(data, tap=seen.setdefault)
    assert (seen["image"].shape[:2], found.image_shape) == ((241, 321), (1921, 2563))
    assert_detections_close(found, shapes(data), box_tol=20, score_tol=0.1)
    ((shape, streamed),) = detector.stream(data, then=lambda pixels, own: (pixels.shape, own))
    assert shape == large.shape
    assert all(shapes.stream(data, then=lambda pixels, _: 4 not in map(abs, pixels.strides)))
    assert_detections_close(shapes(data), shapes(load_image(data)), box_tol=0, score_tol=0)
    assert_detections_close(streamed, found)
