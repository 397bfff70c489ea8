"""`Fault` and `Hypothesis` describe how a port may deviate, in a form that can be replayed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from npyolox.conventions.presets import Preset
from npyolox.conventions.recipes import Recipe
from npyolox.validate.compare.causes import RANK

# A replay runs the steps of the reference, such as "image", "input", "heads" and "candidates". This
# dict holds its "recipe", "layout" and "letterbox", and the unedited result of each step so far.
ReplayState = dict[str, Any]
# An edit turns the correct result of a step into what a faulty port would have there.
Edit = Callable[[Any, ReplayState], Any]


@dataclass(frozen=True)
class Fault:
    """One mistake that a port can make.

    Attributes:
        cause: Its id in `CAUSES`. One cause can have several faults, such as two wrong pad values.
        description: Completes the sentence "The port ...".
        exclusive_group: Two faults of one group cannot occur together. The default is the cause.
        recipe, preset: The fields of the pre- and post-processing settings that it changes.
        edits: What it does that no setting can express, by the name of the step that it edits.
    """

    cause: str
    description: str
    exclusive_group: str = field(default="", compare=False)
    recipe: Mapping[str, Any] = field(default_factory=dict, compare=False)
    preset: Mapping[str, Any] = field(default_factory=dict, compare=False)
    edits: Mapping[str, Edit] = field(default_factory=dict, compare=False)

    @property
    def changes_input(self) -> bool:
        """Whether replaying the fault needs another inference."""
        edits_input = "image" in self.edits or "input" in self.edits
        return bool(self.recipe) or edits_input or self.cause == "exif"


@dataclass(frozen=True)
class Hypothesis:
    """The recipe and preset that a port is meant to follow, and the faults that it may have."""

    intended_recipe: Recipe
    intended_preset: Preset
    faults: frozenset[Fault] = frozenset()

    def with_fault(self, fault: Fault) -> Hypothesis:
        """Return the hypothesis with this fault, which replaces any other of its group."""
        group = fault.exclusive_group or fault.cause
        kept = {other for other in self.faults if (other.exclusive_group or other.cause) != group}
        return replace(self, faults=frozenset({*kept, fault}))

    def without(self, *faults: Fault) -> Hypothesis:
        return replace(self, faults=self.faults.difference(faults))

    def has_cause(self, cause: str) -> bool:
        return any(fault.cause == cause for fault in self.faults)

    @functools.cached_property
    def sorted_faults(self) -> list[Fault]:
        """The faults in the order of `CAUSES`."""
        return sorted(self.faults, key=lambda fault: (RANK[fault.cause], fault.description))

    @functools.cached_property
    def recipe(self) -> Recipe:
        """The recipe that the port really follows."""
        changes = [item for fault in self.sorted_faults for item in fault.recipe.items()]
        return replace(self.intended_recipe, **dict(changes))

    @functools.cached_property
    def preset(self) -> Preset:
        """The preset that the port really follows."""
        changes = [item for fault in self.sorted_faults for item in fault.preset.items()]
        return replace(self.intended_preset, **dict(changes))

    @functools.cached_property
    def input_faults(self) -> frozenset[Fault]:
        """Hypotheses for which these are equal can share one inference."""
        return frozenset(fault for fault in self.faults if fault.changes_input)

    def edit(self, step: str, value: Any, state: ReplayState) -> Any:
        """Return a step's result as the port would have it."""
        state[step] = value
        # Apply resize faults first: they rebuild the input tensor and would overwrite other edits.
        for fault in sorted(
            self.sorted_faults, key=lambda fault: fault.exclusive_group != "resize"
        ):
            if step in fault.edits:
                value = fault.edits[step](value, state)
        return value
