"""Holds the rules about how the steps of a run go, and about time outside the model."""

from greenprof.analysis import steps
from greenprof.analysis.advice.registry import WORTH_TIME_S, ProfiledWork, rule
from greenprof.analysis.steps import count_of
from greenprof.results.records.notes import Finding
from greenprof.results.run import Run
from greenprof.results.units import quantity

_DOMINANT_SHARE = 0.3
_SLOWER = 1.3
_IDLE_GPU_PERCENT = 50


@rule
def warm_up_dominates(work: ProfiledWork) -> Finding | None:
    main = steps.main_steps(work.steps)
    warm_up, step_s = [row for row in main if row.reason == "warm-up"], steps.mean_s(work.steady_steps)
    if step_s is None:
        return None
    excess_s = sum(row.wall_s - row.count * step_s for row in warm_up)
    if excess_s - work.symptoms.worker_start_s <= max(_DOMINANT_SHARE * work.time_s, 2 * WORTH_TIME_S):
        return None
    first = "The first step" if count_of(warm_up) == 1 else f"The first {count_of(warm_up)} steps"
    # The first marked step begins with the profile, so it holds whatever came before the loop.
    remedy = "Do the set-up and one step" if main[0].kind == "marked" else "Run a step"
    return Finding(
        finding="Warm-up dominates this run",
        evidence=(
            f"{first} took {quantity(excess_s, 's')} longer than steady ones, which is {work.share(excess_s)} of the "
            f"time. A steady step takes {quantity(step_s, 's')}."
        ),
        saving_s=excess_s,
        action=f"A long job pays this once. {remedy} before you profile, or read `step_s` and `forecast` instead.",
    )


@rule
def worker_start_dominates(work: ProfiledWork) -> Finding | None:
    starts, start_s = work.symptoms.worker_starts, work.symptoms.worker_start_s
    main = steps.main_steps(work.steps)
    if start_s <= max(_DOMINANT_SHARE * work.time_s, WORTH_TIME_S) or not starts:
        return None
    if main and start_s / starts < 2 * max(row.data_s or 0.0 for row in work.steady_steps or main[-1:]):
        return None  # later batches are as slow to come, so it is the loading that takes the time
    action = "Pass `persistent_workers=True` to the DataLoader, so that they start only once."
    once = "A long job pays this once. For one this short, `num_workers=0` may be faster."
    return Finding(
        finding="Starting the DataLoader's workers dominates this run",
        evidence=(
            f"They were started {'once' if starts == 1 else f'{starts:,} times'}, and the wait for their first batch "
            f"took {quantity(start_s, 's')}, which is {work.share(start_s)} of the time."
        ),
        saving_s=start_s,
        action=action if starts > 1 else once,
    )


@rule
def steps_slow_down(work: ProfiledWork) -> Finding | None:
    """Finds steps that grow slower. Decoding is left out, since each token attends to all before it."""
    steady = work.steady_steps
    if not steady or steady[0].kind in ("prefill", "decode") or not (drift := steps.drift(steady)):
        return None
    early_s, late_s = drift
    lost_s = sum(row.wall_s - row.count * early_s for row in steady)
    if late_s < _SLOWER * early_s or lost_s < max(0.1 * work.time_s, 5 * WORTH_TIME_S):
        return None
    return Finding(
        finding="The steps slow down",
        evidence=f"A step took {quantity(early_s, 's')} in the first third, and {quantity(late_s, 's')} in the last.",
        saving_s=lost_s,
        action=(
            "Look for something that grows with each step: a list or a tensor that you add to, a graph that is never "
            "detached, or inputs that get longer. If nothing does, the machine may be throttling."
        ),
    )


@rule
def gpu_waits_for_host(work: ProfiledWork) -> Finding | None:
    steady, records = work.steady_steps, work.result.records
    devices = {row.device.replace("cuda:", "gpu") for row in work.layers}
    used = [gpu.gpu for gpu in records.gpus if gpu.gpu in devices]
    if len(used) != 1 or count_of(steady) < 5:  # the GPUs of a split model wait for each other
        return None
    percent = steps.mean_during(records.timeline, f"{used[0]}:gpu_percent", steady)
    steps_s, data_s = sum(row.wall_s for row in steady), sum(row.data_s or 0.0 for row in steady)
    if percent is None or percent >= _IDLE_GPU_PERCENT or steps_s < 1:  # NVML averages over as much as a second
        return None
    idle_s = steps_s * (1 - percent / 100)
    if data_s > idle_s / 2:  # another rule covers that
        return None
    return Finding(
        finding="The GPU waits for the host",
        evidence=f"{used[0]} was busy for only {percent:.0f}% of the steady steps (sampled).",
        saving_s=idle_s,
        action=(
            "Give it more work for each launch: use larger batches, or `torch.compile`. Move `.item()`, `.cpu()` and "
            "`print` of tensors out of the loop, since each makes the host and the GPU take turns."
        ),
    )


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
