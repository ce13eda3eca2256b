"""Holds the rules about how the work uses the machine."""

from greenprof.analysis.advice.registry import WORTH_TIME_S, ProfiledWork, rule
from greenprof.results.benchmark import Benchmark
from greenprof.results.records.notes import Finding
from greenprof.results.run import Run
from greenprof.results.units import quantity


@rule
def unused_gpu(work: ProfiledWork) -> Finding | None:
    unused = unused_gpus(work.result)
    are_all_unused = unused and len(unused) == len(work.result.records.gpus)
    if not work.has_model or not are_all_unused or work.model_s <= WORTH_TIME_S / 2:
        return None
    return Finding(
        finding="A GPU is unused",
        evidence=f"The model ran on the CPU for {quantity(work.model_s, 's')}, and {', '.join(unused)} was not used.",
        cost_s=work.model_s,
        action='Move the model and its inputs with `.to("cuda")`.',
    )


@rule
def too_many_threads(work: ProfiledWork) -> Finding | None:
    threads, cores = work.result.system.get("torch_threads"), work.result.system.get("usable_cores")
    if not isinstance(threads, int) or not isinstance(cores, int) or threads <= cores:
        return None
    if not work.has_model or work.layers[0].device != "cpu":
        return None
    return Finding(
        finding="Too many threads",
        evidence=f"torch uses {threads} threads, but this process may use only {cores} cores.",
        cost_s=work.model_s,
        action=f"Call `torch.set_num_threads({cores})`.",
    )


def unused_gpus(result: Run | Benchmark) -> list[str]:
    """Names the GPUs on which neither torch, ONNX Runtime nor anything else was seen at work."""
    gpus, layers = result.records.gpus, result.records.layers
    ran_off_the_cpu = isinstance(result, Benchmark) and not (result.device or "cpu").startswith("cpu")
    if ran_off_the_cpu and not any(gpu.peak_allocated_bytes for gpu in gpus):
        return []  # a runtime other than torch used one of them, and does not say which
    if layers and all(row.device == "cpu" for row in layers):
        return [gpu.gpu for gpu in gpus]
    return [gpu.gpu for gpu in gpus if not gpu.gpu_percent and not gpu.peak_allocated_bytes]
