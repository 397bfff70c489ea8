"""A model's bytes, read once: what happens to its path afterwards changes nothing."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from npyolox.errors import InputError, ModelError

# In a prepared model, cells whose objectness logit is below this constant may get no classes.
OBJECTNESS_FLOOR_INPUT = "npyolox_floor"
# A model that holds only an input of that name, float32 [1]. Stored in the file, that input would
# make onnxruntime warn other programs; and to build it, every start would have to import onnx.
OBJECTNESS_FLOOR_DECLARATION = (
    b":\x1dZ\x1b\n\rnpyolox_floor\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01"
)

_NOT_ONNX = {
    rb"\Z": "an empty file; download or export it again",
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the model",
    rb"(\xef\xbb\xbf)?\s*<": "an HTML page; download the raw file, not the page that shows it",
    rb"PK\x03\x04|\x80[\x02-\x05]": (
        "a PyTorch checkpoint (.pth) or an archive; export it with YOLOX's tools/export_onnx.py"
    ),
    rb"....TFL3": "a TensorFlow Lite model; use the ONNX export that it was made from",
    rb"[fp]trt": "a TensorRT engine; use the ONNX export that it was built from",
    rb"\xff\xd8\xff|\x89PNG": "a picture; pass the .onnx file as the model",
}


@dataclass(frozen=True, repr=False)
class ModelFile:
    """A whole model in memory.

    Attributes:
        name: What messages call it.
        data: Its ONNX or ORT bytes, with any external weights joined.
        paths: The files that it was read from: its own, then those of external weights.
        known_layout: For one of Megvii's verified releases or the embedded model, which need no
            probe and take the ``megvii`` recipe.
    """

    name: str
    data: bytes
    paths: tuple[Path, ...] = ()
    known_layout: str | None = None
    _joined_digests: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: Path, known_layout: str | None = None) -> ModelFile:
        """Read a file, and the external weights that it names."""
        try:
            data, own = path.read_bytes(), path.absolute()
        except OSError as error:
            raise ModelError(f"{path}: {error.strerror}") from None
        # Importing onnx takes longer than loading a small model, so only if it may be needed.
        if b"location" in data and data.startswith(b"\x08"):
            from npyolox.model.graph import join_external_weights

            with name_model_in_errors(str(path)):
                joined, others = join_external_weights(data, own.parent)
            if others:
                digests = map(_sha256, (data, *map(Path.read_bytes, others)))
                return cls(str(path), joined, (own, *others), known_layout, tuple(digests))
        return cls(str(path), data, (own,), known_layout)

    @property
    def is_onnx(self) -> bool:
        """Whether it has a graph that can be edited, unlike onnxruntime's own .ort format."""
        return self.data.startswith(b"\x08")  # an ONNX file opens with its IR version, field 1

    def with_floor_input(self) -> bytes:
        """Return its bytes, with a prepared model's floor as an input: protobuf merges the two."""
        prepared = self.is_onnx and OBJECTNESS_FLOOR_INPUT.encode() in self.data
        return self.data + OBJECTNESS_FLOOR_DECLARATION if prepared else self.data

    def digests(self) -> list[str]:
        """Return the SHA-256 that each of its files had when it was read."""
        return list(self._joined_digests) or [_sha256(self.data)]

    def what_else(self) -> str | None:
        """Say what a file that does not load is, if it is no ONNX file at all."""
        for pattern, what in _NOT_ONNX.items():
            if re.match(pattern, self.data, re.DOTALL):
                return f"this seems to be {what}"
        if self.is_onnx or self.data[4:8] == b"ORTM":
            return None
        return "this is not an ONNX file; export the model to ONNX"


@contextlib.contextmanager
def name_model_in_errors(name: str) -> Iterator[None]:
    """Blame a model, by name, for what goes wrong within."""
    try:
        yield
    except InputError as error:
        raise ModelError(f"{name}: {error}") from error


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
