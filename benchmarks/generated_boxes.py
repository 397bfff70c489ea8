"""Generated boxes and scores for the NMS benchmarks, in several arrangements.

Clustered boxes resemble a detector's candidates. Each of the other arrangements is a worst case
for some way of implementing NMS. In every arrangement but "identical", the area grows with the
number of boxes.
"""

from __future__ import annotations

import numpy as np

ARRANGEMENTS = ("clustered", "identical", "disjoint", "chain", "column", "row", "mixed sizes")

BOXES_PER_CLUSTER = 10

# All arrangements but "clustered" and "mixed sizes" consist of equal squares. The squares lie in
# one place ("identical"), overlap their neighbours in a line ("chain"), or lie apart from each
# other in a grid ("disjoint"), a column or a row. The three lengths below are in pixels, and a
# spacing is the distance between the centres of neighbouring squares.
SQUARE_SIDE = 10.0
DISJOINT_SPACING = 12  # squares that are this far apart do not touch
CHAIN_SPACING = 3  # a square has an IoU of 0.54 with the next one, and 0.25 with the one after it


def generate_boxes(arrangement: str, count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return ``[count, 4]`` corners and ``[count]`` distinct scores, both as float32."""
    rng = np.random.default_rng(seed)
    scores = (rng.permutation(count) + 1) / count
    if arrangement == "clustered":
        centres, sizes = _clustered_boxes(count, rng)
    elif arrangement == "mixed sizes":
        centres, sizes = _boxes_of_mixed_sizes(count, rng)
    else:
        centres = _regular_centres(arrangement, count)
        sizes = np.full((count, 2), SQUARE_SIDE)
    if arrangement == "chain":
        # With scores that fall along the chain, whether a box is kept depends on the box before it.
        scores = np.sort(scores)[::-1]
    corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
    return corners.astype(np.float32, order="C"), scores.astype(np.float32)


def _clustered_boxes(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres and sizes of boxes that vary slightly around randomly placed objects."""
    object_count = count // BOXES_PER_CLUSTER
    scene_side = 100 * object_count**0.5
    object_sizes = rng.uniform(20, 100, (object_count, 2)).repeat(BOXES_PER_CLUSTER, axis=0)
    object_centres = rng.uniform(0, scene_side, (object_count, 2)).repeat(BOXES_PER_CLUSTER, axis=0)
    centres = object_centres + object_sizes * rng.normal(0, 0.08, object_sizes.shape)
    sizes = object_sizes * rng.lognormal(0, 0.1, object_sizes.shape)
    return centres, sizes


def _boxes_of_mixed_sizes(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres and sizes of boxes that range from one pixel to the size of the scene."""
    scene_side = 30 * count**0.5
    centres = rng.uniform(0, scene_side, (count, 2))
    # The first factor is a log-uniform size, and the second factor varies the aspect ratio.
    sizes = scene_side ** rng.uniform(0, 1, (count, 1)) * rng.lognormal(0, 0.3, (count, 2))
    # The first ten boxes cover the entire scene, so they overlap every other box.
    centres[:10] = scene_side / 2
    sizes[:10] = scene_side * rng.uniform(1, 9, (10, 2))
    return centres, sizes


def _regular_centres(arrangement: str, count: int) -> np.ndarray:
    """Return the ``[count, 2]`` centres of squares that lie on a point, a line or a grid."""
    indices = np.arange(count)
    zeros = np.zeros(count)
    grid_x, grid_y = np.divmod(indices, int(count**0.5))
    x_and_y_by_arrangement = {
        "identical": (zeros, zeros),
        "disjoint": (grid_x * DISJOINT_SPACING, grid_y * DISJOINT_SPACING),
        "chain": (indices * CHAIN_SPACING, zeros),
        "column": (zeros, indices * DISJOINT_SPACING),
        "row": (indices * DISJOINT_SPACING, zeros),
    }
    return np.column_stack(x_and_y_by_arrangement[arrangement])
