"""Holds the rules about how the steps of a run go, and about time outside the model."""

import math
import statistics
from typing import Literal

from greenprof.analysis import steps
from greenprof.analysis.advice.registry import WORTH_TIME_S, ProfiledWork, rule
from greenprof.analysis.steps import count_of
from greenprof.analysis.time_split import Hotspot, awaited_work, hotspots, own_worker, sampled_data_s, time_by_worker
from greenprof.results.records.layers import LOADER_WORKERS
from greenprof.results.records.memory import quoted
from greenprof.results.records.notes import Finding
from greenprof.results.run import Run
from greenprof.results.units import quantity

_DOMINANT_SHARE = 0.3
_SLOWER = 1.3
_IDLE_GPU_PERCENT = 50
_SAVED_BY_FUSING = 0.8  # of Adam's step on a CPU, for weights of any size
_MOST_WORKERS = 16


@rule
def warm_up_dominates(work: ProfiledWork) -> Finding | None:
    main = steps.main_steps(work.steps)
    warm_up, step_s = [row for row in main if row.reason == "warm-up"], steps.mean_s(work.steady_steps)
    if step_s is None or work.has_busy_neighbours:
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
        cost_s=excess_s,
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
        cost_s=start_s,
        saving_s=start_s * (starts - 1) / starts or None,
        action=action if starts > 1 else once,
    )


@rule
def steps_slow_down(work: ProfiledWork) -> Finding | None:
    """Finds steps that grow slower. Decoding is left out, since each token attends to all before it."""
    steady = work.steady_steps
    if not steady or steady[0].kind in ("prefill", "decode") or work.has_busy_neighbours:
        return None
    if not (drift := steps.drift(steady)):
        return None
    early_s, late_s = drift
    first_s = min(early_s, statistics.median(row.wall_s / row.count for row in steady[:3]))
    lost_s = sum(row.wall_s - row.count * first_s for row in steady)
    if late_s < _SLOWER * early_s or lost_s < max(0.1 * work.time_s, 5 * WORTH_TIME_S):
        return None
    return Finding(
        finding="The steps slow down",
        evidence=f"A step took {quantity(early_s, 's')} in the first third, and {quantity(late_s, 's')} in the last.",
        cost_s=lost_s,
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
    if data_s > idle_s / 2 or work.has_busy_neighbours:  # another rule, or a note, covers that
        return None
    return Finding(
        finding="The GPU waits for the host",
        evidence=f"{used[0]} was busy for only {percent:.0f}% of the steady steps (sampled).",
        cost_s=idle_s,
        saving_s=idle_s,
        action=(
            "Give it more work for each launch: use larger batches, or `torch.compile`. Move `.item()`, `.cpu()` and "
            "`print` of tensors out of the loop, since each makes the host and the GPU take turns."
        ),
    )


@rule
def waiting_for_data(work: ProfiledWork) -> Finding | None:
    """Finds a slow DataLoader, names the function that makes it so, and says whether more workers would help."""
    data_s = (getattr(work.result, "data_s", None) or 0.0) - work.symptoms.worker_start_s  # another rule covers that
    if not isinstance(work.result, Run) or not _is_large(work, data_s, 0.25):
        return None
    evidence, cause = _evidence(work, data_s), _main_function(work, "data_s", data_s)
    whole, whole_s = "it", data_s
    name = " of ".join(filter(None, [LOADER_WORKERS, own_worker(work.result)]))
    if in_workers := hotspots(work.result, "total_s", name):
        cause, whole, whole_s = in_workers[0], "the workers' time", time_by_worker(work.result)[name]
    if cause:
        evidence += f" {quoted(cause.name)} takes {min(1.0, cause.time_s / whole_s):.0%} of {whole} (sampled)."
    subject = quoted(cause.name) if cause else "the loading"
    workers, saving_s = _with_more_workers(work.result, work, data_s)
    if saving_s >= 0.4 * data_s:
        action = f"Give the DataLoader `num_workers={workers}`, or else make {subject} faster."
    else:
        saving_s = min(data_s, cause.time_s / max(1, work.symptoms.workers)) if cause else data_s
        action = f"Do the work of {subject} once, before the loop, or make it faster."
        action += " This machine has no free cores for more workers."
    return Finding(
        finding="The model waits for data", evidence=evidence, cost_s=data_s, saving_s=saving_s, action=action
    )


def _with_more_workers(run: Run, work: ProfiledWork, data_s: float) -> tuple[int, float]:
    """Gives how many workers would keep up with the model, and the time that they would save on these cores."""
    span_s = run.wall_s - work.parts_s["setup"]
    model_s, present = max(span_s - data_s, 1e-9), work.symptoms.workers
    loading_s = present * span_s or data_s  # workers that the model waits for are always busy
    cores = run.system.get("usable_cores")
    on_all_cores_s = run.cpu_s * span_s / run.wall_s / (cores if isinstance(cores, int) else 1)
    floor_s = max(model_s, on_all_cores_s)
    workers = min(max(math.ceil(loading_s / floor_s - 0.1), present + 1), _MOST_WORKERS)
    first_batch_s = loading_s / max(1, count_of(work.steps))  # nothing hides the wait for it
    return workers, span_s - max(floor_s, loading_s / workers) - first_batch_s


@rule
def costly_optimizer(work: ProfiledWork) -> Finding | None:
    if not _is_large(work, optimizer_s := work.parts_s.get("optimizer", 0.0), 0.3):
        return None
    can_fuse = work.symptoms.has_unfused_adam
    return Finding(
        finding="The optimizer step is costly",
        evidence=_evidence(work, optimizer_s),
        cost_s=optimizer_s,
        saving_s=_SAVED_BY_FUSING * optimizer_s if can_fuse and work.layers[0].device == "cpu" else None,
        action="Pass `fused=True` to the optimizer." if can_fuse else "Use larger batches, or accumulate gradients.",
    )


@rule
def time_outside_the_model(work: ProfiledWork) -> Finding | None:
    """Finds a run that is mostly other code. Set-up, rollouts and evaluation are parts of their own."""
    result = work.result
    other_s = work.parts_s.get("other", (result.outside_s or 0.0) - (result.backward_s or 0.0))
    if not _is_large(work, other_s, 0.5):
        return None
    action = "A faster model cannot help much. Look at which functions and lines take the time."
    if cause := _main_function(work, "other_s", other_s):
        action = f"Start with {quoted(cause.name)}: make it faster, or run it less often."
    return Finding(
        finding="Most time is outside the model",
        evidence=_evidence(work, other_s),
        cost_s=other_s,
        saving_s=min(other_s, cause.time_s) if cause else other_s,
        action=action,
    )


def _main_function(work: ProfiledWork, time: Literal["other_s", "data_s"], whole_s: float) -> Hotspot | None:
    """Gives the function that takes much of this time, if one does. In a loop, it must be in the steady steps."""
    if not isinstance(work.result, Run):
        return None
    found = hotspots(work.result, time)
    if time == "data_s" and (sampled_s := sampled_data_s(work.result)):
        # The wait is timed exactly, so the samples need only tell how it divides.
        found = [one._replace(time_s=one.time_s / sampled_s * (work.result.data_s or 0.0)) for one in found]
    if work.parts_s["setup"] > whole_s / 4:
        in_loop = {one.name for one in hotspots(work.result, "steady_s")}
        found = [one for one in found if one.name in in_loop]
    elif time == "other_s" and (awaited := awaited_work(work.result)):
        found = [awaited]
    return found[0] if found and found[0].time_s >= 0.3 * whole_s else None


def _is_large(work: ProfiledWork, time_s: float, least_share: float) -> bool:
    return work.has_model and time_s > max(least_share * work.time_s, 1e-3 if work.is_repeated else WORTH_TIME_S)


def _evidence(work: ProfiledWork, time_s: float) -> str:
    return f"That takes {quantity(time_s, 's')}, which is {work.share(time_s)} of the time."
