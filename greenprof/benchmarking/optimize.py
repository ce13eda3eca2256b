"""`optimize()` and `transform()`."""

import contextlib
import copy
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

from greenprof.arguments import check_name, check_positive
from greenprof.benchmarking import cost_per_call as windows
from greenprof.benchmarking import output_error as outputs
from greenprof.benchmarking import verdicts as comparing
from greenprof.benchmarking.interleaving import ENERGY_ROUNDS, Contest
from greenprof.benchmarking.progress_bar import progress
from greenprof.benchmarking.timer import BenchmarkOptions
from greenprof.benchmarking.workload import is_session, onnx_path
from greenprof.comparing import notes_on
from greenprof.energy.domain_meter import shortest_window_s
from greenprof.errors import ArgumentError, GreenprofError, NotApplicableError
from greenprof.results.comparison import Comparison
from greenprof.results.history import remember
from greenprof.runtimes.inputs import Arguments, call_of_module, feeds_of, is_module
from greenprof.runtimes.recipes import onnx_steps
from greenprof.runtimes.recipes import syntax as recipes
from greenprof.runtimes.recipes.syntax import ORIGINAL, Workshop
from greenprof.static.analyze import default_name
from greenprof.system.machine import usable_cores
from greenprof.tracing.restoring import random_state_kept

_BUILDING_SHARE = 0.75  # of the budget; the rest is for timing


def transform(model: Any, recipe: str, inputs: Any = None) -> Any:
    """A copy of a module, changed by a recipe such as "onnx+int8", that is called as the original is.

    For an ONNX file or session, a new session. Export and calibration need example `inputs`.
    """
    workshop = workshop_for(model, inputs, None)
    if inputs is None and not workshop.is_onnx and "onnx" in dict(recipes.parse(recipe, is_onnx=False)):
        raise ArgumentError("Exporting to ONNX needs example inputs: transform(model, recipe, inputs).")
    with random_state_kept():
        return workshop.apply(recipe)


def workshop_for(model: Any, inputs: Any, device: str | None) -> Workshop:
    if is_module(model):
        from greenprof.runtimes.recipes.torch_steps import device_of

        model = copy.deepcopy(model).to(device) if device else model
        home = device_of(model)
        call = outputs.mapped(lambda a: a.to(home) if hasattr(a, "detach") else a, call_of_module(model, inputs))
        return Workshop(model, call[0], call[1], str(home) if home.type == "cuda" else "cpu")
    if isinstance(model, str | os.PathLike):
        model = onnx_steps.session_of(onnx_path(model), device)
    if not is_session(model) or (source := onnx_steps.source_of(model)) is None:
        raise ArgumentError(f"Expected a torch module, an .onnx file or a session, not a {type(model).__name__}.")
    return Workshop(source, (), feeds_of(model, inputs, []), device or onnx_steps.device_of(model))


def optimize(
    model: Any,
    inputs: Any = None,
    *,
    name: str | None = None,
    recipes: Sequence[str] | None = None,
    objective: Literal["time", "energy"] = "time",
    tolerance: float = 0.02,
    accuracy: Callable[[Any], float] | None = None,
    accuracy_tolerance: float = 0.01,
    seconds: float = 180,
    items: float = 1,
    warmup: int | None = None,
    iterations: int | None = None,
    device: str | None = None,
    energy: bool = True,
) -> Comparison:
    """Try recipes on copies of a model, and compare them. `transform(model, result.best, inputs)` gives the winner.

    recipes: which to try, in place of all that apply on this machine.
    objective: what the best one has least of.
    tolerance: the largest output error that is acceptable, as a share of the largest output value.
    accuracy, accuracy_tolerance: judge by a function of the candidate instead, which may fall by this much.
    seconds: the time budget. A recipe is begun only if it is likely to fit.
    """
    began = time.perf_counter()
    check_name(name)
    check_positive("seconds", seconds)
    for label, value in [("tolerance", tolerance), ("accuracy_tolerance", accuracy_tolerance)]:
        check_positive(label, value or 1)
    options = BenchmarkOptions(items, warmup, iterations, None, None, layers=False, energy=energy)
    period_s = windows.sensor_period_s(options)
    if objective not in ("time", "energy"):
        raise ArgumentError(f"objective must be 'time' or 'energy', not {objective!r:.80}.")
    if objective == "energy" and period_s is None:
        raise NotApplicableError("No energy sensor can be read here, and an estimate never decides. Aim at time.")
    workshop = workshop_for(model, inputs, device)
    plan = _plan(workshop, recipes)
    given = workshop.kwargs if workshop.is_onnx else Arguments(workshop.args, workshop.kwargs)
    with contextlib.ExitStack() as undo:
        report = undo.enter_context(progress("Optimising"))
        undo.enter_context(random_state_kept())
        contest = Contest(options, accuracy, undo)
        energy_s = ENERGY_ROUNDS * shortest_window_s(period_s) if period_s else 0.0
        for recipe, obstacle in plan.items():
            used_s = time.perf_counter() - began + len(contest.samplers) * energy_s
            report(used_s / seconds, recipe)
            if recipe != ORIGINAL and not obstacle:
                needed_s = _likely_s(recipe, workshop) + 12 * contest.samplers[ORIGINAL].usual_s + energy_s
                if used_s + needed_s > _BUILDING_SHARE * seconds:
                    obstacle = f"It would take about {needed_s:.0f} s, which the budget no longer has. Raise seconds=."
            if obstacle:
                contest.skip(recipe, obstacle)
            else:
                contest.enter(recipe, functools.partial(workshop.apply, recipe), given)
            if ORIGINAL not in contest.samplers:
                raise GreenprofError(f"The model itself fails: {contest.entries[ORIGINAL].row['reason']}")
        left_s = seconds - (time.perf_counter() - began) - len(contest.samplers) * energy_s
        round_s = sum(sampler.usual_s for sampler in contest.samplers.values())
        timing_s = max(0.05, min(0.8 * left_s - 2 * round_s, max(2.0, 50 * round_s)))
        entries = contest.run(report, options if iterations else dataclasses.replace(options, seconds=timing_s))
    goal = _judge(entries, tolerance, accuracy_tolerance if accuracy else None)
    for entry in entries:
        entry.row["code"] = _code(entry.name, workshop) if entry.result else None
    notes = notes_on(entries)
    if any("static_int8" in entry.name and entry.result for entry in entries) and not accuracy:
        notes.append("Static INT8 is calibrated and checked on the same inputs. Pass accuracy= to check it on others.")
    title = name or f"Optimising {default_name(model)}"
    comparison = comparing.build(entries, title, notes, goal=f"least {objective}, {goal}", aim=objective)
    remember(comparison)
    return comparison


def _code(recipe: str, workshop: Workshop) -> str:
    return recipes.code(recipe, is_onnx=workshop.is_onnx, device=workshop.device)


def _plan(workshop: Workshop, chosen: Sequence[str] | None) -> dict[str, str | None]:
    """Each recipe, cheapest first, and why it cannot work here if that is known."""
    if chosen is not None:
        chosen = [chosen] if isinstance(chosen, str) else list(chosen)
        for recipe in chosen:
            recipes.parse(recipe, is_onnx=workshop.is_onnx)
        return dict.fromkeys([ORIGINAL, *chosen])
    cores, is_on_cpu = usable_cores(), workshop.device == "cpu"
    if workshop.is_onnx:
        threads = [f"threads={count}" for count in sorted({1, cores // 2} - {0, cores}) if is_on_cpu]
        return dict.fromkeys([ORIGINAL, *threads, "int8", "static_int8"])
    import torch

    from greenprof.runtimes.recipes.torch_steps import device_of, has_native

    plan: dict[str, str | None] = dict.fromkeys([ORIGINAL, "channels_last", "int8"])
    for kind in ("bf16", "fp16"):
        plan[kind] = None if has_native(kind, device_of(workshop.model)) else f"This device would only emulate {kind}."
    threads = [f"threads={n}" for n in sorted({1, cores // 2, cores} - {0, torch.get_num_threads()}) if is_on_cpu]
    return plan | dict.fromkeys([*threads, "prune", "onnx", "onnx+int8", "onnx+static_int8", "compile"])


def _likely_s(recipe: str, workshop: Workshop) -> float:
    """A rough time to build a recipe, since neither an export nor a compilation can be stopped halfway."""
    if workshop.is_onnx:
        return 2.0 if "int8" in recipe else 0.2
    modules, millions = len(list(workshop.model.modules())), sum(p.numel() for p in workshop.model.parameters()) / 1e6
    likely_s = 0.02 * millions + (20 + 0.12 * modules if "compile" in recipe else 0)
    likely_s += 4 + 0.04 * modules if "onnx" in recipe and not workshop._exports else 0
    return likely_s + (0.5 + 0.15 * millions if "prune" in recipe or ("onnx" in recipe and "int8" in recipe) else 0)


def _judge(entries: list[comparing.Entry], tolerance: float, accuracy_tolerance: float | None) -> str:
    """Mark the candidates that are too far from the original, and give the rule in words."""
    reference = entries[0].row.get("accuracy")
    for entry in entries[1:]:
        row = entry.row
        if entry.result is None or row.get("acceptable") is False:
            continue
        if accuracy_tolerance is not None:
            drop = None if reference is None or row.get("accuracy") is None else reference - row["accuracy"]
            excess, limit, what = drop, accuracy_tolerance + 1e-12, "loss of accuracy"
        else:
            excess, limit, what = row.get("relative_error"), tolerance, "output error"
        if excess is None or excess > limit:
            reason = f"Its {what} is unknown." if excess is None else f"Its {what}, {excess:.2g}, is over {limit:g}."
            row |= {"acceptable": False, "reason": row.get("reason") or reason}
    if accuracy_tolerance is not None:
        return f"with accuracy within {accuracy_tolerance:g}"
    return f"with output error within {100 * tolerance:g}% of the largest value"
