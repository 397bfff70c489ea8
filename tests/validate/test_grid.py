import numpy as np
import pytest
from PIL import Image

from npyolox import InputError, plot_grid


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
@pytest.mark.parametrize("shape", [(8, 8), (6, 10)])
def test_a_bare_head_is_plotted_in_grid_units(order, shape):
    head = np.zeros((1, *shape, 7))
    head[..., 4] = -9
    head[0, 2, 5, :5] = 0.5, -0.25, np.log(2), 0, 5
    (axes,) = plot_grid(head.transpose(order), cells=[(5, 2)]).axes
    grid, cell, centre = (points.get_offsets().tolist() for points in axes.collections)
    assert (len(grid), cell, centre) == (shape[0] * shape[1], [[5, 2]], [[5.5, 1.75]])
    assert axes.lines[-1].get_xydata()[[0, 2]].tolist() == [[4.5, 1.25], [6.5, 2.25]]
    assert axes.yaxis_inverted()
    with pytest.raises(InputError, match="outside"):
        plot_grid(head, cells=[(99, 0)])


def test_the_grid_shows_the_cells_behind_the_detections(shapes, scene):
    seen = {}
    shapes(scene.image, tap=seen.setdefault)
    panels = plot_grid(scene.image, shapes).axes
    assert sum(len(axes.collections[1].get_offsets()) for axes in panels) == len(seen["leaders"])
    (axes,) = plot_grid(scene.image, shapes, level=1, cells=[(3, 2)]).axes
    assert axes.collections[1].get_offsets().tolist() == [[48, 32]]


def test_the_grid_command(cli, photos):
    command = "grid", photos / "1.jpg", "-m", "shapes"
    assert cli(*command, "-o", "g.png", "--level", 2).status == 0
    assert Image.open("g.png").width == 500
    assert cli(*command, "-o", "g.txt").refused(".svg")
    assert cli(*command, "-o", "h.png", "--level", 3).refused("0 to 2")
