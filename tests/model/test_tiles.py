import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from npyolox.model.tiles import Tiling
from PIL import Image, ImageDraw

from npyolox import Detector, InputError, box_iou, prepare
from npyolox.scenes import make_scene
from npyolox.testing import assert_detections_close


@pytest.fixture(scope="module", params=["fixed", "dynamic"])
def tiled(request, tmp_path_factory):
    if request.param == "fixed":
        return Detector("shapes", tile=True)
    prepare("shapes", path := tmp_path_factory.mktemp("tiles") / "m.onnx")
    return Detector(path, tile_size=384)


@given(
    st.tuples(*[st.integers(1, 9000)] * 2),
    st.integers(200, 2000),
    st.sampled_from([None, (416, 416), (192, 320)]),
)
def test_tiles_cover_the_photo_overlap_and_end_in_one(shape, size, fixed):
    tiling = Tiling.of(size, None, fixed or (416, 416), not fixed, 32)
    tiles = list(tiling.tiles(shape))
    assert tiles[-1][:4] == (0, 0, *shape[::-1])
    finest = [tile for tile in tiles if not tile.smallest]
    for length, spans in zip(
        shape[::-1], ({t[0:3:2] for t in finest}, {t[1:4:2] for t in finest}), strict=True
    ):
        starts, stops = np.array(sorted(spans)).T
        assert (starts[0], stops[-1]) == (0, length)
        assert (stops[:-1] - starts[1:] >= tiling.overlap - 1).all()
    assert all(max(tile.input_shape) <= size + 32 or fixed for tile in tiles)


def test_small_objects_are_found_once(tiled, shapes):
    scenes = [make_scene(seed, (200, 200), 3) for seed in range(48)]
    mosaic = np.vstack(
        [np.hstack([own.image for own in scenes[i : i + 8]]) for i in range(0, 48, 8)]
    )
    truth = np.vstack(
        [own.xyxy + np.tile(divmod(i, 8)[::-1], 2) * 200 for i, own in enumerate(scenes)]
    )

    def hits(found):
        return (box_iou(truth, found.xyxy) > 0.6).sum(1)

    found = tiled(mosaic)
    assert (hits(found) == 1).mean() > 0.85
    assert (hits(shapes(mosaic)) > 0).mean() < 0.5
    assert found.image_shape == (1200, 1600)
    assert (np.diff(found.confidence) <= 0).all()
    assert found.xyxy.min() >= 0
    assert (found.xyxy <= (1600, 1200) * 2).all()


@pytest.mark.parametrize("side", [60, 150, 300, 500, 900])
def test_an_object_across_seams_comes_out_once(tiled, side):
    for left, top in (230, 220), (333, 150), (480, 290):
        picture, box = (
            Image.new("RGB", (1600, 1200), (150, 150, 150)),
            (left, top, left + side, top + side),
        )
        ImageDraw.Draw(picture).ellipse(box, (215, 50, 45), (107, 25, 22), side // 100 + 1)
        found = tiled(picture)
        found = found[
            found.class_name == "red ellipse"
        ]  # a bit of its rim may look like a triangle
        assert found.summary() == "1 red ellipse"
        assert box_iou([box], found.xyxy) > 0.8


def test_a_small_photo_is_not_tiled_and_options_are_checked(shapes):
    small = make_scene(1, (200, 256)).image
    assert_detections_close(Detector("shapes", tile=True)(small), shapes(small))
    for options in {"tile_size": 8}, {"tile_overlap": 200}, {"tile_overlap": 0.2}:
        with pytest.raises(InputError, match=next(iter(options))):
            Detector("shapes", **options)


def test_the_command_suggests_it(cli):
    picture = Image.new("RGB", (4000, 600), (150, 150, 150))
    ImageDraw.Draw(picture).ellipse((900, 300, 925, 325), (215, 50, 45), (107, 25, 22))
    picture.save("a.png")
    run = cli("detect", "a.png", "-m", "shapes")
    assert "no detections" in run.out
    assert run.err.count("--tile") == 1
    run = cli("detect", "a.png", "-m", "shapes", "--tile", "--format", "jsonl")
    assert len(json.loads(run.out)["detections"]) == 1
    assert not run.err
    cli("detect", "a.png", "-m", "shapes", "--tile", "-o", "out")
    assert cli("detect", "a.png", "-m", "shapes", "-o", "out", "--resume").refused("tiles")
