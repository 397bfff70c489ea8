#!/usr/bin/env bash
# Installs npyolox and its peers, PyTorch among them, in .venv-peers (about 6 GB).
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${1:-.venv-peers}
python3 -m venv "$venv"
"$venv/bin/pip" install -e ".[test]" torch torchvision powerboxes openvino \
    loguru ninja psutil setuptools tabulate thop wheel
# Its pinned requirements no longer install, and its build imports torch.
"$venv/bin/pip" install --no-deps --no-build-isolation yolox==0.3.0
# Without its requirements, which would add a second OpenCV.
"$venv/bin/pip" install --no-deps sahi shapely pybboxes fire terminaltables click
"$venv/bin/opt_in_out" --opt_out  # of OpenVINO's telemetry
