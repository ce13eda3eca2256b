"""Rules about how the work uses the machine."""

from greenprof.analysis.advice.hardware_unused_gpus import unused_gpus
from greenprof.analysis.advice.registry import WORTH_TIME_S, ProfiledWork, rule
from greenprof.results.records.advice import Finding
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
        saving_s=work.model_s,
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
        saving_s=work.model_s,
        action=f"Call `torch.set_num_threads({cores})`.",
    )
