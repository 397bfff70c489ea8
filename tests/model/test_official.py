import http.server
import os
import threading
from functools import partial
from pathlib import Path

import pooch
import pytest
from exports import derive

from npyolox import Detector
from npyolox._base.files import file_digest
from npyolox.model import official


@pytest.fixture
def mirror(here, monkeypatch):
    """A server on loopback whose yolox_nano.onnx is pinned in place of the real one."""
    Path("served").mkdir()
    served = derive(official.SHAPES_MODEL, "megvii", here).rename("served/yolox_nano.onnx")
    requests, failures = [], []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(failures.pop()) if failures else super().do_GET()

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory="served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("NPYOLOX_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(official.SHA256, "yolox-nano", file_digest(served))
        monkeypatch.setattr(official, "_RETRY_PAUSES", (0, 0))
        yield served, requests, failures
        server.shutdown()


def test_a_name_downloads_once_and_needs_no_probe(mirror, scene):
    for name in "yolox-nano", "YOLOX_nano":
        detector = Detector(name)
        assert len(detector(scene.image)) == len(scene.xyxy)
    assert mirror[1] == ["/yolox_nano.onnx"]
    assert "official" in detector.info.evidence["recipe"]


def test_a_damaged_cache_is_fetched_again(mirror):
    official.download("yolox-nano").write_bytes(b"x")
    assert official.download("yolox-nano").read_bytes() == mirror[0].read_bytes()


def test_a_wrong_hash_leaves_nothing(mirror, cli):
    mirror[0].write_bytes(b"tampered")
    assert cli("download", "yolox-nano", "-o", "box").refused("wrong SHA-256")
    assert not list(Path("box").iterdir())


def test_a_folder_keeps_a_users_own_file(mirror, cli):
    path = Path(cli("download", "yolox-nano", "-o", "box").out.strip())
    assert path.read_bytes() == mirror[0].read_bytes()
    path.write_bytes(b"fine-tuned")
    assert cli("download", "yolox-nano", "-o", "box").refused("is not yolox-nano")
    assert path.read_bytes() == b"fine-tuned"


def test_offline_says_where_to_get_it_and_where_to_put_it(cli, photos, here):
    where = str(here / ".cache" / "yolox_s.onnx")
    assert cli("detect", photos).refused("offline/yolox_s.onnx", where)
    assert cli("download", "yolox-xxl").refused("yolox-darknet")


def test_a_busy_server_is_tried_again_and_its_status_is_told(mirror, cli):
    mirror[2].extend([503] * 5)
    assert cli("download", "yolox-nano").refused("HTTP 503")
    assert cli("download", "yolox-nano").status == 0
    assert len(mirror[1]) == 6
    assert cli("download", "yolox-tiny").refused("HTTP 404")
    assert len(mirror[1]) == 7


def test_a_download_is_readable_to_others_and_leaves_poochs_logger_alone(mirror):
    level, umask = pooch.get_logger().level, os.umask(0o022)
    try:
        assert official.download("yolox-nano").stat().st_mode & 0o777 == 0o644
    finally:
        os.umask(umask)
    assert pooch.get_logger().level == level
