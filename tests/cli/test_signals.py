"""Test that SIGTERM lets a command clean up, and that the library leaves signals alone."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from npyolox.cli.signals import stop_on_signals

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows cannot catch SIGTERM")

EXIT_STATUS_AFTER_SIGTERM = 143

# This program is the npyolox command, which sends itself SIGTERM when it calls a certain function.
TERMINATED_COMMAND = """
import os, signal, sys
from npyolox.cli.main import main
from {module} import {owner} as owner

owner.{function} = lambda *arguments, **options: os.kill(os.getpid(), signal.SIGTERM)
sys.exit(main())
"""


def run_until(module, owner, function, *arguments):
    """Run a command with its temporary folder in the working directory, and return the process."""
    Path("temporary").mkdir()
    code = TERMINATED_COMMAND.format(module=module, owner=owner, function=function)
    environment = {**os.environ, "TMPDIR": os.path.abspath("temporary")}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (("npyolox._base", "outputs", "sync_to_disk"), []),
        (("onnxruntime", "quantization", "quantize_static"), ["--int8", "--photos", "photos"]),
    ],
    ids=["while writing the model", "while quantising"],
)
def test_sigterm_during_prepare_leaves_no_temporary_file(photos, step, options):
    for index in range(4, 12):  # Quantisation needs more than four photos.
        (photos / f"{index}.jpg").hardlink_to(photos / f"{index % 4}.jpg")
    process = run_until(*step, "prepare", "shapes", "-o", "fast.onnx", *options)
    assert process.returncode == EXIT_STATUS_AFTER_SIGTERM
    assert process.stderr.endswith("npyolox: interrupted\n")
    assert sorted(os.listdir()) == ["photos", "temporary"]
    assert os.listdir("temporary") == []


def test_sigterm_during_detect_says_how_to_finish(photos):
    step = ("npyolox.deploy.jobs.writer", "ResultWriter", "finish")
    process = run_until(*step, "detect", "photos", "-m", "shapes", "-o", "out")
    assert process.returncode == EXIT_STATUS_AFTER_SIGTERM
    assert process.stderr == "npyolox: interrupted; to finish, run it again with --resume\n"


def test_a_command_that_is_stuck_on_a_pipe_still_ends(working_folder):
    os.mkfifo("photo.jpg")
    code = "import sys; from npyolox.cli import main, signals; "
    code += "signals._MAX_CLEANUP_SECONDS = 0.2; sys.exit(main.main())"
    command = [sys.executable, "-c", code, "detect", "photo.jpg", "-m", "shapes"]
    # Opening the pipe returns once the command has opened it too. The command then waits for data.
    with subprocess.Popen(command) as process, open("photo.jpg", "wb"):
        process.terminate()
        assert process.wait(timeout=30) == -signal.SIGTERM


def test_a_command_restores_the_handler_that_it_found(detect):
    handler = signal.getsignal(signal.SIGTERM)
    assert detect("photos/1.jpg").status == 0
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize("first_signal", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("second_signal", [signal.SIGINT, signal.SIGTERM])
def test_a_second_signal_reaches_the_handler_that_interrupts_a_command(first_signal, second_signal):
    calls = []
    original_handler = signal.signal(second_signal, lambda *_: calls.append("interrupt"))
    try:
        with stop_on_signals(lambda: calls.append("stop")):
            signal.raise_signal(first_signal)
            signal.raise_signal(second_signal)
    finally:
        signal.signal(second_signal, original_handler)
    assert calls == ["stop", "interrupt"]
