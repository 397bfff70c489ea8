"""The port that every trial runs: the OpenCV port of the tests, with room for unknown faults.

This module imports nothing from npyolox.
"""

import hashlib
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from noisy import NOISES, simulate_low_precision
from opencv_port import IMAGENET_MEAN, IMAGENET_STD, OpenCvPort, list_anchor_strides

# For each photo, [N, 7] rows of x1, y1, x2, y2 (in photo pixels), score, class id and anchor index.
Results = dict[Path, np.ndarray]

# The anchor index of a box that a fault has invented.
NO_ANCHOR = -1
# How many network outputs a port remembers. One output of YOLOX-Nano takes 1.2 MB.
MAX_CACHED_OUTPUTS = 100


@dataclass(frozen=True)
class UnknownFault:
    """A fault that is not in the table of causes: its right description, and how to plant it.

    Attributes:
        summary: A sentence that says what the fault does, with its magnitude.
        kinds: The kinds of difference that describe the fault correctly.
        scope, group: Where the fault is confined to. None accepts any scope, or any group.
        true_causes: Ids of causes that are not required, but would be true of this fault.
        edit_model: Returns the bytes of a changed ONNX model.
        edit_photo: Returns a changed uint8 photo.
        edit_predictions: Changes the ``[anchors, 5 + classes]`` predictions in place, before they
            are decoded. Its second argument is the stride of each anchor.
        edit_results: Changes the finished results of all photos in place.
    """

    summary: str
    kinds: tuple[str, ...]
    scope: str | None = None
    group: str | None = None
    true_causes: tuple[str, ...] = ()
    edit_model: Callable[[bytes], bytes] | None = None
    edit_photo: Callable[[np.ndarray], np.ndarray] | None = None
    edit_predictions: Callable[[np.ndarray, np.ndarray], None] | None = None
    edit_results: Callable[[Results], None] | None = None


class TrialPort(OpenCvPort):
    """An `OpenCvPort` with a noise from `NOISES`, and the recipe `megvii` or `legacy`."""

    def __init__(self, model: bytes, recipe: str, noise: str) -> None:
        mantissa_bits, rounds_everywhere, decoder = NOISES[noise]
        if mantissa_bits is not None:
            model = simulate_low_precision(io.BytesIO(model), mantissa_bits, rounds_everywhere)
        super().__init__(model, decoder=decoder)
        self.uses_legacy_recipe = recipe == "legacy"
        self.unknown_fault: UnknownFault | None = None
        self.cached_outputs: dict[bytes, list[np.ndarray]] = {}

    def detect_all(
        self,
        photos: Sequence[Path],
        known_faults: dict[str, dict[str, Any]],
        unknown_fault: UnknownFault | None = None,
    ) -> Results:
        """Run the port. Each known fault's id maps to the attributes that select its variant."""
        for variant in known_faults.values():
            for attribute, value in variant.items():
                setattr(self, attribute, value)
        self.unknown_fault = unknown_fault
        results = {
            photo: self.detect_with_anchors(photo, list(known_faults))["detections"]
            for photo in photos
        }
        if unknown_fault and unknown_fault.edit_results:
            unknown_fault.edit_results(results)
        return results

    def _read_photo(self, path: Path, faults: list[str]) -> np.ndarray:
        photo = super()._read_photo(path, faults)
        if self.unknown_fault and self.unknown_fault.edit_photo:
            photo = self.unknown_fault.edit_photo(photo)
        return photo[..., ::-1].copy() if self.uses_legacy_recipe else photo

    def _normalize(self, pixels: np.ndarray, faults: list[str]) -> np.ndarray:
        if self.uses_legacy_recipe and "normalization" not in faults:
            return (pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD
        return super()._normalize(pixels, faults)

    def _run_network(self, tensor: np.ndarray, faults: list[str]) -> list[np.ndarray]:
        if "quantized-output" in faults:
            return super()._run_network(tensor, faults)
        # The dict is kept in order of last use, so that its first entry is the one to forget.
        digest = hashlib.sha1(tensor).digest()
        outputs = self.cached_outputs.pop(digest, None) or super()._run_network(tensor, faults)
        self.cached_outputs[digest] = outputs
        if len(self.cached_outputs) > MAX_CACHED_OUTPUTS:
            del self.cached_outputs[next(iter(self.cached_outputs))]
        return outputs

    def _to_probability_rows(self, outputs: list[np.ndarray], faults: list[str]) -> np.ndarray:
        predictions = super()._to_probability_rows(outputs, faults)
        if self.unknown_fault and self.unknown_fault.edit_predictions:
            self.unknown_fault.edit_predictions(predictions, list_anchor_strides(self.input_size))
        return predictions
