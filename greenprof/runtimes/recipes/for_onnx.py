"""Applies recipes to an ONNX model: quantisation, and the number of threads."""

import contextlib
import io
import logging
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from greenprof.errors import ArgumentError, warnings_ignored
from greenprof.runtimes import ort_sessions
from greenprof.runtimes.ort_sessions import Feeds, Session, Source
from greenprof.runtimes.recipes import printed_code, protocol
from greenprof.runtimes.recipes.protocol import ORIGINAL, Example
from greenprof.system.machine import usable_cores

# Without VNNI instructions, products of full 8-bit weights overflow.
_WEIGHTS = {"per_channel": True, "reduce_range": True}


class OnnxRecipes:
    """The `Recipes` of an ONNX model. Each gives a new session."""

    def __init__(
        self, source: Source, examples: Sequence[Example], device: str, is_list: bool, is_session: bool
    ) -> None:
        self._source, self._device, self._is_session = source, device, is_session
        self._feeds: list[Feeds] = [example.arguments.kwargs for example in examples]
        self._given = printed_code.Given(examples[0], len(examples) if is_list else None)

    def check(self, recipe: str) -> None:
        protocol.parse(recipe, is_onnx=True)

    def apply(self, recipe: str) -> Session:
        return session_after(protocol.parse(recipe, is_onnx=True), self._source, lambda: self._feeds, self._device)

    def code(self, recipe: str) -> str:
        parsed = protocol.parse(recipe, is_onnx=True)
        return printed_code.for_onnx(parsed, self._given, self._device, is_session=self._is_session)

    def usual(self) -> dict[str, str | None]:
        cores = usable_cores()
        counts = sorted({1, cores // 2} - {0, cores}) if self._device == "cpu" else []
        return dict.fromkeys([ORIGINAL, *(f"threads={count}" for count in counts), "int8", "static_int8"])

    def likely_build_s(self, recipe: str) -> float:
        return 2.0 if "int8" in recipe else 0.2

    def for_settings(self, backend: str | None, precision: str | None, threads: int | None) -> str:
        if backend in ("torch", "compile"):
            raise ArgumentError(f"An ONNX model cannot run on the backend {backend!r}.")
        return "+".join(filter(None, ["onnx", precision, f"threads={threads}" if threads else None]))


def session_after(
    recipe: Sequence[protocol.RecipeStep], source: Source, feeds: Callable[[], list[Feeds]], device: str
) -> Session:
    """Applies the steps, and opens a session. `feeds` is called only where a step needs inputs to calibrate on."""
    threads = None
    for step in recipe:
        if step.name in ("int8", "static_int8"):
            source = quantised(source, feeds() if step.name == "static_int8" else None)
        elif step.name == "threads":
            threads = int(step.value)
    return ort_sessions.session_of(source, device, threads)


def quantised(source: Source, calibration: list[Feeds] | None) -> bytes:
    """Quantises a model to dynamic INT8, or to static INT8 with ranges taken from the feeds in `calibration`."""
    ort_sessions.library()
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
