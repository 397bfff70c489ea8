"""The manifest, a hidden file in the output folder that says how the results there were made.

A later command compares its own settings with the manifest, to decide whether it may add to them.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from npyolox._base.outputs import atomic_write, sync_to_disk
from npyolox.conventions.layouts import LAYOUTS
from npyolox.conventions.presets import PRESETS
from npyolox.conventions.recipes import RECIPES
from npyolox.io.results.formats import OutputFormat, formats_from_text
from npyolox.io.results.run_files import FORMAT_VERSION, RunFiles
from npyolox.model.tiled_pipeline import AnyPipeline, TiledPipeline

MODEL_SETTING = "the model's SHA-256"


@dataclass(frozen=True)
class Manifest:
    """The description of one run, or of one shard of a run.

    Attributes:
        settings: Everything that determines the results, as plain JSON values. The keys appear in
            messages. A setting that is not in use is ``None``, and so equals a missing one.
        reads_streams: Whether the sources are streams rather than files.
        recipe_was_given: Whether the user chose the recipe (the preprocessing rules) with an
            option. Otherwise the recipe may depend on which photos the run had.
        earlier_settings: A run on streams may be restarted with other settings. Each item has the
            ``settings`` that were in use ``until`` such a restart.
    """

    settings: dict[str, Any]
    reads_streams: bool = False
    recipe_was_given: bool = False
    earlier_settings: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def load(cls, run: RunFiles) -> Manifest:
        stored = run.read_manifest()
        return cls(
            stored["settings"],
            stored.get("reads_streams", False),
            stored.get("recipe_was_given", False),
            stored.get("earlier_settings", []),
        )

    def save(self, run: RunFiles) -> None:
        with atomic_write(run.manifest) as temporary_path:
            temporary_path.write_text(json.dumps({"version": FORMAT_VERSION, **asdict(self)}))
            sync_to_disk([temporary_path])
        sync_to_disk([run.manifest])

    @property
    def formats(self) -> tuple[OutputFormat, ...]:
        return formats_from_text(self.settings["format"])

    def settings_changed_since(self, earlier: Manifest) -> list[str]:
        """Return the keys of the settings that have another value in an earlier manifest."""
        return [key for key, value in self.settings.items() if earlier.settings.get(key) != value]


def detector_settings(pipeline: AnyPipeline) -> dict[str, Any]:
    """Return the settings that determine which objects are detected in an image."""
    tiles = None
    if isinstance(pipeline, TiledPipeline):
        tiles = (pipeline.tiling.tile_shape, pipeline.tiling.overlap)
        pipeline = pipeline.pipeline
    info = pipeline.info
    return {
        MODEL_SETTING: pipeline.model.file.digests(),
        "preset": PRESETS.to_text(pipeline.preset),
        "recipe": RECIPES.to_text(info.recipe),
        "layout": LAYOUTS.to_text(info.layout),
        "imgsz": info.input_shape,
        "names": info.names,
        "classes": pipeline.classes and sorted(set(pipeline.classes)),
        "max_det": pipeline.max_det,
        "max_per_class": pipeline.max_per_class,
        "rect": pipeline.rect,
        "conf by class": pipeline.class_conf or None,
        "tiles": tiles,
    }
