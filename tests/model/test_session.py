"""A loaded model keeps its weights, and works inside another program's process.

That program may change files, reuse buffers, fork, or run on a machine with a broken GPU setup.

The tests use "shapes", the small model that ships with npyolox. The `photos` fixture writes four
generated pictures for that model, photos/0.jpg to photos/3.jpg, into a temporary working folder.
"""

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

MODEL_WITH_OTHER_WEIGHTS = Path(__file__).parents[1] / "data" / "shapes-legacy.onnx"


def save_shapes_model(path, has_external_weights):
    """Save a copy of the shapes model, with its weights in weights.data if they are external."""
    export = Export(SHAPES_MODEL)
    export.save(
        path,
        export.head_maps(),
        save_as_external_data=has_external_weights,
        location="weights.data",
    )


@pytest.mark.parametrize("has_external_weights", [False, True])
def test_a_detector_keeps_its_weights_when_their_files_are_replaced(
    shapes_detector, scene, working_folder, monkeypatch, has_external_weights
):
    save_shapes_model("best.onnx", has_external_weights)
    detector = Detector("best.onnx", threads=2)
    shutil.copy(MODEL_WITH_OTHER_WEIGHTS, "best.onnx")
    Path("weights.data").write_bytes(bytes(500_000))
    monkeypatch.chdir("/")

    # `stream` runs several images at once, with fewer threads for each inference. A new thread
    # count needs a new onnxruntime session, and that session must load the original weights.
    expected = shapes_detector(scene.image)
    for detections in detector.stream([scene.image] * 2):
        assert_detections_close(detections, expected)
    unpickled_detector = pickle.loads(pickle.dumps(detector))
    assert_detections_close(unpickled_detector(scene.image), expected)


def test_external_weights_are_never_taken_from_the_working_folder(working_folder):
    save_shapes_model("model.onnx", has_external_weights=True)
    Path("without-weights").mkdir()
    shutil.copy("model.onnx", "without-weights")
    with pytest.raises(ModelError, match="external weights"):
        Detector("without-weights/model.onnx")


def test_a_stream_accepts_the_same_bytearray_refilled_for_each_image(shapes_detector, photos):
    jpegs = [path.read_bytes() for path in sorted(photos.iterdir())] * 5

    def refill_one_buffer():
        buffer = bytearray()
        for jpeg in jpegs:
            buffer[:] = jpeg
            yield buffer

    for detections, jpeg in zip(shapes_detector.stream(refill_one_buffer()), jpegs, strict=True):
        assert_detections_close(detections, shapes_detector(jpeg))


FORKING_PROGRAM = """
import itertools, os, signal, sys
import npyolox

detector = npyolox.Detector("shapes", threads=3)
expected_count = len(detector("photos/1.jpg"))
stream = detector.stream(itertools.repeat("photos/2.jpg"))
for child_number in range(8):
    next(stream)
    child_pid = os.fork()
    if child_pid == 0:
        signal.alarm(20)  # This ends a child that hangs.
        if child_number % 2 == 0:  # Odd-numbered children exit without using the detector.
            assert len(detector("photos/1.jpg")) == expected_count
        sys.exit(0)
    _, wait_status = os.waitpid(child_pid, 0)
    assert wait_status == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_child_that_is_forked_during_a_stream_can_detect_and_exit(photos):
    command = [sys.executable, "-c", FORKING_PROGRAM]
    process = subprocess.run(command, capture_output=True, timeout=120)
    assert process.returncode == 0, process.stderr


WSGI_APP = """
import npyolox

detector = npyolox.Detector("shapes", threads=2)
detector("photos/1.jpg")  # This starts onnxruntime's threads before gunicorn forks.

def app(environ, start_response):
    start_response("200 OK", [])
    return [detector(environ["wsgi.input"].read()).summary().encode()]
"""


def test_gunicorn_can_fork_and_replace_workers_that_share_a_preloaded_detector(photos):
    pytest.importorskip("gunicorn")
    Path("app.py").write_text(WSGI_APP)
    photo = photos / "1.jpg"
    opener_without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post_photo(url):
        return opener_without_proxy.open(url, photo.read_bytes(), timeout=15).read()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        command = [sys.executable, "-m", "gunicorn", "app:app", "--preload", "--workers", "2"]
        command += ["--max-requests", "20", "--timeout", "20"]
        command += ["--bind", f"fd://{listener.fileno()}"]
        with (
            open("gunicorn.log", "w") as log_file,
            subprocess.Popen(command, stderr=log_file, pass_fds=[listener.fileno()]) as server,
            ThreadPoolExecutor(2) as pool,
        ):
            try:
                responses = set(pool.map(post_photo, [f"http://127.0.0.1:{port}/"] * 200))
            finally:
                server.terminate()

    assert responses == {Detector("shapes")(photo).summary().encode()}
    log = Path("gunicorn.log").read_text()
    # gunicorn replaces a worker after 20 requests, so the 200 requests need about ten workers.
    assert log.count("Booting worker") >= 9
    assert "TIMEOUT" not in log
    assert "SIGKILL" not in log


def test_onnxruntime_threads_do_not_busy_wait_after_an_inference(shapes_detector):
    options = shapes_detector.model._get_session(threads=2).get_session_options()
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"


@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", "TensorrtExecutionProvider"])
def test_a_provider_that_is_listed_but_fails_to_load_is_an_error(
    cli, photos, monkeypatch, provider
):
    # This imitates a GPU build of onnxruntime on a machine that lacks the GPU's libraries.
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [provider])
    result = cli("detect", photos, "-m", "shapes", "--providers", provider)
    assert result.status == 2
    assert result.out == ""
    assert "failed to load" in result.err


def test_a_model_in_ort_format_runs_but_cannot_be_prepared(cli, shapes_detector, scene):
    """ORT is onnxruntime's own model format. `prepare` edits a model's graph, which needs ONNX."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "model.ort"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(SHAPES_MODEL, options)  # This writes model.ort.
    assert_detections_close(Detector("model.ort")(scene.image), shapes_detector(scene.image))
    assert cli("prepare", "model.ort", "-o", "model.onnx").refused("model.ort", "cannot be edited")
