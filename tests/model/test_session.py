"""A loaded model keeps its weights, and is a good guest in its host's process."""

import os
import pickle
import shutil
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnxruntime
import pytest
from exports import Export

from npyolox import Detector, ModelError
from npyolox.model.official import SHAPES_MODEL
from npyolox.testing import assert_detections_close


@pytest.mark.parametrize("external", [False, True])
def test_the_weights_are_those_that_were_loaded(shapes, scene, here, monkeypatch, external):
    export = Export(SHAPES_MODEL)
    export.save("best.onnx", export.maps(), save_as_external_data=external, location="w.data")
    detector = Detector("best.onnx", threads=2)
    shutil.copy(Path(__file__).parents[1] / "data/shapes-legacy.onnx", "best.onnx")
    Path("w.data").write_bytes(bytes(500_000))
    monkeypatch.chdir("/")
    for found in (
        *detector.stream([scene.image] * 2),
        pickle.loads(pickle.dumps(detector))(scene.image),
    ):
        assert_detections_close(found, shapes(scene.image))


def test_one_reused_bytearray(shapes, photos):
    files, buffer = [path.read_bytes() for path in sorted(photos.iterdir())] * 5, bytearray()

    def frames():
        for data in files:
            buffer[:] = data
            yield buffer

    for found, data in zip(shapes.stream(frames()), files, strict=True):
        assert_detections_close(found, shapes(data))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_children_detect_and_exit_though_forked_during_a_stream(photos):
    script = """
import itertools, os, signal, sys, threading, npyolox
detector = npyolox.Detector("shapes", threads=3)
count = len(detector("photos/1.jpg"))
stream = detector.stream(itertools.repeat("photos/2.jpg"))
for child in range(8):
    next(stream)
    if not (pid := os.fork()):
        signal.alarm(20)
        sys.exit(0 if child % 2 or len(detector("photos/1.jpg")) == count else 1)
    assert os.waitpid(pid, 0)[1] == 0
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_a_preloaded_gunicorn_app_recycles_its_workers(photos):
    pytest.importorskip("gunicorn")
    Path("app.py").write_text("""
import npyolox
detector = npyolox.Detector("shapes", threads=2)
detector("photos/1.jpg")
def app(environ, respond):
    respond("200 OK", [])
    return [detector(environ["wsgi.input"].read()).summary().encode()]
""")
    opener, photo = urllib.request.build_opener(urllib.request.ProxyHandler({})), photos / "1.jpg"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        options = f"--preload -w 2 --max-requests 20 -t 20 -b fd://{listener.fileno()} app:app"
        command = [sys.executable, "-m", "gunicorn", *options.split()]
        with (
            open("log", "w") as log,
            subprocess.Popen(command, stderr=log, pass_fds=[listener.fileno()]) as server,
            ThreadPoolExecutor(2) as pool,
        ):
            try:
                post = lambda _: opener.open(address, photo.read_bytes(), timeout=15).read()  # noqa: E731
                answers = set(pool.map(post, range(200)))
            finally:
                server.terminate()
    text = Path("log").read_text()
    assert answers == {Detector("shapes")(photo).summary().encode()}
    assert text.count("Booting worker") >= 9
    assert "TIMEOUT" not in text
    assert "SIGKILL" not in text


def test_threads_stop_spinning_after_a_call(shapes):
    options = shapes.model._session(2).get_session_options()
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"


@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", "TensorrtExecutionProvider"])
def test_a_provider_that_is_listed_but_does_not_load(cli, photos, monkeypatch, provider):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [provider])
    run = cli("detect", photos, "-m", "shapes", "--providers", provider)
    assert (run.status, run.out) == (2, "")
    assert "failed to load" in run.err


def test_an_ort_file_runs_and_cannot_be_prepared(cli, shapes, scene):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "m.ort"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(SHAPES_MODEL, options)
    assert_detections_close(Detector("m.ort")(scene.image), shapes(scene.image))
    assert cli("prepare", "m.ort", "-o", "m.onnx").refused("m.ort", "cannot be edited")


def test_external_weights_are_never_taken_from_the_working_folder(here):
    export = Export(SHAPES_MODEL)
    export.save("m.onnx", export.maps(), save_as_external_data=True, location="w.data")
    Path("sub").mkdir()
    with pytest.raises(ModelError, match="external weights"):
        Detector(shutil.copy("m.onnx", "sub"))
