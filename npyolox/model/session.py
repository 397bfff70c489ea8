"""A model, loaded into onnxruntime. No other module runs one."""

from __future__ import annotations

import ctypes
import json
import os
import tempfile
import threading
import timeit
import uuid
import weakref
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npyolox._base.arrays import Array
from npyolox.errors import InputError, ModelError
from npyolox.model.file import OBJECTNESS_FLOOR_INPUT, ModelFile

# onnxruntime's own builds report usage to Microsoft unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf

Providers = Sequence[str | tuple[str, dict[str, Any]]] | str | None

_WARM_RUNS = 3  # the first runs spend their time on fresh memory
_FOCUSED = 12  # channels, once each 2x2 pixels have become one
_DTYPES = {
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
    "tensor(double)": "float64",
    "tensor(uint8)": "uint8",
}

_LOADED: weakref.WeakSet[Model] = weakref.WeakSet()
# A process pool unpickles a detector for each task and drops it after, so the last few are kept.
_UNPICKLED: dict[uuid.UUID, Model] = {}
_KEPT_UNPICKLED = 3


class Model:
    """A network, run on float32 ``[B, 3, H, W]`` whatever its input really takes.

    Its errors do not name it: callers do, with `naming`.

    Attributes:
        dtype: The type of the model's input.
        channels_last: Whether that input is NHWC.
        focused: Whether it takes ``[B, 12, H/2, W/2]``, with Focus left outside the graph.
        batch: Its fixed batch size, or ``None``.
        size: Its (height, width), with ``None`` for a dynamic side.
        inputs, outputs: Name, type and shape as the model declares them.
        metadata: The model's key-value pairs.
    """

    def __init__(self, file: ModelFile, threads: int, providers: Providers = None) -> None:
        self.file, self.threads = file, threads
        self._token = uuid.uuid4()
        self.requested_providers = check_providers(providers)
        self._forget_sessions()

        session = self._session(threads)
        self.providers: list[str] = session.get_providers()
        self.metadata: dict[str, str] = session.get_modelmeta().custom_metadata_map
        self.inputs, self.outputs = (
            [{"name": port.name, "type": port.type, "shape": port.shape} for port in ports]
            for ports in (session.get_inputs(), session.get_outputs())
        )
        self._has_floor = any(
            i.name == OBJECTNESS_FLOOR_INPUT for i in session.get_overridable_initializers()
        )

        # PaddleDetection also takes the photo's scale and size, as [B, 2] each.
        images = [port for port in self.inputs if port["shape"][1:] != [2]]
        self._pairs = [port["name"] for port in self.inputs if port not in images]
        declared = images[0]["shape"] if len(images) == 1 else []
        shape = [side if isinstance(side, int) and side > 0 else None for side in declared]
        if (
            len(shape) != 4
            or images[0]["type"] not in _DTYPES
            or {shape[1], shape[3]}.isdisjoint({3, _FOCUSED, None})
            or not set(self._pairs) <= {"scale_factor", "im_shape"}
        ):
            listed = ", ".join(f"{port['type']} {port['shape']}" for port in self.inputs)
            raise ModelError(
                f"it takes {listed or 'nothing'}, but a YOLOX export takes one image, "
                "[B, 3, H, W] or [B, H, W, 3], as floats or uint8"
            )
        self.input_name, self.dtype = images[0]["name"], _DTYPES[images[0]["type"]]
        self.channels_last = shape[3] == 3 or (
            shape[3] == _FOCUSED and shape[1] not in (3, _FOCUSED)
        )
        self.focused = shape[3 if self.channels_last else 1] == _FOCUSED
        self.batch = shape[0]
        height, width = shape[1:3] if self.channels_last else shape[2:]
        factor = 2 if self.focused else 1
        self.size = height and factor * height, width and factor * width

    def run(self, tensor: Array, threads: int | None = None, floor: float = -np.inf) -> list[Array]:
        """Return the outputs for ``[B, 3, H, W]``. A fixed batch is filled up, then cut back.

        Several threads may call this at once. For ``floor``, see `OBJECTNESS_FLOOR_INPUT`.
        """
        session = self._session(threads or self.threads)
        try:
            outputs = session.run(None, self._feed(tensor, floor))
        except Exception as error:  # onnxruntime's errors share no narrower base
            advice = "try another imgsz" if None in self.size else "export it again"
            raise ModelError(
                f"it does not run on an input of {list(tensor.shape)}; {advice} ({_gist(error)})"
            ) from error
        if not all(isinstance(output, np.ndarray) and output.ndim for output in outputs):
            raise ModelError("its outputs are not all arrays, so it is not YOLOX")
        filled_up = len(tensor) < (self.batch or 0)
        return [output[: len(tensor)] if filled_up else output for output in outputs]

    def median_time(self, tensor: Array, threads: int, runs: int, floor: float) -> float:
        """Return the milliseconds of one inference, in a session that is closed afterwards."""
        session, feed = self._open(threads), self._feed(tensor, floor)
        times = timeit.repeat(lambda: session.run(None, feed), number=1, repeat=_WARM_RUNS + runs)
        return 1000 * float(np.median(times[_WARM_RUNS:]))

    def operator_times(self, tensor: Array, runs: int, floor: float = -np.inf) -> Counter[str]:
        """Return each operator type's milliseconds per run, by onnxruntime's own profiler."""
        with tempfile.TemporaryDirectory() as folder:
            session = self._open(self.threads, profile=Path(folder) / "profile")
            for _ in range(_WARM_RUNS + runs):
                session.run(None, self._feed(tensor, floor))
            events = json.loads(Path(session.end_profiling()).read_bytes())
        warm = sorted(event["ts"] for event in events if event["name"] == "model_run")[_WARM_RUNS]
        times: Any = Counter()
        for event in events:
            # An If node's time is that of the nodes inside it, which are listed too.
            kernel = event["name"].endswith("_kernel_time") and event["args"]["op_name"] != "If"
            if kernel and event["ts"] >= warm:
                times[event["args"]["op_name"]] += event["dur"] / 1000 / runs
        return Counter(times)

    def edited(self, data: bytes) -> Model:
        """Load other bytes under this model's name and settings."""
        return Model(ModelFile(self.file.name, data), self.threads, self.requested_providers)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, ({**vars(self), "_sessions": None, "_lock": None},)

    def release(self) -> None:
        """Stop keeping this model for the next time that it is unpickled."""
        _UNPICKLED.pop(self._token, None)

    def _forget_sessions(self) -> None:
        self._sessions: dict[int, Any] = {}
        self._lock = threading.Lock()
        _LOADED.add(self)

    def _feed(self, tensor: Array, floor: float) -> dict[str, Array]:
        if self.batch and len(tensor) < self.batch:
            tensor = np.resize(tensor, (self.batch, *tensor.shape[1:]))
        # The tensor itself is given as the photo, so that boxes come back in its pixels.
        pairs = {"scale_factor": (1, 1), "im_shape": tensor.shape[2:]}
        feed = {name: np.full((len(tensor), 2), pairs[name], np.float32) for name in self._pairs}
        if self.focused:  # in Megvii's order: down first, then across
            tensor = np.concatenate([tensor[..., y::2, x::2] for x in (0, 1) for y in (0, 1)], 1)
        if self.channels_last:
            tensor = tensor.transpose(0, 2, 3, 1)
        feed[self.input_name] = np.ascontiguousarray(tensor, self.dtype)
        if self._has_floor:
            feed[OBJECTNESS_FLOOR_INPUT] = np.array([floor], np.float32)
        return feed

    def _session(self, threads: int) -> Any:
        with self._lock:
            if threads not in self._sessions:
                self._sessions[threads] = self._open(threads)
            return self._sessions[threads]

    def _open(self, threads: int, profile: Path | None = None) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # what goes wrong is raised, and need not be logged too
        # Its threads wait for work by spinning, and would go on doing so between two frames.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        try:
            session = onnxruntime.InferenceSession(
                self.file.with_floor_input(),
                options,
                providers=self.requested_providers,
                enable_fallback=False,
            )
        except InvalidProtobuf as error:
            cut = "this seems to be a truncated or damaged ONNX file; download or copy it again"
            raise ModelError(self.file.what_else() or cut) from error
        except Exception as error:
            refusal = f"onnxruntime {onnxruntime.__version__} cannot load it ({_gist(error)})"
            raise ModelError(self.file.what_else() or refusal) from error
        session.disable_fallback()  # older versions ignore the argument
        # A provider whose libraries are missing is left out without an error.
        for name in map(_provider_name, self.requested_providers):
            if name not in session.get_providers():
                raise ModelError(
                    f"the provider {name!r} is in this onnxruntime but failed to load; install "
                    "the driver and libraries that it needs, or leave it out"
                )
        return session


def _unpickle(state: dict[str, Any]) -> Model:
    if (model := _UNPICKLED.pop(state["_token"], None)) is None:
        model = Model.__new__(Model)
        vars(model).update(state)
        model._forget_sessions()
    _UNPICKLED[model._token] = model
    for token in list(_UNPICKLED)[:-_KEPT_UNPICKLED]:
        _UNPICKLED.pop(token, None)
    return model


def _after_fork() -> None:
    """A child inherits sessions without their threads, so it opens its own."""
    for model in list(_LOADED):
        for session in model._sessions.values():
            # Closing one would wait for those threads for ever, even at exit. So it is never freed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
        model._forget_sessions()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def check_providers(providers: Providers) -> list[Any]:
    """Refuse a provider that is missing: onnxruntime would fall back to the CPU."""
    chosen = (
        [providers] if isinstance(providers, str) else list(providers or ["CPUExecutionProvider"])
    )
    available = onnxruntime.get_available_providers()
    for provider in chosen:
        if (name := _provider_name(provider)) not in available:
            raise InputError(
                f"the provider {name!r} is not in this onnxruntime, which has "
                f"{', '.join(available)}; install a build that has it"
            )
    return chosen


def _provider_name(provider: str | tuple[str, Any]) -> str:
    return provider if isinstance(provider, str) else provider[0]


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[-300:]
