"""From a model's name to a verified file."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path

from npyolox._base.files import PathLike, file_digest
from npyolox._base.outputs import OutputFile
from npyolox.errors import ModelError
from npyolox.model.file import ModelFile

DEFAULT_MODEL = "yolox-s"
SHAPES_MODEL = Path(__file__).parents[1] / "assets" / "shapes.onnx"
RELEASE_URL = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"

_RETRY_PAUSES = (1, 2, 4)  # seconds
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)

SHA256 = {
    "yolox-nano": "c789161ed43c8269fcd4e67c67eeeb4e80c622da2eb296a20bc6007bd18a0b7d",
    "yolox-tiny": "427cc366d34e27ff7a03e2899b5e3671425c262ea2291f88bb942bc1cc70b0f7",
    "yolox-s": "c5c2d13e59ae883e6af3b45daea64af4833a4951c92d116ec270d9ddbe998063",
    "yolox-m": "21ff6cfdeb53b013bac2249599e55f00bff3cfdfdab37ed7a4620818c1d15b3f",
    "yolox-l": "7860ae79de6c89a3c1eb72ae9a2756c0ccfbe04b7791bb5880afabd97855a411",
    "yolox-x": "c892d7aaf1c4746d8a4d675bec669a4db4f434b4ee1efb654bc9b353379c7c55",
    "yolox-darknet": "10ccc527877c6ee5596929c4b3eee5ad6a78038647260bc9abdfce9a0df55d05",
}


def find_model(model: PathLike | bytes) -> ModelFile:
    """Read ``shapes``, an official name (downloading it on first use) or a path; or take bytes."""
    if isinstance(model, bytes | bytearray | memoryview):
        return ModelFile("the model bytes", bytes(model))
    if model == "shapes":
        return ModelFile.read(SHAPES_MODEL, "heads")
    if isinstance(model, str) and _official_name(model) in SHA256:
        return ModelFile.read(download(model), "megvii")
    if not isinstance(model, str | os.PathLike) or not (path := Path(model)).is_file():
        raise ModelError(
            f"{model!s:.300}: no such model file; give the path of an .onnx file, or one of "
            f"{', '.join(SHA256)}, shapes"
        )
    return ModelFile.read(path)


def download(name: str, folder: PathLike | None = None) -> Path:
    """Return an official model's file in ``folder`` or the cache, fetching it if need be.

    ``NPYOLOX_CACHE`` moves the cache, and ``NPYOLOX_MIRROR`` names another address for the files.
    """
    if (official := _official_name(name)) not in SHA256:
        raise ModelError(f"unknown model {name!r}; choose from {', '.join(SHA256)}")
    path = Path(folder or _cache()) / f"{official.replace('-', '_')}.onnx"
    if path.is_file():
        if file_digest(path) == SHA256[official]:
            return path
        if folder:
            raise ModelError(
                f"{path} exists and is not {official}; move it or choose another folder"
            )

    url = f"{(os.environ.get('NPYOLOX_MIRROR') or RELEASE_URL).rstrip('/')}/{path.name}"
    try:
        with OutputFile(path, overwrite=True).temporary_file() as draft:
            _fetch(url, draft)
            if file_digest(draft) != SHA256[official]:
                raise OSError(0, "what arrived has the wrong SHA-256")
    except OSError as error:  # those of requests are among them
        response = getattr(error, "response", None)
        cause = error.strerror or type(error).__name__
        if response is not None:
            cause = f"HTTP {response.status_code} {response.reason}"
        raise ModelError(
            f"cannot download {official} ({cause}); get {url} another way and put it at {path}, "
            "or set NPYOLOX_MIRROR"
        ) from error
    return path


def _fetch(url: str, target: Path) -> None:
    """Download to a file, trying again if the server is busy or breaks off."""
    import pooch  # slow to import, and seldom needed
    from requests.exceptions import ChunkedEncodingError, HTTPError

    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=1 << 16)
    for pause in _RETRY_PAUSES:
        try:
            downloader(url, str(target), None)
            return
        except HTTPError as error:
            if error.response is None or error.response.status_code not in _PASSING_STATUSES:
                raise
        except ChunkedEncodingError:
            pass
        time.sleep(pause)
    downloader(url, str(target), None)


def _official_name(name: str) -> str:
    return name.lower().replace("_", "-")


def _cache() -> str:
    import platformdirs

    return os.environ.get("NPYOLOX_CACHE") or platformdirs.user_cache_dir("npyolox")
