"""Test the script that installs the benchmarks' peers, with a mock pip that installs nothing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "install_peers.sh"


def write_program_that_does_nothing(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("#!/bin/sh\n")
    path.chmod(0o755)


@pytest.mark.skipif(sys.platform == "win32", reason="the script needs bash")
def test_the_script_opts_out_of_openvino_telemetry_without_running_an_openvino_program(tmp_path):
    # The environment has only these two programs, so the script fails if it runs any other.
    programs = tmp_path / "venv" / "bin"
    write_program_that_does_nothing(programs / "python3")
    write_program_that_does_nothing(programs / "pip")
    environment = {"HOME": str(tmp_path), "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}

    subprocess.run(["bash", SCRIPT, programs.parent], env=environment, check=True)
    assert (tmp_path / "intel" / "openvino_telemetry").read_text() == "0"
