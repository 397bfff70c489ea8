from pathlib import Path

import matplotlib
import numpy as np
import pytest
from PIL import Image

from npyolox import Detections, draw_boxes
from npyolox.render.boxes import class_colour


def drawn(shape, box, name="thing", **options):
    found = Detections.from_table(np.array([[*box, 0.9, 0]], float))
    found.names = (name,)
    return np.asarray(draw_boxes(np.full((*shape, 3), 128, np.uint8), found, **options))


def lettering(picture):
    return int((picture != 128).any(2).sum() - (picture == class_colour(0)).all(2).sum())


def test_drawing_leaves_the_original_alone(shapes, scene):
    picture = Image.fromarray(scene.image)
    found = shapes(picture)
    result = draw_boxes(picture, found)
    np.testing.assert_array_equal(picture, scene.image)
    x1, _, x2, y2 = found.xyxy[0].round()
    assert result.getpixel(((x1 + x2) // 2, y2)) == class_colour(found.class_id[0])
    assert len({class_colour(class_id) for class_id in range(80)}) == 80


@pytest.mark.parametrize(
    "box", [(0, 0, 9, 9), (395, 295, 400, 300), (-1e9, -50, 1e9, 50), (90, 90, 10, 10)]
)
def test_labels_stay_whole_inside_the_picture(box):
    assert (
        lettering(drawn((300, 400), box)) == lettering(drawn((300, 400), (100, 100, 200, 200))) > 50
    )


def test_labels_scale_with_the_picture():
    small, large = (lettering(drawn((side, side), (9, 99, 99, 199))) for side in (600, 2400))
    assert large > 6 * small
    assert drawn((1, 1), (0, 0, 1, 1)).shape == (1, 1, 3)


def test_other_scripts_take_a_font_or_fall_back_to_the_number():
    box, font = (9, 50, 99, 99), Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    np.testing.assert_array_equal(drawn((200, 200), box, "кот"), drawn((200, 200), box, "0"))
    assert (
        drawn((200, 200), box, "кот", font=font) != drawn((200, 200), box, "кит", font=font)
    ).any()
