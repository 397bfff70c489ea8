"""A blind test of `npyolox compare` on generated ports.

A port is someone else's implementation of the steps around the network. A trial is one port, run on
12 photos: it has a model, a kind of numerical noise, a way to round its corners, and perhaps
faults. A known fault is in the table of causes of `compare`, which should name it. An unknown fault
is not in that table, and `compare` should describe it.

Run these commands from the root of the repository. `generate` needs NPYOLOX_TEST_DATA.

    python -m benchmarks.trial_ports generate tuning FOLDER
    python -m benchmarks.trial_ports generate held-out FOLDER
    python -m benchmarks.trial_ports grade FOLDER [--only 003,017]

The split `tuning` may be graded at will. The split `held-out` has other photos, other models and
more kinds of fault, and is meant to be graded once. Whoever tunes `compare` should read neither
held_out_faults.py nor that split's folder before then.

effects.py defines how the size of a fault is measured, and grade.py defines what counts as right.
"""

import os
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The independent port and its noise are in tests/opencv_port.py and tests/noisy.py.
sys.path.insert(0, str(REPOSITORY / "tests"))
