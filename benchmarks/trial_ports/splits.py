"""The models, photos and kinds of fault of the two splits, and the code that prepares their files.

npyolox is used here only to paint the scenes that the model `shapes` was trained on.
"""

import os
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import TensorProto, helper
from opencv_port import STRIDES, save_with_exif_rotation
from PIL import Image

from npyolox.scenes import make_scene

from . import REPOSITORY
from .held_out_faults import HELD_OUT_FAULTS
from .unknown_faults import TUNING_FAULTS, FaultMaker

# The split `tuning` has the photos of ports/photos.txt and this many more. `held-out` has the rest.
EXTRA_TUNING_PHOTOS = 15
SCENE_COUNT = 36
SCENE_SHAPES = ((480, 640), (640, 480), (360, 640), (427, 640), (500, 375), (400, 400), (333, 500))
# One photo in this many is stored rotated, with an EXIF orientation, for correct ports as well.
PHOTOS_PER_ROTATED_PHOTO = 6


@dataclass(frozen=True)
class Model:
    name: str
    recipe: str = "megvii"
    has_one_class: bool = False  # whether it detects people only


@dataclass(frozen=True)
class Split:
    name: str
    seed: int
    trial_counts: dict[Model, int]
    unknown_faults: tuple[FaultMaker, ...]


MEGVII = Model("nano-megvii-416")
LEGACY = Model("nano-legacy-416", recipe="legacy")
SHAPES = Model("shapes")
PERSON = Model("nano-person-192", has_one_class=True)
MMDEPLOY = Model("nano-mmdeploy-416", has_one_class=True)

TUNING = Split("tuning", 1, {MEGVII: 30, LEGACY: 30, SHAPES: 30}, TUNING_FAULTS)
HELD_OUT = Split(
    "held-out", 3, {MEGVII: 80, PERSON: 80, MMDEPLOY: 80}, TUNING_FAULTS + HELD_OUT_FAULTS
)
SPLITS = {split.name: split for split in (TUNING, HELD_OUT)}


def get_data_folder() -> Path:
    return Path(os.environ["NPYOLOX_TEST_DATA"])


def write_model(model: Model, folder: Path) -> Path:
    """Write the ONNX file that both the port and `compare` run, and return its path."""
    folder.mkdir(exist_ok=True)
    target = folder / f"{model.name}.onnx"
    source_folder = (
        REPOSITORY / "npyolox/assets" if model == SHAPES else get_data_folder() / "models"
    )
    if model == MMDEPLOY:
        onnx.save(cut_at_raw_heads(onnx.load(source_folder / target.name)), target)
    else:
        shutil.copyfile(source_folder / target.name, target)
    return target


def cut_at_raw_heads(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return an MMDeploy export without its decoding and NMS: one map of logits for each stride."""
    graph = model.graph
    convolution_outputs = {
        node.input[1]: node.output[0] for node in graph.node if node.op_type == "Conv"
    }
    weight_shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    input_size = graph.input[0].type.tensor_type.shape.dim[-1].dim_value

    head_names = []
    for level, stride in enumerate(STRIDES):
        weight_names = [
            f"bbox_head.multi_level_conv_{branch}.{level}.weight"
            for branch in ("reg", "obj", "cls")
        ]
        branches = [convolution_outputs[name] for name in weight_names]
        channel_count = sum(weight_shapes[name][0] for name in weight_names)
        head_shape = [1, channel_count, input_size // stride, input_size // stride]
        head_name = f"stride{stride}"
        graph.node.append(helper.make_node("Concat", branches, [head_name], axis=1))
        graph.output.append(helper.make_tensor_value_info(head_name, TensorProto.FLOAT, head_shape))
        head_names.append(head_name)
    return onnx.utils.Extractor(model).extract_model([graph.input[0].name], head_names)


def list_coco_photos(split: Split) -> list[Path]:
    data_folder = get_data_folder()
    photos = sorted((data_folder / "coco/images").glob("*.jpg"))
    tuning_names = (data_folder / "ports/photos.txt").read_text().split()
    other_names = [photo.name for photo in photos if photo.name not in tuning_names]
    tuning_names += random.Random(0).sample(other_names, EXTRA_TUNING_PHOTOS)
    if split == TUNING:
        return [photo for photo in photos if photo.name in tuning_names]
    return [photo for photo in photos if photo.name not in tuning_names]


def write_photos(split: Split, model: Model, folder: Path) -> list[Path]:
    """Write the photos that the trials of a model choose from, and return their paths."""
    folder.mkdir(parents=True)
    if model == SHAPES:
        for seed in range(SCENE_COUNT):
            scene = make_scene(seed, SCENE_SHAPES[seed % len(SCENE_SHAPES)])
            Image.fromarray(scene.image).save(folder / f"scene{seed:02}.jpg", quality=95)
    else:
        for photo in list_coco_photos(split):
            shutil.copyfile(photo, folder / photo.name)

    photos = sorted(folder.iterdir())
    for photo in photos[::PHOTOS_PER_ROTATED_PHOTO]:
        save_with_exif_rotation(Image.open(photo).convert("RGB"), photo)
    return photos
