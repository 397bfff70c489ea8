"""Measure where the time of a detection goes, and what would make detection faster.

`timings` has the public function `profile`. It times the stages of a detection with `stage_times`,
and tries faster settings with `options`. `plot` draws the result.
"""
