"""Test `plot_grid` and the ``npyolox grid`` command.

A model has one grid of cells, called a level, for each stride. A cell's grid point is its top-left
corner. A raw head is the output tensor of one level, before any sigmoid or decoding.

Each panel of the plot has three scatter plots, which Matplotlib lists in ``axes.collections``: all
the grid points, the grid points of the highlighted cells, and the centres of those cells' boxes.
A detection is drawn as a dashed box.

"shapes" is the name of the tiny model that is built into the package. Its levels 0, 1 and 2 have
the strides 8, 16 and 32. The fixture ``shapes_detector`` runs that model, and the fixtures
``scene`` and ``photos`` provide generated pictures in which it finds objects.
"""

import numpy as np
import pytest
from PIL import Image

from npyolox import Detector, InputError, plot_grid
from npyolox.scenes import make_scene


def make_raw_head(grid_shape):
    """Return a ``[1, h, w, 7]`` head with one object, in the cell at column 5 and row 2."""
    objectness_channel = 4
    head = np.zeros((1, *grid_shape, 7))
    head[..., objectness_channel] = -9
    centre_offset = [0.5, -0.25]
    log_size = np.log([2, 1])
    head[0, 2, 5, :objectness_channel] = [*centre_offset, *log_size]
    head[0, 2, 5, objectness_channel] = 5
    return head


def highlighted_grid_points(axes):
    _, highlighted_cells, _ = axes.collections
    return highlighted_cells.get_offsets().tolist()


def outline_corners(line):
    """Return x1, y1, x2, y2 of a box outline, which is drawn clockwise from its top-left corner."""
    top_left, _, bottom_right, _, _ = line.get_xydata().tolist()
    return [*top_left, *bottom_right]


@pytest.mark.parametrize(
    "axis_order", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["channels-last", "channels-first"]
)
@pytest.mark.parametrize("grid_shape", [(8, 8), (6, 10)])
def test_a_raw_head_is_plotted_in_units_of_one_cell(axis_order, grid_shape):
    head = make_raw_head(grid_shape).transpose(axis_order)
    (axes,) = plot_grid(head, cells=[(5, 2)]).axes
    grid_points, _, centres = axes.collections
    row_count, column_count = grid_shape
    assert len(grid_points.get_offsets()) == row_count * column_count
    assert highlighted_grid_points(axes) == [[5, 2]]
    # The centre is the grid point (5, 2) plus the offset (0.5, -0.25), and the box is 2 x 1 cells.
    assert centres.get_offsets().tolist() == [[5.5, 1.75]]
    assert outline_corners(axes.lines[-1]) == [4.5, 1.25, 6.5, 2.25]
    assert axes.yaxis_inverted()


@pytest.mark.parametrize("grid_shape", [(8, 8), (6, 10)])
def test_a_cell_outside_the_grid_is_refused(grid_shape):
    with pytest.raises(InputError, match="outside"):
        plot_grid(make_raw_head(grid_shape), cells=[(99, 0)])


def test_every_cell_that_contributed_to_a_detection_is_highlighted(shapes_detector, scene):
    stage_results = {}

    def record_stage(stage, result):
        stage_results[stage] = result
        return result

    # The detector calls the function given as `tap` with the name and the result of each stage.
    shapes_detector(scene.image, tap=record_stage)
    # The candidates are the boxes that enter NMS. Each comes from one cell, and is merged into one
    # of the detections.
    candidate_count = len(stage_results["candidates"].xyxy)
    panels = plot_grid(scene.image, shapes_detector).axes
    assert sum(len(highlighted_grid_points(axes)) for axes in panels) == candidate_count


def test_a_selected_cell_is_plotted_in_input_pixels(shapes_detector, scene):
    (axes,) = plot_grid(scene.image, shapes_detector, level=1, cells=[(3, 2)]).axes
    stride = 16
    assert highlighted_grid_points(axes) == [[3 * stride, 2 * stride]]


def test_detections_in_a_jpeg_read_at_reduced_size_are_plotted_in_input_pixels(working_folder):
    Image.fromarray(make_scene(seed=1, shape=(960, 1280)).image).save("large.jpg")
    # The recipe holds the preprocessing settings. With decode=reduced, a large JPEG is read at a
    # fraction of its size, which must not change the scale of the plotted boxes.
    detector = Detector("shapes", recipe="megvii,decode=reduced")
    input_pixels_per_photo_pixel = 256 / 1280  # the model's input is 256 pixels wide
    expected_boxes = detector("large.jpg").xyxy * input_pixels_per_photo_pixel
    panels = plot_grid("large.jpg", detector).axes
    dashed_lines = [line for axes in panels for line in axes.lines if line.get_linestyle() == "--"]
    plotted_boxes = [outline_corners(line) for line in dashed_lines]
    # A detection is drawn in several panels if cells of several levels contributed to it.
    np.testing.assert_allclose(
        np.unique(plotted_boxes, axis=0), np.unique(expected_boxes, axis=0), atol=1e-3
    )


def test_the_grid_command_writes_one_panel_for_one_level(cli, photos):
    assert cli("grid", photos / "1.jpg", "-m", "shapes", "-o", "grid.png", "--level", 2).status == 0
    panel_width_pixels = 500
    assert Image.open("grid.png").width == panel_width_pixels


def test_the_grid_command_refuses_an_unknown_file_format(cli, photos):
    run = cli("grid", photos / "1.jpg", "-m", "shapes", "-o", "grid.txt")
    assert run.refused(".svg")  # The error message lists the supported formats, such as .svg.


def test_the_grid_command_refuses_a_level_that_the_model_lacks(cli, photos):
    run = cli("grid", photos / "1.jpg", "-m", "shapes", "-o", "grid.png", "--level", 3)
    assert run.refused("0 to 2")


def test_a_wrong_channels_last_is_refused():
    with pytest.raises(InputError, match="only 4 channels"):
        plot_grid(np.zeros((1, 8, 4, 4), np.float32), channels_last=True)
