"""What the benchmarks share: inputs, turn-taking, agreement and tables."""

from __future__ import annotations

import functools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from npyolox import Detector
from npyolox.io.results.readers import as_detections
from npyolox.scenes import make_scene
from npyolox.validate.matching import Tolerance, match_detections

DATA = Path(os.environ["NPYOLOX_TEST_DATA"]) if os.environ.get("NPYOLOX_TEST_DATA") else None
SCRATCH = Path((_scratch := tempfile.TemporaryDirectory()).name)
OURS = "npyolox"
NPYOLOX = [sys.executable, "-m", "npyolox"]


@dataclass
class Table:
    """A titled table. ``ratios`` holds each row's speed-up, for the plot."""

    title: str
    header: Sequence[str]
    rows: list[Sequence[object]] = field(default_factory=list)
    ratios: dict[str, float] = field(default_factory=dict)

    def add(self, *cells: object) -> None:
        """Add a row, and show it at once."""
        self.rows.append(cells)
        print("  ".join(map(_cell, cells)), flush=True)

    def versus(self, work: str, times: dict[str, float], unit: str = "ms") -> None:
        """Add a row that holds our cost against the lowest of the others."""
        others = {name: cost for name, cost in times.items() if name != OURS}
        ours = f"{_cell(times[OURS])} {unit}"
        if not others:
            return self.add(work, ours, "not installed", "")
        ratio = min(others.values()) / times[OURS]
        self.ratios[work] = ratio
        listed = ", ".join(
            f"{name} {_cell(others[name])}" for name in sorted(others, key=others.get)
        )
        return self.add(work, ours, listed, f"{ratio:.2f}x")

    def markdown(self) -> str:
        """Return the table under its heading."""
        rows = [self.header, ["---"] * len(self.header), *self.rows]
        return f"### {self.title}\n\n" + "".join(
            f"| {' | '.join(map(_cell, row))} |\n" for row in rows
        )


def versus_table(title: str) -> Table:
    """Return a table for `Table.versus`."""
    return Table(title, ("Work", OURS, "Against", "Speed-up"))


def race(
    contestants: dict[str, Callable[[Any], object]],
    inputs: Sequence[Any],
    rounds: int = 7,
    fresh: Callable[[Any], Any] = lambda given: given,
) -> dict[str, float]:
    """Return each contestant's milliseconds an input: the median of its passes over all of them.

    Contestants take turns, in a new order each round. ``fresh`` copies the inputs before each
    pass, off the clock, since some peers write into theirs.
    """
    passes: dict[str, list[float]] = {name: [] for name in contestants}
    turns = random.Random(0)
    for _ in range(rounds):
        for name, function in turns.sample(list(contestants.items()), len(contestants)):
            batch = list(map(fresh, inputs))
            start = time.perf_counter()
            for given in batch:
                function(given)
            passes[name].append((time.perf_counter() - start) * 1000 / len(batch))
            del batch, given  # so that everyone's copies lie in the same memory
    return {name: float(np.median(times)) for name, times in passes.items()}


def check_agreement(
    name: str, ours: Sequence[Any], theirs: Sequence[Any], pixels: float = 0.01
) -> None:
    """Stop unless 99% of the detections pair up. Peers differ on ties and negative corners."""
    unpaired = total = 0
    for one, other in zip(map(as_detections, ours), map(as_detections, theirs), strict=True):
        pairs = match_detections(one, other, Tolerance(pixels, 1e-5))
        unpaired += len(pairs.missing) + len(pairs.extra)
        total += len(one) + len(other)
    if not total or unpaired > 0.01 * total:
        raise SystemExit(f"{name} disagrees with npyolox on {unpaired} of {total} detections")


def run_process(command: Sequence[object], status: int = 0) -> tuple[float, float]:
    """Return a command's seconds and peak megabytes."""
    # Started from a small process, because a child's peak memory includes its parent's at the fork.
    launcher = (
        "import os, subprocess, sys, time\n"
        "start = time.perf_counter()\n"
        "child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)\n"
        "_, status, usage = os.wait4(child.pid, 0)\n"
        "print(os.waitstatus_to_exitcode(status), time.perf_counter() - start, usage.ru_maxrss)"
    )
    done = subprocess.run(
        [sys.executable, "-S", "-c", launcher, *map(str, command)], capture_output=True, text=True
    )
    code, seconds, peak = map(float, done.stdout.split())
    if code != status:
        raise SystemExit(f"{command} exited with {code:g}:\n{done.stderr}")
    return seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def model(name: str = "nano-megvii-416") -> str:
    """Return a real model's path or, without the test data, the embedded model."""
    return str(DATA / "models" / f"{name}.onnx") if DATA else "shapes"


@functools.cache
def photos() -> list[str]:
    """Return the paths of the COCO photos or, without the test data, of generated scenes."""
    if DATA:
        return sorted(map(str, (DATA / "coco" / "images").glob("*.jpg")))
    (folder := SCRATCH / "scenes").mkdir()
    for seed in range(40):
        Image.fromarray(make_scene(seed).image).save(folder / f"{seed}.jpg", quality=90)
    return sorted(map(str, folder.iterdir()))


@functools.cache
def head_tensors(name: str) -> tuple[list[list[np.ndarray]], int]:
    """Return a model's outputs for every photo, and its input size."""
    detector = Detector(model(name), threads=1)
    outputs = [
        detector.model.run(
            detector.pipeline.preprocess(np.asarray(Image.open(path).convert("RGB")))[0]
        )
        for path in photos()
    ]
    return [[array.copy() for array in arrays] for arrays in outputs], detector.info.input_shape[0]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    return str(value)
