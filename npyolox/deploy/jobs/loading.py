"""Load the detector for a job."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from npyolox._base.arrays import as_count
from npyolox._base.cpus import usable_cpus
from npyolox.conventions.recipes import RECIPES, Recipe
from npyolox.deploy.detector import Detector
from npyolox.deploy.jobs.manifest import MODEL_SETTING
from npyolox.deploy.jobs.migration import read_manifests
from npyolox.deploy.jobs.output_options import OutputOptions
from npyolox.deploy.jobs.sources import FileSources, StreamSources
from npyolox.deploy.streaming import choose_worker_count
from npyolox.model.file import ModelFile
from npyolox.model.recognition.recipe_comparison import RecipeSample


def load_detector(
    sources: FileSources | StreamSources, output: OutputOptions, options: dict[str, Any]
) -> Detector:
    """Return a `Detector` with these options, whose threads suit the sources.

    If the model's recipe (its preprocessing rules) is partly unknown, it is tested on a sample of
    the job's files. A resumed job repeats that test, because new photos can change the outcome.
    """
    if isinstance(sources, StreamSources):
        return Detector(**options)

    num_cpus = as_count("threads", options.get("threads", usable_cpus()))
    sources.num_workers = choose_worker_count(num_cpus, sources.paths)
    # The model is loaded with the threads that each worker gets, so one session serves the job.
    threads = 1 if sources.num_workers == num_cpus else num_cpus

    find_earlier_recipe = None
    _, num_shards = sources.shard
    if num_shards > 1 and output.folder and not output.overwrite:
        find_earlier_recipe = functools.partial(_find_recipe_of_shards, Path(output.folder))
    sample = RecipeSample(
        sources.paths, sources.num_workers, stop_early=True, find_earlier_recipe=find_earlier_recipe
    )
    return Detector(**{**options, "threads": threads}, photos=sample)


def _find_recipe_of_shards(folder: Path, model_file: ModelFile) -> Recipe | None:
    """Return the recipe of the shards in the folder, so that all shards of a job use the same."""
    for manifest in read_manifests(folder).values():
        if manifest.settings.get(MODEL_SETTING) == model_file.digests():
            return RECIPES.resolve(manifest.settings["recipe"])
    return None
