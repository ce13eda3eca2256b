"""Which GPUs stood idle during a run or a benchmark."""

from greenprof.results.benchmark import Benchmark
from greenprof.results.run import Run


def unused_gpus(result: Run | Benchmark) -> list[str]:
    """Those on which neither torch, ONNX Runtime nor anything else was seen at work."""
    gpus, layers = result.records.gpus, result.records.layers
    ran_off_the_cpu = isinstance(result, Benchmark) and not (result.device or "cpu").startswith("cpu")
    if ran_off_the_cpu and not any(gpu.peak_allocated_bytes for gpu in gpus):
        return []  # a runtime other than torch used one of them, and does not say which
    if layers and all(row.device == "cpu" for row in layers):
        return [gpu.gpu for gpu in gpus]
    return [gpu.gpu for gpu in gpus if not gpu.gpu_percent and not gpu.peak_allocated_bytes]
