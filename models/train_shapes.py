"""Train the embedded `shapes` model, or a variant of it under another recipe.

Needs PyTorch and onnx. See README.md in this folder for the commands behind the shipped files.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from npyolox import preprocess
from npyolox.scenes import CLASS_NAMES, make_scene

SIZE = 256
STRIDES = (8, 16, 32)
# The sizes, in pixels, that each level learns. They overlap so that levels compete in NMS.
LEVEL_SIZES = ((0, 56), (40, 112), (80, 1000))
MOST_SHAPES = 12
FIRST_TRAINING_SEED = 1_000_000  # lower seeds are left for tests


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
        nn.SiLU(),
    )


def separable(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(conv(inputs, inputs, kernel, stride, inputs), conv(inputs, outputs, 1))


class Residual(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


class Head(nn.Module):
    """A decoupled head: one branch for the class, one for the box and objectness."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.class_branch, self.box_branch = separable(width, width), separable(width, width)
        self.box, self.objectness = nn.Conv2d(width, 4, 1), nn.Conv2d(width, 1, 1)
        self.classes = nn.Conv2d(width, len(CLASS_NAMES), 1)
        for layer in (self.objectness, self.classes):
            nn.init.constant_(layer.bias, -4.6)  # a prior of 1%, as in YOLOX

    def forward(self, x: Tensor) -> Tensor:
        located = self.box_branch(x)
        classes = self.classes(self.class_branch(x))
        return torch.cat([self.box(located), self.objectness(located), classes], 1)


class Network(nn.Module):
    """A Focus stem, a backbone, a top-down and bottom-up neck, and three heads."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(conv(12, 16, 3, 2))
        self.stage8 = nn.Sequential(conv(16, 32, 3, 2), Residual(conv(32, 32)))
        self.stage16 = nn.Sequential(conv(32, 48, 3, 2), Residual(separable(48, 48, 5)))
        self.stage32 = nn.Sequential(
            separable(48, 80, 3, 2), Residual(separable(80, 80, 5)), separable(80, 48, 5)
        )
        self.down16 = nn.Sequential(conv(96, 48, 1), separable(48, 48))
        self.down8 = nn.Sequential(conv(80, 32, 1), separable(32, 32))
        self.shrink8, self.shrink16 = separable(32, 48, 3, 2), separable(48, 48, 3, 2)
        self.up16, self.up32 = separable(48, 48), separable(48, 48)
        self.heads = nn.ModuleList([Head(32), Head(48), Head(48)])

    def forward(self, x: Tensor) -> list[Tensor]:
        focus = torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1)
        at8 = self.stage8(self.stem(focus))
        at16 = self.stage16(at8)
        at32 = self.stage32(at16)
        at16 = self.down16(torch.cat([functional.interpolate(at32, scale_factor=2.0), at16], 1))
        at8 = self.down8(torch.cat([functional.interpolate(at16, scale_factor=2.0), at8], 1))
        at16 = self.up16(at16 + self.shrink8(at8))
        at32 = self.up32(at32 + self.shrink16(at16))
        return [head(level) for head, level in zip(self.heads, (at8, at16, at32), strict=True)]


def make_batch(rng: np.random.Generator, recipe: str, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return inputs ``[B, 3, H, W]``, boxes ``[B, M, 4]`` and classes ``[B, M]``, -1 for none."""
    inputs = np.empty((size, 3, SIZE, SIZE), np.float32)
    boxes = np.zeros((size, MOST_SHAPES, 4), np.float32)
    classes = np.full((size, MOST_SHAPES), -1)
    for item in range(size):
        long_side = rng.choice([SIZE, rng.integers(200, 640)], p=[0.7, 0.3])
        shape = rng.permutation([long_side, int(long_side * min(1, rng.uniform(0.5, 1.2)))])
        seed, count = rng.integers(FIRST_TRAINING_SEED, 2**62), rng.integers(MOST_SHAPES + 1)
        scene = make_scene(seed, tuple(shape.tolist()), count)
        inputs[item], letterbox = preprocess(scene.image, SIZE, recipe)
        boxes[item, : len(scene.xyxy)] = letterbox.to_input(scene.xyxy)
        classes[item, : len(scene.xyxy)] = scene.class_id
    return torch.from_numpy(inputs), torch.from_numpy(boxes), torch.from_numpy(classes)


def level_loss(head: Tensor, level: int, boxes: Tensor, classes: Tensor) -> tuple[Tensor, int]:
    """Return one head's summed loss and its number of positive anchors."""
    stride, (smallest, largest) = STRIDES[level], LEVEL_SIZES[level]
    rows = head.float().flatten(2).transpose(1, 2)
    cells = torch.cartesian_prod(*map(torch.arange, head.shape[2:])).flip(1)
    centres, sides = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    sizes = sides.prod(-1).sqrt()
    # An anchor learns the nearest shape of its level's sizes whose centre is close by.
    distance = ((cells + 0.5)[None, :, None] - centres[:, None] / stride).abs().amax(-1)
    eligible = (classes >= 0) & (sizes >= smallest) & (sizes < largest)
    distance, nearest = distance.masked_fill(~eligible[:, None], 99).min(-1)
    positive = distance < 1.1
    item, anchor = positive.nonzero(as_tuple=True)
    shape, chosen = nearest[item, anchor], rows[item, anchor]

    centre, side = centres[item, shape] / stride - cells[anchor], sides[item, shape] / stride
    found_centre, found_side = chosen[:, :2], chosen[:, 2:4].clamp(max=6).exp()
    low = torch.maximum(centre - side / 2, found_centre - found_side / 2)
    high = torch.minimum(centre + side / 2, found_centre + found_side / 2)
    shared = (high - low).clamp(min=0).prod(1)
    iou = shared / (side.prod(1) + found_side.prod(1) - shared)
    class_target = (
        functional.one_hot(classes[item, shape], len(CLASS_NAMES)) * iou.detach()[:, None]
    )
    entropy = functional.binary_cross_entropy_with_logits
    loss = (
        5 * (1 - iou**2).sum()
        + (chosen[:, :4] - torch.cat([centre, side.log()], 1)).abs().sum()
        + 2 * entropy(rows[..., 4], positive.float(), reduction="sum")
        + 2 * entropy(chosen[:, 5:], class_target, reduction="sum")
    )
    return loss, len(item)


def train(recipe: str, steps: int, seed: int) -> Network:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    network = Network().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, steps, pct_start=0.1)
    for step in range(steps):
        inputs, boxes, classes = make_batch(rng, recipe, 16)
        heads = network(inputs.contiguous(memory_format=torch.channels_last))
        losses, counts = zip(
            *(level_loss(head, level, boxes, classes) for level, head in enumerate(heads)),
            strict=True,
        )
        loss = sum(losses) / max(sum(counts), 1)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 10)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return network.eval()


def export(network: Network, path: Path) -> None:
    """Write three raw heads. Only class names are stored: the rest is left to recognition."""
    torch.onnx.export(
        network,
        (torch.zeros(1, 3, SIZE, SIZE),),
        path,
        input_names=["images"],
        output_names=[f"stride{stride}" for stride in STRIDES],
        opset_version=13,
        dynamo=False,
    )
    model = onnx.load(path)
    for node in model.graph.node:
        node.name = ""
    onnx.helper.set_model_props(model, {"names": json.dumps(CLASS_NAMES)})
    onnx.save(model, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--recipe", default="megvii")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # the order of sums, and so the weights, depend on the thread count
    export(train(arguments.recipe, arguments.steps, arguments.seed), arguments.output)


if __name__ == "__main__":
    main()
