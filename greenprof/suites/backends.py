"""Prepares a case for one precision and one backend, as a call without arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from greenprof.errors import NotApplicableError, require
from greenprof.runtimes import ort_sessions
from greenprof.suites import numpy_operators
from greenprof.suites.cases import SIMULATED, Case

if TYPE_CHECKING:
    from onnxruntime import InferenceSession
    from torch import Tensor

Call = Callable[[], object]

RUNNABLE = ("cpu", "torch_cpu", "torch_cuda", "onnxruntime_cpu", "onnxruntime_cuda", "onnxruntime_tensorrt")
BACKENDS = (*RUNNABLE, "numpy_cpu", "openvino_cpu", "tvm_cpu", "tvm_cuda", "tensorrt_cuda")
# torch mostly reports a missing kernel as a plain RuntimeError, with one of these in its message.
_NO_KERNEL = ("implemented", "needs to be", "SUPPORTED")


def prepare(case: Case, operands: list[NDArray], precision: str, backend: str) -> Call:
    """Makes the call to time, with its operands converted. It raises NotApplicableError if there is no kernel."""
    library, _, device = backend.partition("_")
    if backend in ("cpu", "numpy_cpu"):
        return _on_numpy(case, operands, precision)
    if backend not in RUNNABLE:
        raise NotApplicableError(
            f"greenprof cannot run the {backend} backend, although a suite file may name it. "
            f"The backends that it can run are {', '.join(RUNNABLE)}."
        )
    if precision == "int8" and case.family not in ("convolution", "matrix"):
        raise NotApplicableError(
            "Only convolutions and matrix products have an int8 kernel. Use int8_sim for other operators."
        )
    operands = [simulated(array, precision) for array in operands]
    if precision == "int8":  # a bias is rounded as the simulation rounds it
        operands[2:] = [simulated(array, "int8_sim") for array in operands[2:]]
    if library == "torch":
        return _on_torch(case, operands, precision, device)
    return _on_onnx(case, operands, precision, device)


def _as_int8(array: NDArray) -> tuple[NDArray, float]:
    """Quantises an array symmetrically, and gives its scale too."""
    largest = float(np.abs(array).max())
    scale = largest / 127 if largest else 1.0
    return np.clip(np.round(array / scale), -127, 127).astype(np.int8), scale


def simulated(array: NDArray, precision: str) -> NDArray:
    """Rounds an array to the values that a simulated precision leaves, still as fp32."""
    if array.dtype != np.float32 or precision not in SIMULATED:
        return array
    if precision == "int8_sim":
        steps, scale = _as_int8(array)
        return steps * np.float32(scale)
    with np.errstate(divide="ignore"):
        return np.sign(array) * np.exp2(np.clip(np.round(np.log2(np.abs(array))), -8, 7))


def _on_numpy(case: Case, operands: list[NDArray], precision: str) -> Call:
    operator = numpy_operators.OPERATORS[case.operator]
    if precision not in ("fp32", *SIMULATED):
        raise NotApplicableError(
            f"This backend uses NumPy, which has no {precision} kernels. Use a torch or onnxruntime backend."
        )
    if precision != "int8_sim" or case.family not in ("convolution", "matrix"):
        return functools.partial(operator, case, *(simulated(array, precision) for array in operands))
    x, w, scale = _int8_factors(operands)
    biases = [simulated(array, precision) for array in operands[2:]]
    zero_biases = [0] * len(biases)  # the real ones are added after scaling
    product = functools.partial(operator, case, x.astype(np.int32), w.astype(np.int32), *zero_biases)
    return lambda: sum(biases, start=product().astype(np.float32) * np.float32(scale))


def _int8_factors(operands: list[NDArray]) -> tuple[NDArray, NDArray, float]:
    """Gives the first two operands as int8, and the scale of their product."""
    x, x_scale = _as_int8(operands[0])
    w, w_scale = _as_int8(operands[1])
    return x, w, x_scale * w_scale


def _on_torch(case: Case, operands: list[NDArray], precision: str, device: str) -> Call:
    torch = require("torch", "greenprof[torch]")
    from greenprof.suites import torch_operators

    if device == "cuda" and not torch.cuda.is_available():
        raise NotApplicableError(
            "torch finds no CUDA device. This backend needs an NVIDIA GPU and a CUDA build of torch."
        )
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32)

    def placed(array: NDArray) -> Tensor:
        return torch.from_numpy(array).to(device, dtype if array.dtype == np.float32 else None)

    if precision != "int8":
        call: Call = functools.partial(torch_operators.OPERATORS[case.operator], case, *map(placed, operands))
    elif case.family == "convolution":
        raise NotApplicableError(
            "torch has no int8 convolution that accumulates in int32. Use the onnxruntime_cpu backend, or int8_sim."
        )
    else:
        x, w, scale = _int8_factors(operands)
        product = functools.partial(torch_operators.int8_product, case, placed(x), placed(w))
        biases = [placed(array) for array in operands[2:]]

        def call() -> Tensor:
            return sum(biases, start=product() * scale)

    if precision in ("int8", "fp16", "bf16"):
        _check_kernel(call, precision)
    return call


def _check_kernel(call: Call, precision: str) -> None:
    """Makes one call, to learn whether torch has a kernel for this precision."""
    try:
        call()
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or any(words in str(error) for words in _NO_KERNEL):
            raise NotApplicableError(
                f"torch has no {precision} kernel for this operator, at these sizes and on this device "
                f"({str(error)[:120]})."
            ) from error
        raise


def session_on(source: Path | bytes, device: str) -> InferenceSession:
    """Opens a session, and refuses one that has fallen back to another device."""
    session = ort_sessions.session_of(source, device)
    if (found := ort_sessions.device_of(session)) != device:
        raise NotApplicableError(
            f"ONNX Runtime's {device} execution provider did not start, and the session fell back to {found}. "
            "Check that the GPU driver and libraries match the installed onnxruntime-gpu."
        )
    return session


def _on_onnx(case: Case, operands: list[NDArray], precision: str, device: str) -> Call:
    require("onnx", "greenprof[onnx]")
    from greenprof.suites import onnx_operators

    if precision == "bf16" or (precision == "fp16" and device == "cpu") or (precision == "int8" and device != "cpu"):
        raise NotApplicableError(
            f"ONNX Runtime's {device} execution provider would convert the operands to another type instead of "
            f"computing in {precision}, so the timing would be misleading. Use another backend for {precision}."
        )
    dtype = np.float16 if precision == "fp16" else np.float32
    graph = onnx_operators.GraphBuilder(dtype)
    operands = [array.astype(dtype) if array.dtype == np.float32 else array for array in operands]
    if precision == "int8":
        x, w, scale = _int8_factors(operands)
        operands[:2] = [(steps.astype(np.int16) + 128).astype(np.uint8) for steps in (x, w)]
    fed = operands[:1] if case.has_weights else operands
    feeds = {f"x{number}": array for number, array in enumerate(fed)}
    arguments: list[str | NDArray] = [*feeds, *operands[len(feeds) :]]  # inputs by name, then weights by value
    if precision == "int8":
        scaled = graph.Mul(onnx_operators.int8_product(graph, case, "x0", arguments[1]), scale)
        output = functools.reduce(graph.Add, arguments[2:], scaled)
    else:
        output = onnx_operators.OPERATORS[case.operator](graph, case, *arguments)
    session = session_on(graph.serialised(feeds, output), device)
    return functools.partial(session.run, None, feeds)
