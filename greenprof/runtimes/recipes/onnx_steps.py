"""ONNX Runtime sessions that say where they really run, and quantisation of ONNX models."""

import contextlib
import io
import logging
import multiprocessing
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from greenprof.errors import (
    ArgumentError,
    FileError,
    NotApplicableError,
    describe,
    require,
    suggestion,
    warnings_ignored,
)

Session = Any  # ONNX Runtime has no type information
Source = Path | bytes  # an ONNX model
Feeds = dict[str, object]

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider", "tensorrt": "TensorrtExecutionProvider"}
# Without VNNI instructions, products of full 8-bit weights overflow.
_WEIGHTS = {"per_channel": True, "reduce_range": True}


def runtime() -> ModuleType:
    return require("onnxruntime", "greenprof[onnx]")


def session_of(source: Source, device: str | None, threads: int | None = None) -> Session:
    """A provider that is not installed is an error. One that fails to start shows in `device_of`."""
    ort = runtime()
    kind, _, index = (device or "cpu").partition(":")
    if kind not in PROVIDERS or not (index or "0").isdecimal():
        raise ArgumentError(f"ONNX models cannot run on {device!r}. {suggestion(kind, PROVIDERS)}")
    if PROVIDERS[kind] not in ort.get_available_providers():
        raise NotApplicableError(
            f"This ONNX Runtime has no {PROVIDERS[kind]}; it has {', '.join(ort.get_available_providers())}. "
            "Run: pip uninstall onnxruntime && pip install onnxruntime-gpu"
        )
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, threads or 0
    # Idle threads would go on spinning through the next candidate's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    chain = list(PROVIDERS)[list(PROVIDERS).index(kind) :: -1]
    providers = [(PROVIDERS[name], {} if name == "cpu" else {"device_id": int(index or 0)}) for name in chain]
    try:
        return ort.InferenceSession(source if isinstance(source, bytes) else str(source), options, providers)
    except Exception as error:  # its errors have no common base class
        raise FileError(f"ONNX Runtime cannot load the model ({describe(error)}).") from error


def device_of(session: Session) -> str:
    provider = session.get_providers()[0]
    return next((name for name, known in PROVIDERS.items() if known == provider), provider)


def run_bound(session: Session, binding: Any, device: tuple[str, int]) -> list[Any]:
    """On inputs that are already bound. The outputs stay on the device, and are ready when this returns."""
    for output in session.get_outputs():
        binding.bind_output(output.name, *device)
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return list(binding.get_outputs())


def source_of(session: Session) -> Source | None:
    path = getattr(session, "_model_path", None)
    return Path(path) if path else getattr(session, "_model_bytes", None)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides what exporters and quantisers print, and undoes what their logging and progress bars do to the process."""
    with contextlib.ExitStack() as undo:
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        # `logging.warning` gives a root logger without handlers one for good, and `basicConfig` is then ignored.
        logging.root.addHandler(placeholder := logging.NullHandler())
        undo.callback(logging.root.removeHandler, placeholder)
        # Even a hidden bar starts a thread for good, and its lock settles how processes are started.
        with contextlib.suppress(ImportError, AttributeError):
            from tqdm import tqdm

            undo.callback(setattr, tqdm, "monitor_interval", tqdm.monitor_interval)
            tqdm.monitor_interval = 0
        undo.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True)
        with warnings_ignored(), contextlib.redirect_stdout(io.StringIO()):
            yield


def quantised(source: Source, calibration: list[Feeds] | None) -> bytes:
    """Dynamic INT8; or static INT8, with ranges taken from the feeds in `calibration`."""
    runtime()
    import onnx
    from onnxruntime import quantization

    model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
    with tempfile.TemporaryDirectory() as folder, quietly():
        target = Path(folder) / "int8.onnx"
        if calibration is None:  # ConvInteger is slower than fp32
            quantization.quantize_dynamic(model, target, ["MatMul", "Gemm", "Gather", "LSTM"], **_WEIGHTS)
        else:
            # A transformer's masks and residuals have ranges that 8 bits cannot hold.
            kinds = None if any(node.op_type == "Conv" for node in model.graph.node) else ["MatMul", "Gemm"]
            batches = iter(calibration)
            reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(batches, None)})
            quantization.quantize_static(
                model,
                target,
                reader(),
                op_types_to_quantize=kinds,
                activation_type=quantization.QuantType.QUInt8,
                **_WEIGHTS,
            )
        return target.read_bytes()
