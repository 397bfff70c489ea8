"""The steps of `prepare`, and the ways in which a step can end.

The values of the two enums are the public texts that `prepare` returns and that the command prints.

The raw heads are the outputs of the network's last convolutions. Focus is YOLOX's first layer.
"""

from __future__ import annotations

import enum
from collections.abc import Callable

from npyolox.errors import ModelError

# This function is called with a short message about each slow step.
ProgressCallback = Callable[[str], object]


class Step(enum.Enum):
    """A change that `prepare` tries to make to a model. The steps run in this order."""

    REMOVE_NMS = "own NMS cut off"
    EXPOSE_RAW_HEADS = "raw heads exposed"
    FOLD_FOCUS = "Focus folded into the first convolution"
    CHAIN_POOLS = "pools chained"
    DYNAMIC_SIZE = "dynamic size"
    DYNAMIC_BATCH = "dynamic batch"
    SPARSE_CLASS_BRANCH = "class branch run only where objectness passes"
    INT8 = "int8"


class Outcome(enum.Enum):
    """Whether a step changed the model and, if it did not, the reason."""

    DONE = "done"
    NOT_APPLICABLE = "does not apply"
    RESULTS_WOULD_CHANGE = "left out: the results would change"
    NO_HEADS_FOUND = "left out: no heads were found"
    NMS_SETTINGS_UNREADABLE = "left out: its rules cannot be read"


class RejectedModelError(ModelError):
    """`prepare` built a model, but that model is not accurate enough or not fast enough to use."""
