"""The information that model recognition starts from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from npyolox._base.arrays import Shape
from npyolox.conventions.layouts import Layout
from npyolox.conventions.recipes import Recipe
from npyolox.model.info import ModelInfo
from npyolox.model.session import Model

# These two clauses are the details of facts whose origin is the model file.
STORED_BY_PREPARE = "`npyolox prepare` stored it in the metadata"
KNOWN_FILE = "this is an official model or the embedded one"


@dataclass(frozen=True)
class RecognitionRequest:
    """A loaded model, and everything that is known about it before it has been run.

    Attributes:
        model: The model as the user gave it.
        stored: What `npyolox prepare` stored in the model, if the model is prepared.
        layout, recipe, imgsz: The user's options, or ``None`` for those that were not given.
        name_lists: The possible lists of class names, the most likely first. A file of names can
            be read in more than one way, for example with or without a placeholder first class.
            It is empty if the user gave no names.
    """

    model: Model
    stored: ModelInfo | None
    layout: Layout | None
    recipe: Recipe | None
    imgsz: Shape | None
    name_lists: Sequence[Sequence[str]]
