"""Decide what a job does with the runs that its output folder already holds.

A run is what one job left in the folder. A job that is split into shards leaves one run for each
shard. The functions here look only at manifests, and change nothing.
"""

from __future__ import annotations

from dataclasses import replace

from npyolox.conventions.recipes import RECIPES
from npyolox.deploy.jobs.manifest import Manifest
from npyolox.deploy.jobs.output_options import Mode
from npyolox.errors import InputError
from npyolox.io.results.run_files import RunFiles
from npyolox.model.facts import PARTS_CHECKED_ON_PHOTOS

# These settings are stored in the form that the option of the same name takes.
_SETTINGS_WITH_OPTION = ("preset", "recipe", "layout")


def select_earlier_runs(
    earlier_manifests: dict[RunFiles, Manifest], own_run: RunFiles, manifest: Manifest, mode: Mode
) -> list[RunFiles]:
    """Return the runs that the job resumes or overwrites. Its other shards are left alone.

    Args:
        earlier_manifests: The manifest of each run in the folder.
        own_run: The run that the job is about to write.
        manifest: The job's own manifest.

    Raises:
        InputError: The job may not write to the folder in this mode.
    """
    selected_runs = []
    for run, earlier in earlier_manifests.items():
        if earlier.reads_streams != manifest.reads_streams:
            content = "a live recording" if earlier.reads_streams else "a run on files"
            raise InputError(f"{run.folder} holds {content}; choose another folder")

        if mode == "resume":
            _check_can_resume(earlier, manifest)
            if run == own_run:
                selected_runs.append(run)
            continue
        is_other_shard_of_job = run != own_run and not manifest.settings_changed_since(earlier)
        if is_other_shard_of_job:
            continue
        if mode == "new":
            content = "recording" if earlier.reads_streams else "run"
            raise InputError(
                f"{run.folder} holds an earlier {content}; pass --resume to continue it, "
                "--overwrite to replace it, or choose another folder"
            )
        selected_runs.append(run)
    return selected_runs


def _check_can_resume(earlier: Manifest, manifest: Manifest) -> None:
    """Refuse to mix the results of two different settings in a run on files."""
    if manifest.reads_streams:
        return  # A camera's past frames cannot be processed again, so a restart always continues.

    changed_settings = manifest.settings_changed_since(earlier)
    harmless_changes = set()
    if set(earlier.formats) <= set(manifest.formats):
        harmless_changes.add("format")  # A further format is rendered from the journal.
    if not any(result_format.uses_coco_ids for result_format in earlier.formats):
        harmless_changes.add("annotations")  # These only supply COCO ids.
    if _photos_changed_the_recipe(earlier, manifest):
        harmless_changes.add("recipe")  # All sources are then processed again.

    for key in changed_settings:
        if key not in harmless_changes:
            old_value = earlier.settings.get(key)
            option = f" with --{key} {old_value}" if key in _SETTINGS_WITH_OPTION else ""
            raise InputError(
                f"cannot resume: {key} was {old_value} and is now {manifest.settings[key]}; "
                f"restore it{option}, or pass --overwrite"
            )


def _photos_changed_the_recipe(earlier: Manifest, manifest: Manifest) -> bool:
    """Return whether two recipes differ only in what each run inferred from its photos."""
    is_sharded = manifest.settings["shards"] > 1
    if is_sharded or earlier.recipe_was_given or manifest.recipe_was_given:
        return False
    earlier_recipe = RECIPES.resolve(earlier.settings["recipe"])
    recipe = RECIPES.resolve(manifest.settings["recipe"])
    inferred_parts = {part: getattr(recipe, part) for part in PARTS_CHECKED_ON_PHOTOS}
    return replace(earlier_recipe, **inferred_parts) == recipe
