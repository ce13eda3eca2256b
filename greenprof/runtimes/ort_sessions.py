"""Opens ONNX Runtime sessions, tells where they really run, and keeps their inputs and outputs on a GPU."""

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
)

Session = Any  # ONNX Runtime has no type information
Source = Path | bytes  # an ONNX model
Feeds = dict[str, object]

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider", "tensorrt": "TensorrtExecutionProvider"}


def library() -> ModuleType:
    """Imports ONNX Runtime, or says how to install it."""
    return require("onnxruntime", "greenprof[onnx]")


def session_of(source: Source, device: str | None, threads: int | None = None) -> Session:
    """Opens a session. A provider that is not installed is an error. One that fails to start shows in `device_of`."""
    ort = library()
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
    """Names the device of a session's first provider."""
    provider = session.get_providers()[0]
    return next((name for name, known in PROVIDERS.items() if known == provider), provider)


def run_bound(session: Session, binding: Any, device: tuple[str, int]) -> list[Any]:
    """Runs a session on inputs that are already bound. The outputs stay on the device, and are ready on return."""
    for output in session.get_outputs():
        binding.bind_output(output.name, *device)
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return list(binding.get_outputs())


def source_of(session: Session) -> Source | None:
    """Gives the file or the bytes that a session was made from, if it has kept them."""
    path = getattr(session, "_model_path", None)
    return Path(path) if path else getattr(session, "_model_bytes", None)


def gpu_of(session: Session) -> tuple[str, int] | None:
    """Gives a session's GPU as ONNX Runtime names it, or None for a session on the CPU."""
    if device_of(session) not in ("cuda", "tensorrt"):
        return None
    return "cuda", int(session.get_provider_options()[session.get_providers()[0]].get("device_id", 0))


class BoundSession:
    """Calls a session with its inputs and outputs on its GPU. `session.run` would copy each of them in every call."""

    def __init__(self, session: Session, device: tuple[str, int]) -> None:
        self._session, self._device = session, device
        self._placed: dict[str, tuple[Any, Any]] = {}  # each input's array, and its copy on the device

    def __call__(self, **feeds: object) -> list[Any]:
        """Runs the session. An array is copied to the device once, however often it is given."""
        for name, array in feeds.items():
            if name not in self._placed or self._placed[name][0] is not array:
                self._placed[name] = array, library().OrtValue.ortvalue_from_numpy(array, *self._device)
        binding = self._session.io_binding()
        for name in feeds:
            binding.bind_ortvalue_input(name, self._placed[name][1])
        return run_bound(self._session, binding, self._device)

    @staticmethod
    def can_take(feeds: Feeds) -> bool:
        """Tells whether all of these can be put on a device, which text and sequences cannot."""
        return all(getattr(getattr(array, "dtype", None), "kind", "O") in "biuf" for array in feeds.values())
