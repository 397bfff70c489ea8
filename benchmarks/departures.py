"""Point the NMS check at the peers."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.metadata import version

import numpy as np
import peers
from harness import Table

from npyolox.testing import nms_departures


def torchvision_nms(
    boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, threshold: float
) -> object:
    tensors = map(peers.torch.from_numpy, (boxes, scores, classes))
    return peers.torchvision.ops.batched_nms(*tensors, threshold)


def opencv_nms(
    boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, threshold: float
) -> object:
    ltwh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()
    return peers.cv2.dnn.NMSBoxesBatched(ltwh, scores.tolist(), classes.tolist(), 0, threshold)


def tables() -> Iterator[Table]:
    if not peers.INSTALLED:
        return
    found = {
        f"`torchvision.ops.batched_nms` {version('torchvision')}": nms_departures(
            torchvision_nms, batched=True
        ),
        f"`cv2.dnn.NMSBoxesBatched` {peers.cv2.__version__}": nms_departures(
            opencv_nms, batched=True
        ),
        f"Megvii's `nms` {version('yolox')}": nms_departures(peers.megvii.nms),
    }
    table = Table("Where the peers depart from the rules", ("Case", *found))
    problems = [{one.name: one.problem for one in departures} for departures in found.values()]
    for name in dict.fromkeys(name for own in problems for name in own):
        table.add(
            name, *(own.get(name, "").partition(":")[0].removeprefix("it ") for own in problems)
        )
    yield table
