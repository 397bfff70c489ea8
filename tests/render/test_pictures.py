from pathlib import Path

import matplotlib
import numpy as np
import pytest
from PIL import Image

from npyolox import Detections, InputError, draw_boxes
from npyolox.render.boxes import class_colour
from npyolox.render.labels import Sheet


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


def test_labels_scale_with_the_picture_and_the_box():
    small, large = (lettering(drawn((side, side), (9, 99, side, side))) for side in (600, 2400))
    assert large > 6 * small
    assert lettering(drawn((2400, 2400), (9, 99, 40, 130))) <= small
    assert drawn((1, 1), (0, 0, 1, 1)).shape == (1, 1, 3)


def test_other_scripts_take_a_font_or_fall_back_to_the_number():
    box, font = (9, 50, 99, 99), Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    np.testing.assert_array_equal(drawn((200, 200), box, "кот"), drawn((200, 200), box, "0"))
    assert (
        drawn((200, 200), box, "кот", font=font) != drawn((200, 200), box, "кит", font=font)
    ).any()


def test_no_label_lies_on_another_and_the_best_comes_first():
    sheet, rng, covered = Sheet((400, 300), None), np.random.default_rng(0), np.zeros((300, 400))
    corners = rng.integers(0, 250, (300, 2))
    placed = [
        sheet.place([x, y, x + 30, y + 45], ("person", " 0.90"), [14, 11]) for x, y in corners
    ]
    for label in filter(None, placed):
        covered[label.top : label.top + label.height, label.left : label.left + label.width] += 1
    assert covered.max() == 1
    assert len(placed[0].masks) == 2
    assert placed[-1] is None
    assert {len(label.masks) for label in filter(None, placed)} == {1, 2}


def test_options():
    def same(one, other):
        return (
            drawn((200, 300), (50, 50, 150, 150), **one)
            == drawn((200, 300), (50, 50, 150, 150), **other)
        ).all()

    assert same({"scores": False}, {"labels": ["thing"]})
    assert not same({"scores": False}, {})
    assert same({"labels": "#{index} {name} {confidence:.0%}"}, {"labels": ["#0 thing 90%"]})
    assert same({"colors": "red"}, {"colors": {"Thing": (255, 0, 0)}})
    assert same({"colors": ["#f00", "blue"]}, {"colors": (255, 0, 0)})
    plain = drawn((200, 300), (50, 50, 150, 150), labels=False, line_width=7, colors="red")
    assert (plain != 128).any(2).sum() == 101**2 - 87**2
    sized = (lettering(drawn((200, 300), (50, 50, 150, 150), label_size=n)) for n in (12, 36))
    assert 4 * next(sized) < next(sized)
    for bad in {"labels": ["a", "b"]}, {"labels": "{x}"}, {"colors": "reddish"}, {"line_width": 0}:
        with pytest.raises(InputError):
            drawn((9, 9), (0, 0, 5, 5), **bad)


def test_flags(cli, photos, shapes):
    Image.open("photos/1.jpg").save("a.png")
    words = "detect", "a.png", "-m", "shapes", "-o", "out", "--overwrite"
    for flags, options in (
        (
            "--no-labels --line-width 5 --colors red,blue",
            {"labels": False, "line_width": 5, "colors": ["red", "blue"]},
        ),
        (
            "--no-scores --label-size 20 --colors 1=red",
            {"scores": False, "label_size": 20, "colors": {1: "red"}},
        ),
        ("--label {index}", {"labels": "{index}"}),
    ):
        assert cli(*words, "--draw", *flags.split()).status == 0
        expected = draw_boxes("a.png", shapes("a.png"), **options)
        np.testing.assert_array_equal(Image.open("out/drawn/a.png"), expected)
    assert cli(*words, "--no-labels").refused("--draw")
    assert cli(*words, "--draw", "--colors", "x").refused("no colour")
