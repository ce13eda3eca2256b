"""A case at one precision on one backend, as a call without arguments. Operands are converted beforehand."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from greenprof.errors import NotApplicableError, require
from greenprof.runtimes.recipes import onnx_steps
from greenprof.suites.cases import SIMULATED, Case
from greenprof.suites.operators import on_numpy as numpy_ops

Call = Callable[[], Any]

RUNNABLE = ("cpu", "torch_cpu", "torch_cuda", "onnxruntime_cpu", "onnxruntime_cuda", "onnxruntime_tensorrt")
BACKENDS = (*RUNNABLE, "numpy_cpu", "openvino_cpu", "tvm_cpu", "tvm_cuda", "tensorrt_cuda")


def as_int8(array: Any) -> tuple[Any, float]:
    scale = float(np.abs(array).max()) / 127 or 1.0
    return np.clip(np.round(array / scale), -127, 127).astype(np.int8), scale


def simulated(array: Any, precision: str) -> Any:
    """The values that a simulated precision leaves, still as fp32."""
    if array.dtype != np.float32 or precision not in SIMULATED:
        return array
    if precision == "int8_sim":
        steps, scale = as_int8(array)
        return steps * np.float32(scale)
    with np.errstate(divide="ignore"):
        return np.sign(array) * np.exp2(np.clip(np.round(np.log2(np.abs(array))), -8, 7))


def prepare(case: Case, operands: list[Any], precision: str, backend: str) -> Call:
    library, _, device = backend.partition("_")
    if backend in ("cpu", "numpy_cpu"):
        return _on_numpy(case, operands, precision)
    if backend not in RUNNABLE:
        raise NotApplicableError(f"greenprof accepts the name {backend}, and has no kernels for it.")
    if precision == "int8" and case.family not in ("convolution", "matrix"):
        raise NotApplicableError("Only convolutions and matrix products have an int8 kernel.")
    operands = [simulated(array, precision) for array in operands]
    if precision == "int8":  # a bias is rounded as the simulation rounds it
        operands[2:] = [simulated(array, "int8_sim") for array in operands[2:]]
    return (_on_torch if library == "torch" else _on_onnx)(case, operands, precision, device)


def _on_numpy(case: Case, operands: list[Any], precision: str) -> Call:
    operator = numpy_ops.OPERATORS[case.operator]
    if precision not in ("fp32", *SIMULATED):
        raise NotApplicableError(f"NumPy has no {precision} kernels.")
    if precision != "int8_sim" or case.family not in ("convolution", "matrix"):
        return functools.partial(operator, case, *(simulated(array, precision) for array in operands))
    (x, x_scale), (w, w_scale) = map(as_int8, operands[:2])
    biases = [simulated(array, precision) for array in operands[2:]]
    product = functools.partial(operator, case, x.astype(np.int32), w.astype(np.int32), *[0] * len(biases))
    return lambda: sum(biases, product().astype(np.float32) * np.float32(x_scale * w_scale))


def _on_torch(case: Case, operands: list[Any], precision: str, device: str) -> Call:
    torch = require("torch", "greenprof[torch]")
    from greenprof.suites.operators import on_torch as torch_ops

    if device == "cuda" and not torch.cuda.is_available():
        raise NotApplicableError("torch finds no CUDA device.")
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32)

    def placed(array: Any) -> Any:
        return torch.from_numpy(array).to(device, dtype if array.dtype == np.float32 else None)

    if precision != "int8":
        call: Call = functools.partial(torch_ops.OPERATORS[case.operator], case, *map(placed, operands))
    elif case.family == "convolution":
        raise NotApplicableError("torch has no int8 convolution that accumulates in int32.")
    else:
        (x, x_scale), (w, w_scale) = map(as_int8, operands[:2])
        product, biases = (
            functools.partial(torch_ops.int8_product, case, placed(x), placed(w)),
            [*map(placed, operands[2:])],
        )
        call = lambda: sum(biases, product() * (x_scale * w_scale))  # noqa: E731
    if precision in ("int8", "fp16", "bf16"):
        _check_kernel(call, precision)
    return call


def _check_kernel(call: Call, precision: str) -> None:
    try:
        call()
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or any(
            w in str(error) for w in ("implemented", "needs to be", "SUPPORTED")
        ):
            raise NotApplicableError(f"torch has no {precision} kernel for this: {str(error)[:120]}") from error
        raise


def session_on(source: Any, device: str) -> Any:
    session = onnx_steps.session_of(source, device)
    if (found := onnx_steps.device_of(session)) != device:
        raise NotApplicableError(f"ONNX Runtime's {device} provider did not start, and it fell back to {found}.")
    return session


def _on_onnx(case: Case, operands: list[Any], precision: str, device: str) -> Call:
    require("onnx", "greenprof[onnx]")
    from greenprof.suites.operators import on_onnx as onnx_ops

    if precision == "bf16" or (precision == "fp16" and device == "cpu") or (precision == "int8" and device != "cpu"):
        raise NotApplicableError(f"ONNX Runtime's {device} provider would convert {precision}, not compute in it.")
    dtype = np.float16 if precision == "fp16" else np.float32
    operands, graph = [a.astype(dtype) if a.dtype == np.float32 else a for a in operands], onnx_ops.Graph(dtype)
    if precision == "int8":
        (x, x_scale), (w, w_scale) = map(as_int8, operands[:2])
        operands[:2] = [(steps.astype(np.int16) + 128).astype(np.uint8) for steps in (x, w)]
    feeds = {f"x{number}": array for number, array in enumerate(operands[: 1 if case.has_weights else None])}
    arguments = [*feeds, *operands[len(feeds) :]]
    if precision == "int8":
        scaled = graph.Mul(onnx_ops.int8_product(graph, case, *arguments[:2]), x_scale * w_scale)
        output = functools.reduce(graph.Add, arguments[2:], scaled)
    else:
        output = onnx_ops.OPERATORS[case.operator](graph, case, *arguments)
    return functools.partial(session_on(graph.serialised(feeds, output), device).run, None, feeds)
