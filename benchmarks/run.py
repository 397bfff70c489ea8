"""Run the benchmarks. With --write, put their tables and plot into docs/benchmarks.md."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path

# Before NumPy and onnxruntime load: one BLAS thread for everyone, and no telemetry.
os.environ.update(OPENBLAS_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")

import peers
from harness import DATA, Table

from npyolox._base.cpus import usable_cpus
from npyolox._base.outputs import OutputFile
from npyolox.render.figures import new_figure, save_figure

SUITES = ("default_size", "stages", "suppression", "deployment", "tiles", "width", "departures")
DOCS = Path(__file__).parent.parent / "docs"
_PACKAGES = (
    "numpy",
    "onnxruntime",
    "pillow",
    "torch",
    "torchvision",
    "opencv-python-headless",
    "yolox",
    "powerboxes",
    "openvino",
    "sahi",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--write", action="store_true", help="needs the peers and the test data")
    arguments = parser.parse_args()
    if set(arguments.suites) - set(SUITES):
        parser.error(f"the suites are {', '.join(SUITES)}")
    if arguments.write and (arguments.suites or not DATA or not peers.INSTALLED):
        parser.error("--write needs every suite, the peers and NPYOLOX_TEST_DATA")
    print(machine())
    tables = [
        table
        for name in arguments.suites or SUITES
        for table in importlib.import_module(name).tables()
    ]
    if arguments.write:
        *timings, departures = tables
        replace_generated(
            DOCS / "benchmarks.md", [machine() + "\n", *(table.markdown() for table in timings)]
        )
        replace_generated(DOCS / "vectors.md", [departures.markdown()])
        plot(timings)


def machine() -> str:
    cpu = platform.processor()
    with contextlib.suppress(OSError, TypeError):
        cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    versions = []
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return (
        f"Measured on {usable_cpus()} cores of {cpu}, {platform.system()} {platform.machine()}, "
        f"Python {platform.python_version()},\n{', '.join(versions)}."
    )


def replace_generated(page: Path, parts: list[str]) -> None:
    marker = "<!-- written by benchmarks/run.py -->\n"
    before, _, after = page.read_text().split(marker)
    page.write_text(marker.join([before, "\n" + "\n".join(parts) + "\n", after]))


def plot(tables: list[Table]) -> None:
    ratios = {
        work: ratio
        for table in tables
        for work, ratio in table.ratios.items()
        if "weighted" not in work
    }
    figure, (axes,) = new_figure(1, (9, 1 + 0.27 * len(ratios)))
    measured = list(ratios.values())
    colours = ["#0072b2" if ratio >= 1 else "#d55e00" for ratio in measured]
    axes.barh(list(ratios), [ratio - 1 for ratio in measured], 0.6, left=1, color=colours)
    for row, ratio in enumerate(measured):
        axes.annotate(f"{ratio:.2f}x", (max(ratio, 1) * 1.08, row), va="center", fontsize=8)
    axes.set(
        xscale="log",
        xlim=(0.2, 3 * max(measured)),
        xlabel="speed-up over the fastest peer",
    )
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_ylim(len(ratios) - 0.5, -0.5)
    save_figure(figure, OutputFile(DOCS / "benchmarks.png", overwrite=True))


if __name__ == "__main__":
    main()
