"""Rules about time that goes somewhere other than the model."""

from greenprof.analysis.advice.registry import WORTH_TIME_S, ProfiledWork, rule
from greenprof.results.records.advice import Finding
from greenprof.results.run import Run
from greenprof.results.units import quantity


@rule
def waiting_for_data(work: ProfiledWork) -> Finding | None:
    data_s = work.result.data_s if isinstance(work.result, Run) else None
    data_s = data_s and data_s - work.symptoms.worker_start_s  # another rule covers that
    workers = "more `num_workers`" if work.symptoms.worker_starts else "`num_workers`"
    action = f"Give the DataLoader {workers}, or prepare the data once before the loop."
    return _if_large(work, data_s, 0.25, "The model waits for data", action)


@rule
def costly_optimizer(work: ProfiledWork) -> Finding | None:
    optimizer_s = work.result.optimizer_s if isinstance(work.result, Run) else None
    action = "Pass `fused=True` to the optimizer, or use larger batches."
    return _if_large(work, optimizer_s, 0.3, "The optimizer step is costly", action)


@rule
def time_outside_the_model(work: ProfiledWork) -> Finding | None:
    result = work.result
    other_s = (result.outside_s or 0.0) - (result.backward_s or 0.0)
    if isinstance(result, Run):
        other_s -= (result.data_s or 0.0) + (result.optimizer_s or 0.0)
    action = "A faster model cannot help much. Look at which functions and lines take the time."
    return _if_large(work, other_s, 0.5, "Most time is outside the model", action)


def _if_large(
    work: ProfiledWork, time_s: float | None, least_share: float, finding: str, action: str
) -> Finding | None:
    least_s = max(least_share * work.time_s, 1e-3 if work.is_repeated else WORTH_TIME_S)
    if not work.has_model or time_s is None or time_s <= least_s:
        return None
    evidence = f"That takes {quantity(time_s, 's')}, which is {work.share(time_s)} of the time."
    return Finding(finding=finding, evidence=evidence, saving_s=time_s, action=action)
