import shutil

import numpy as np
import pytest
from opencv_port import save_with_exif_rotation
from PIL import Image

from npyolox import Detector
from npyolox.scenes import make_scene


@pytest.fixture(scope="module")
def megvii():
    return Detector("shapes", preset="megvii", threads=1)


@pytest.fixture(scope="module")
def folder(real_data, tmp_path_factory):
    """The 24 COCO photos on which the real ports were run."""
    path = tmp_path_factory.mktemp("photos")
    for name in (real_data / "ports/photos.txt").read_text().split():
        shutil.copy(real_data / "coco/images" / name, path)
    return path


@pytest.fixture(scope="module")
def nano(real_data):
    return real_data / "models/nano-megvii-416.onnx"


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """A picture that the model is unsure about, so that every convention matters."""
    layers = [make_scene(seed, (300, 400), 30).image for seed in (5, 6, 7)]
    picture = Image.fromarray(np.mean(layers, axis=0).astype(np.uint8))
    return save_with_exif_rotation(picture, tmp_path_factory.mktemp("busy") / "busy.jpg")
