"""Test `draw_boxes`, the placement of labels, and the drawing options of ``npyolox detect``.

"shapes" is the name of the tiny built-in model, which the fixture `shapes_detector` runs. The
fixture `scene` is a generated picture with objects that the model detects.
"""

from pathlib import Path

import matplotlib
import numpy as np
import pytest
from PIL import Image

from npyolox import Detections, InputError, draw_boxes
from npyolox.render.labels import LabelPlacer
from npyolox.render.style import class_colour

BACKGROUND_GREY = 128
DETECT_COMMAND = ("detect", "a.png", "-m", "shapes", "-o", "out")


def draw_one_box(shape=(200, 300), box=(50, 50, 150, 150), class_name="thing", **options):
    """Return the pixels of a grey picture with one detection of class 0 and score 0.9 on it."""
    detections = Detections.from_table(np.array([[*box, 0.9, 0]], float))
    detections.names = (class_name,)
    image = np.full((*shape, 3), BACKGROUND_GREY, np.uint8)
    return np.asarray(draw_boxes(image, detections, **options))


def count_painted_pixels(pixels):
    return int((pixels != BACKGROUND_GREY).any(axis=2).sum())


def count_text_pixels(pixels):
    """Count the pixels of a label's text.

    The other painted pixels, in the outline and the label's background, have the class's colour.
    """
    box_colour_count = int((pixels == class_colour(0)).all(axis=2).sum())
    return count_painted_pixels(pixels) - box_colour_count


@pytest.fixture
def png_photo(photos):
    """Write a.png and return its name. ``--draw`` then also writes a PNG, which is lossless."""
    Image.open(photos / "1.jpg").save("a.png")
    return "a.png"


def test_boxes_are_drawn_on_a_copy_in_the_colour_of_their_class(shapes_detector, scene):
    original = Image.fromarray(scene.image)
    detections = shapes_detector(original)
    drawn = draw_boxes(original, detections)
    np.testing.assert_array_equal(original, scene.image)
    x1, _, x2, y2 = detections.xyxy[0].round()
    middle_of_bottom_edge = ((x1 + x2) // 2, y2)
    assert drawn.getpixel(middle_of_bottom_edge) == class_colour(detections.class_id[0])


def test_80_classes_get_80_different_colours():
    assert len({class_colour(class_id) for class_id in range(80)}) == 80


@pytest.mark.parametrize(
    "box",
    [(0, 0, 9, 9), (395, 295, 400, 300), (-1e9, -50, 1e9, 50), (90, 90, 10, 10)],
    ids=["top-left", "bottom-right", "beyond-the-edges", "inverted"],
)
def test_a_label_is_not_cut_off_by_the_edge_of_the_picture(box):
    full_label_pixels = count_text_pixels(draw_one_box((300, 400), (100, 100, 200, 200)))
    assert full_label_pixels > 50
    assert count_text_pixels(draw_one_box((300, 400), box)) == full_label_pixels


def test_labels_scale_with_the_picture_and_the_box():
    small_picture = draw_one_box((600, 600), (9, 99, 600, 600))
    large_picture = draw_one_box((2400, 2400), (9, 99, 2400, 2400))
    large_picture_with_small_box = draw_one_box((2400, 2400), (9, 99, 40, 130))
    assert count_text_pixels(large_picture) > 6 * count_text_pixels(small_picture)
    assert count_text_pixels(large_picture_with_small_box) <= count_text_pixels(small_picture)


def test_a_picture_of_one_pixel_can_be_drawn_on():
    assert draw_one_box((1, 1), (0, 0, 1, 1)).shape == (1, 1, 3)


def test_the_built_in_font_labels_a_cyrillic_class_with_its_id():
    shape = (200, 200)
    box = (9, 50, 99, 99)
    cyrillic_picture = draw_one_box(shape, box, class_name="кот")
    np.testing.assert_array_equal(cyrillic_picture, draw_one_box(shape, box, class_name="0"))


def test_a_font_file_draws_a_cyrillic_class_name():
    shape = (200, 200)
    box = (9, 50, 99, 99)
    font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    # The two names differ in one letter. If the letters could not be drawn, they would look alike.
    first_picture = draw_one_box(shape, box, class_name="кот", font=font)
    second_picture = draw_one_box(shape, box, class_name="кит", font=font)
    assert (first_picture != second_picture).any()


def test_crowded_labels_never_overlap_and_later_ones_are_shortened_or_left_out():
    width, height = 400, 300
    placer = LabelPlacer((width, height), font=None)
    top_lefts = np.random.default_rng(0).integers(0, 250, (300, 2))
    results = [
        placer.place([x, y, x + 30, y + 45], ("person", " 0.90"), font_sizes=[14, 11])
        for x, y in top_lefts
    ]
    placed_labels = [result for result in results if result is not None]

    labels_per_pixel = np.zeros((height, width))
    for text, left, top in placed_labels:
        labels_per_pixel[top : top + text.height, left : left + text.width] += 1
    assert labels_per_pixel.max() == 1

    # A label's text is rendered as one mask for the class name and one for the score. A label that
    # was shortened has no score, and a label that was left out is None.
    assert len(results[0].text.masks) == 2
    assert {len(label.text.masks) for label in placed_labels} == {1, 2}
    assert results[-1] is None


@pytest.mark.parametrize(
    ("options", "equivalent_options"),
    [
        ({"scores": False}, {"labels": ["thing"]}),
        ({"labels": "#{index} {name} {confidence:.0%}"}, {"labels": ["#0 thing 90%"]}),
        ({"colors": "red"}, {"colors": {"Thing": (255, 0, 0)}}),
        ({"colors": ["#f00", "blue"]}, {"colors": (255, 0, 0)}),
    ],
)
def test_equivalent_options_give_the_same_picture(options, equivalent_options):
    np.testing.assert_array_equal(draw_one_box(**options), draw_one_box(**equivalent_options))


def test_leaving_out_the_scores_changes_the_picture():
    assert (draw_one_box(scores=False) != draw_one_box()).any()


def test_line_width_sets_the_width_of_the_outline():
    pixels = draw_one_box(box=(50, 50, 150, 150), labels=False, line_width=7, colors="red")
    outer_side = 101  # The outline includes both pixel 50 and pixel 150.
    inner_side = outer_side - 2 * 7
    assert count_painted_pixels(pixels) == outer_side**2 - inner_side**2


def test_label_size_sets_the_size_of_the_text():
    small_text_pixels = count_text_pixels(draw_one_box(label_size=12))
    large_text_pixels = count_text_pixels(draw_one_box(label_size=36))
    assert large_text_pixels > 4 * small_text_pixels


@pytest.mark.parametrize(
    "options", [{"labels": ["a", "b"]}, {"labels": "{x}"}, {"colors": "reddish"}, {"line_width": 0}]
)
def test_an_invalid_option_is_refused(options):
    with pytest.raises(InputError):
        draw_one_box((9, 9), (0, 0, 5, 5), **options)


def test_the_command_line_flags_draw_the_same_as_the_python_options(
    cli, png_photo, shapes_detector
):
    options_by_flags = {
        "--no-labels --line-width 5 --colors red,blue": {
            "labels": False,
            "line_width": 5,
            "colors": ["red", "blue"],
        },
        "--no-scores --label-size 20 --colors 1=red": {
            "scores": False,
            "label_size": 20,
            "colors": {1: "red"},
        },
        "--label {index}": {"labels": "{index}"},
    }
    # The commands share one output folder, so each must replace the previous command's picture.
    for flags, options in options_by_flags.items():
        assert cli(*DETECT_COMMAND, "--overwrite", "--draw", *flags.split()).status == 0
        expected = draw_boxes(png_photo, shapes_detector(png_photo), **options)
        np.testing.assert_array_equal(Image.open("out/drawn/a.png"), expected)


def test_a_style_flag_without_the_draw_flag_is_refused(cli, png_photo):
    assert cli(*DETECT_COMMAND, "--no-labels").refused("--draw")


def test_an_unknown_colour_on_the_command_line_is_refused(cli, png_photo):
    assert cli(*DETECT_COMMAND, "--draw", "--colors", "x").refused("is not a colour")
