"""Measure where the time of a detection goes, and what would make detection faster.

The public function `profile` is in the module `timings`. The module `stage_times` times the stages
of a detection, `options` tries faster ways to run the model, and `plot` draws the result.
"""
