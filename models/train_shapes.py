"""Train `shapes`, the tiny model that ships inside the package, and export it to ONNX.

The model is a small YOLOX-style network that detects the coloured shapes drawn by
`npyolox.scenes.make_scene`. The tests also use variants of the model that were trained with another
--recipe, that is, another set of pre-processing rules such as the channel order. The script needs
PyTorch and onnx. README.md in this folder gives the commands that produced the shipped files.

All sizes, loss weights and optimiser settings here are chosen values; no search for the best ones
is recorded. In the shapes below, B is the batch size and C the number of classes.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from npyolox import preprocess
from npyolox.scenes import CLASS_NAMES, make_scene


class Level(NamedTuple):
    """One output grid of the network, and the range of object sizes that it is trained to detect.

    Each cell of the grid is called an anchor. An object's size is the square root of the area of
    its box, in input pixels.
    """

    stride: int
    min_object_size: int
    max_object_size: int


INPUT_SIZE = 256
# The size ranges overlap, so that two levels detect some objects and NMS has duplicates to remove.
LEVELS = (Level(8, 0, 56), Level(16, 40, 112), Level(32, 80, 1000))

BATCH_SIZE = 16
MAX_OBJECTS_PER_SCENE = 12
FIRST_TRAINING_SEED = 1_000_000  # the scenes with lower seeds are reserved for tests
NO_OBJECT = -1  # the class id that pads a scene's list of objects to MAX_OBJECTS_PER_SCENE

# An anchor is positive, which means that it must detect an object, if the object's centre is less
# than this many grid cells from the anchor's centre on both axes.
MAX_CENTRE_DISTANCE = 1.1
# As in YOLOX, the objectness and class logits start at this value, which is a probability of 1%.
INITIAL_SCORE_BIAS = -4.6
# Predicted log sizes are limited to this value, so that their exponential stays finite.
MAX_LOG_SIZE = 6

# The weights of the loss terms, relative to the L1 loss on the raw box outputs.
IOU_LOSS_WEIGHT = 5
OBJECTNESS_LOSS_WEIGHT = 2
CLASS_LOSS_WEIGHT = 2

MAX_LEARNING_RATE = 8e-3
WARM_UP_FRACTION = 0.1  # of all training steps
WEIGHT_DECAY = 0.02
MAX_GRADIENT_NORM = 10

# The channels that a head predicts for each anchor.
CENTRE_OFFSET = slice(0, 2)
LOG_SIZE = slice(2, 4)
BOX = slice(0, 4)
OBJECTNESS = 4
CLASSES = slice(5, None)


def conv_block(
    in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1, groups: int = 1
) -> nn.Module:
    """Return a convolution followed by batch normalisation and SiLU."""
    return nn.Sequential(
        nn.Conv2d(
            in_channels,
            out_channels,
            kernel,
            stride,
            padding=kernel // 2,
            groups=groups,
            bias=False,
        ),
        nn.BatchNorm2d(out_channels),
        nn.SiLU(),
    )


def separable_block(
    in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1
) -> nn.Module:
    """Return a depthwise convolution block followed by a 1x1 convolution block."""
    return nn.Sequential(
        conv_block(in_channels, in_channels, kernel, stride, groups=in_channels),
        conv_block(in_channels, out_channels, kernel=1),
    )


def focus(images: Tensor) -> Tensor:
    """Turn each 2x2 block of pixels into 12 channels, as YOLOX's Focus layer does."""
    top_left = images[..., 0::2, 0::2]
    bottom_left = images[..., 1::2, 0::2]
    top_right = images[..., 0::2, 1::2]
    bottom_right = images[..., 1::2, 1::2]
    return torch.cat([top_left, bottom_left, top_right, bottom_right], dim=1)


def upsample_and_join(coarse: Tensor, fine: Tensor) -> Tensor:
    """Double the resolution of the coarse features, and concatenate the fine features."""
    return torch.cat([functional.interpolate(coarse, scale_factor=2.0), fine], dim=1)


class Residual(nn.Module):
    """Adds a module's input to its output."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, features: Tensor) -> Tensor:
        return features + self.body(features)


class Head(nn.Module):
    """A decoupled head: one branch predicts the classes, and another the box and objectness."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.class_branch = separable_block(channels, channels)
        self.box_branch = separable_block(channels, channels)
        self.box = nn.Conv2d(channels, 4, kernel_size=1)
        self.objectness = nn.Conv2d(channels, 1, kernel_size=1)
        self.classes = nn.Conv2d(channels, len(CLASS_NAMES), kernel_size=1)
        nn.init.constant_(self.objectness.bias, INITIAL_SCORE_BIAS)
        nn.init.constant_(self.classes.bias, INITIAL_SCORE_BIAS)

    def forward(self, features: Tensor) -> Tensor:
        """Return ``[B, 5 + C, h, w]`` raw outputs: the box, the objectness and the classes."""
        box_features = self.box_branch(features)
        class_logits = self.classes(self.class_branch(features))
        return torch.cat(
            [self.box(box_features), self.objectness(box_features), class_logits], dim=1
        )


class Network(nn.Module):
    """A Focus stem, a backbone, a top-down and bottom-up neck, and three heads.

    The number in the name of a layer or a variable is the stride of its features. Renaming or
    reordering the layers would change the exported file: it holds their names, and the layers draw
    their random initial weights in the order in which they are created.
    """

    def __init__(self) -> None:
        super().__init__()
        # The backbone.
        self.stem = nn.Sequential(conv_block(12, 16, stride=2))
        self.stage8 = nn.Sequential(conv_block(16, 32, stride=2), Residual(conv_block(32, 32)))
        self.stage16 = nn.Sequential(
            conv_block(32, 48, stride=2), Residual(separable_block(48, 48, kernel=5))
        )
        self.stage32 = nn.Sequential(
            separable_block(48, 80, stride=2),
            Residual(separable_block(80, 80, kernel=5)),
            separable_block(80, 48, kernel=5),
        )
        # The top-down path of the neck, from coarse to fine. "down" does not mean downsampling.
        self.down16 = nn.Sequential(conv_block(96, 48, kernel=1), separable_block(48, 48))
        self.down8 = nn.Sequential(conv_block(80, 32, kernel=1), separable_block(32, 32))
        # The bottom-up path, from fine to coarse. Each `shrink` layer halves the resolution, and is
        # named after the stride of its input.
        self.shrink8 = separable_block(32, 48, stride=2)
        self.shrink16 = separable_block(48, 48, stride=2)
        self.up16 = separable_block(48, 48)
        self.up32 = separable_block(48, 48)
        self.heads = nn.ModuleList([Head(32), Head(48), Head(48)])

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the raw output of each level's head, for ``[B, 3, H, W]`` images."""
        backbone8 = self.stage8(self.stem(focus(images)))
        backbone16 = self.stage16(backbone8)
        backbone32 = self.stage32(backbone16)
        top_down16 = self.down16(upsample_and_join(backbone32, backbone16))
        neck8 = self.down8(upsample_and_join(top_down16, backbone8))
        neck16 = self.up16(top_down16 + self.shrink8(neck8))
        neck32 = self.up32(backbone32 + self.shrink16(neck16))
        return [
            head(features)
            for head, features in zip(self.heads, [neck8, neck16, neck32], strict=True)
        ]


class Batch(NamedTuple):
    """Pre-processed scenes. Each has `MAX_OBJECTS_PER_SCENE` slots of one object each."""

    images: Tensor  # [B, 3, H, W]
    boxes: Tensor  # [B, slots, 4]: x1, y1, x2, y2 in input pixels
    class_ids: Tensor  # [B, slots]: NO_OBJECT in the unused slots


def pick_scene_shape(rng: np.random.Generator) -> tuple[int, int]:
    """Return a random (height, width), so that the model sees both resizing and padding."""
    # 70% of the scenes have the input's size on their long side, and so need no resizing.
    long_side = rng.choice([INPUT_SIZE, rng.integers(200, 640)], p=[0.7, 0.3])
    aspect_ratio = min(1, rng.uniform(0.5, 1.2))  # every draw above 1 gives a square scene
    height, width = rng.permutation([long_side, int(long_side * aspect_ratio)]).tolist()
    return height, width


def make_batch(rng: np.random.Generator, recipe: str) -> Batch:
    """Generate new random scenes, and pre-process them by the rules that ``recipe`` names."""
    images = np.empty((BATCH_SIZE, 3, INPUT_SIZE, INPUT_SIZE), np.float32)
    boxes = np.zeros((BATCH_SIZE, MAX_OBJECTS_PER_SCENE, 4), np.float32)
    class_ids = np.full((BATCH_SIZE, MAX_OBJECTS_PER_SCENE), NO_OBJECT)
    for i in range(BATCH_SIZE):
        scene_shape = pick_scene_shape(rng)
        scene_seed = rng.integers(FIRST_TRAINING_SEED, 2**62)
        max_objects = rng.integers(MAX_OBJECTS_PER_SCENE + 1)
        scene = make_scene(scene_seed, scene_shape, max_objects)
        images[i], letterbox = preprocess(scene.image, INPUT_SIZE, recipe)
        object_count = len(scene.xyxy)
        boxes[i, :object_count] = letterbox.to_input(scene.xyxy)
        class_ids[i, :object_count] = scene.class_id
    return Batch(torch.from_numpy(images), torch.from_numpy(boxes), torch.from_numpy(class_ids))


class Targets(NamedTuple):
    """What one level should predict. The last three fields have a row for each positive anchor."""

    is_positive: Tensor  # [B, anchors]: whether the anchor should detect an object
    centre_offsets: Tensor  # from the cell's top-left corner to the object's centre, in cells
    sizes: Tensor  # the object's width and height, in cells
    class_ids: Tensor


def assign_targets(batch: Batch, level: Level) -> Targets:
    """Assign to each anchor the nearest object in the level's size range, if one is close."""
    cell_numbers = torch.arange(INPUT_SIZE // level.stride)
    # The product lists (y, x) row by row, and the flip turns each pair into (x, y).
    cells = torch.cartesian_prod(cell_numbers, cell_numbers).flip(1)

    top_left, bottom_right = batch.boxes[..., :2], batch.boxes[..., 2:]
    centres = (top_left + bottom_right) / 2
    box_sizes = bottom_right - top_left
    object_sizes = box_sizes.prod(dim=-1).sqrt()
    belongs_to_level = (
        (batch.class_ids != NO_OBJECT)
        & (object_sizes >= level.min_object_size)
        & (object_sizes < level.max_object_size)
    )

    # The distances are [B, anchors, slots]. Each is the larger of the distances in x and in y.
    cell_centres = cells + 0.5
    distances = (cell_centres[None, :, None] - centres[:, None] / level.stride).abs().amax(dim=-1)
    distances = distances.masked_fill(~belongs_to_level[:, None], torch.inf)
    nearest_distances, nearest_slots = distances.min(dim=-1)
    is_positive = nearest_distances < MAX_CENTRE_DISTANCE

    image_indices, anchor_indices = is_positive.nonzero(as_tuple=True)
    slots = nearest_slots[image_indices, anchor_indices]
    return Targets(
        is_positive,
        centre_offsets=centres[image_indices, slots] / level.stride - cells[anchor_indices],
        sizes=box_sizes[image_indices, slots] / level.stride,
        class_ids=batch.class_ids[image_indices, slots],
    )


def compute_ious(positives: Tensor, targets: Targets) -> Tensor:
    """Return the IoU of each positive anchor's predicted box with its target box.

    ``positives`` holds the raw ``[positive anchors, 5 + C]`` predictions. Both boxes are measured
    in cells, from the top-left corner of the anchor's cell.
    """
    centres = positives[:, CENTRE_OFFSET]
    sizes = positives[:, LOG_SIZE].clamp(max=MAX_LOG_SIZE).exp()
    overlap_start = torch.maximum(targets.centre_offsets - targets.sizes / 2, centres - sizes / 2)
    overlap_end = torch.minimum(targets.centre_offsets + targets.sizes / 2, centres + sizes / 2)
    intersections = (overlap_end - overlap_start).clamp(min=0).prod(dim=1)
    return intersections / (targets.sizes.prod(dim=1) + sizes.prod(dim=1) - intersections)


def compute_level_loss(head_output: Tensor, targets: Targets) -> Tensor:
    """Return the loss of one level's ``[B, 5 + C, h, w]`` output, summed over its anchors."""
    predictions = head_output.float().flatten(2).transpose(1, 2)  # [B, anchors, 5 + C]
    positives = predictions[targets.is_positive]
    ious = compute_ious(positives, targets)
    box_targets = torch.cat([targets.centre_offsets, targets.sizes.log()], dim=1)
    # As in YOLOX, the target of the correct class is the IoU, so that better boxes score higher.
    class_targets = functional.one_hot(targets.class_ids, len(CLASS_NAMES)) * ious.detach()[:, None]

    iou_loss = (1 - ious**2).sum()
    l1_loss = (positives[:, BOX] - box_targets).abs().sum()
    objectness_loss = functional.binary_cross_entropy_with_logits(
        predictions[..., OBJECTNESS], targets.is_positive.float(), reduction="sum"
    )
    class_loss = functional.binary_cross_entropy_with_logits(
        positives[:, CLASSES], class_targets, reduction="sum"
    )
    return (
        IOU_LOSS_WEIGHT * iou_loss
        + l1_loss
        + OBJECTNESS_LOSS_WEIGHT * objectness_loss
        + CLASS_LOSS_WEIGHT * class_loss
    )


def compute_loss(head_outputs: list[Tensor], batch: Batch) -> Tensor:
    """Return the loss of all levels, divided by the number of positive anchors."""
    level_losses = []
    positive_count = 0
    for head_output, level in zip(head_outputs, LEVELS, strict=True):
        targets = assign_targets(batch, level)
        level_losses.append(compute_level_loss(head_output, targets))
        positive_count += len(targets.class_ids)
    return sum(level_losses) / max(positive_count, 1)


def train(recipe: str, steps: int, seed: int) -> Network:
    """Train a new network on a new batch at every step, and return it in evaluation mode."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    network = Network().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, MAX_LEARNING_RATE, total_steps=steps, pct_start=WARM_UP_FRACTION
    )
    for step in range(steps):
        batch = make_batch(rng, recipe)
        head_outputs = network(batch.images.contiguous(memory_format=torch.channels_last))
        loss = compute_loss(head_outputs, batch)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return network.eval()


def export(network: Network, path: Path) -> None:
    """Write the network as an ONNX model that outputs the undecoded tensor of each level.

    The metadata holds only the class names, so that npyolox has to recognise the pre-processing
    and the arrangement of the outputs, as it does for a user's model.
    """
    torch.onnx.export(
        network,
        (torch.zeros(1, 3, INPUT_SIZE, INPUT_SIZE),),
        path,
        input_names=["images"],
        output_names=[f"stride{level.stride}" for level in LEVELS],
        opset_version=13,
        dynamo=False,
    )
    model = onnx.load(path)
    for node in model.graph.node:
        node.name = ""  # node names are optional, and the file is smaller without them
    onnx.helper.set_model_props(model, {"names": json.dumps(CLASS_NAMES)})
    onnx.save(model, path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the `shapes` model, and export it to ONNX.")
    parser.add_argument("output", type=Path, help="the ONNX file to write")
    parser.add_argument("--recipe", default="megvii", help="the pre-processing rules to train with")
    parser.add_argument("--steps", type=int, default=5000, help="the number of training batches")
    parser.add_argument("--seed", type=int, default=0, help="seeds the weights and the scenes")
    arguments = parser.parse_args()
    # The thread count changes the order of floating-point sums, and therefore the trained weights.
    torch.set_num_threads(1)
    network = train(arguments.recipe, arguments.steps, arguments.seed)
    export(network, arguments.output)


if __name__ == "__main__":
    main()
