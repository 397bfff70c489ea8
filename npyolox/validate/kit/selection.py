"""Select the conformance kit's cases that apply to one port.

The kit is a folder of test cases for a port, which is another implementation of the YOLOX pipeline.
A port usually implements only some stages of the pipeline, with one recipe (preprocessing
settings), one preset (thresholds and NMS settings) and one layout (arrangement of the model's
outputs). The ``npyolox vectors`` command, which writes and grades kits, builds a `CaseSelection`
from its options.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from npyolox._base.arrays import as_choice
from npyolox.conventions.layouts import LAYOUTS
from npyolox.conventions.presets import PRESETS
from npyolox.conventions.recipes import RECIPES

STAGES = (
    "load",
    "preprocess",
    "inference",
    "sigmoid",
    "decode",
    "candidates",
    "iou",
    "nms",
    "weighted-nms",
    "unletterbox",
    "postprocess",
)


@dataclass(frozen=True)
class CaseSelection:
    """A filter on the kit's cases.

    Attributes:
        stages: The stages whose cases are kept.
        recipe, preset, layout: Each is the name of what the port implements, or ``None`` to accept
            any. A case that uses a different recipe, preset or layout is left out. A case without
            these settings, such as an IoU case, is kept.
    """

    stages: Sequence[str] = STAGES
    recipe: str | None = None
    preset: str | None = None
    layout: str | None = None

    def __post_init__(self) -> None:
        for stage in self.stages:
            as_choice("a stage", stage, STAGES)  # raises InputError for an unknown stage

    def includes(self, stage: str, settings: Mapping[str, Any]) -> bool:
        """Return whether the case with this stage and these settings is selected.

        ``settings`` holds a dict of fields under each of the keys ``recipe``, ``preset`` and
        ``layout`` that the case uses.
        """
        selected_settings = self._selected_settings()
        if stage not in self.stages:
            return False

        # A port needs weighted NMS only if the selected preset uses it. The loop below cannot check
        # that, because the settings of a weighted NMS case include no preset.
        if stage == "weighted-nms" and self.preset:
            return bool(selected_settings["preset"]["merge"] == "weighted")

        # Compare only the fields that the case lists, because a kit written by an older release
        # may lack some fields.
        for setting_name, selected_fields in selected_settings.items():
            for field_name, case_value in settings.get(setting_name, {}).items():
                if field_name not in selected_fields or selected_fields[field_name] != case_value:
                    return False
        return True

    def _selected_settings(self) -> dict[str, dict[str, Any]]:
        """Return the selected recipe, preset and layout in the form of a case's settings."""
        settings = {}
        if self.recipe:
            settings["recipe"] = asdict(RECIPES.resolve(self.recipe))
        if self.preset:
            settings["preset"] = asdict(PRESETS.resolve(self.preset))
        if self.layout:
            settings["layout"] = asdict(LAYOUTS.resolve(self.layout))
        return settings
