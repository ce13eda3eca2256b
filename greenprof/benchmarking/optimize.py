"""`optimize()` compares the recipes that may make a model faster, and `transform()` applies one."""

import dataclasses
import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from greenprof._util import call_site, clocks
from greenprof._util.arguments import check_name, check_not_negative, check_positive
from greenprof._util.names import default_name
from greenprof._util.progress_bar import progress
from greenprof.analysis import verdicts
from greenprof.analysis.output_error import USUAL_TOLERANCE
from greenprof.analysis.verdicts import Aim
from greenprof.benchmarking.acceptance import USUAL_ACCURACY_TOLERANCE, AcceptanceRule
from greenprof.benchmarking.interleaving import ENERGY_ROUNDS, Accuracy, Interleaving, check_accuracy, notes_on
from greenprof.benchmarking.options import BenchmarkOptions
from greenprof.benchmarking.rounds import sensor_periods
from greenprof.errors import ArgumentError, GreenprofError, NotApplicableError
from greenprof.results.comparison import Comparison
from greenprof.results.history import remember
from greenprof.results.records.notes import Failures, warning
from greenprof.runtimes.protocol import Runtime
from greenprof.runtimes.recipes import printed_code
from greenprof.runtimes.recipes.protocol import ORIGINAL, Recipes
from greenprof.runtimes.registry import examples_for, runtime_for
from greenprof.torch_utils.example_inputs import is_module
from greenprof.torch_utils.restoring import random_state_kept
from greenprof.totals.job_meter import JobMeter

_BUILDING_SHARE = 0.75  # of the budget; the rest is for timing


def optimize(
    model: object,
    inputs: object = None,
    *,
    name: str | None = None,
    recipes: Sequence[str] | None = None,
    objective: Aim = "time",
    tolerance: float = USUAL_TOLERANCE,
    accuracy: Accuracy | None = None,
    accuracy_tolerance: float = USUAL_ACCURACY_TOLERANCE,
    seconds: float = 180,
    items: float = 1,
    warmup: int | None = None,
    iterations: int | None = None,
    device: str | None = None,
    energy: bool = True,
) -> Comparison:
    """Tries recipes such as INT8 and ONNX Runtime on copies of a model, and gives their `Comparison`.

    A recipe whose output could not be checked never wins. Each row's `code` runs as pasted: it uses your own variables,
    and assigns only `build_fast` and the winner, `fast` (or `fast_2`, if that is taken).

    model: a module, an ONNX model or session, or a transformers model's `generate`.
    inputs: one example, or a list of several. The first is timed, the first half calibrates, and all are checked.
    name: the result's name.
    recipes: which to try, in place of all that apply on this machine. `transform` lists their steps.
    objective: `"time"`, or `"energy"`, which needs a sensor.
    tolerance: the largest output error allowed, as a share of the largest output value. At 0.02 or more, embeddings and
        logits also pass if they point the same way and give the same answers.
    accuracy, accuracy_tolerance: judge by this function of the candidate instead, which may fall by this much.
    seconds: the time budget. A recipe is begun only if it is likely to fit, since an export cannot be stopped.
    items, warmup, iterations, device, energy: as for `benchmark`.

    >>> found = gp.optimize(model, batch, recipes=["int8"], iterations=10)
    >>> fast = gp.transform(model, found.best, batch)
    """
    now = clocks.current.now
    began = now()
    check_name(name)
    check_positive("seconds", seconds)
    check_not_negative("tolerance", tolerance)
    check_not_negative("accuracy_tolerance", accuracy_tolerance)
    check_accuracy(accuracy)
    if recipes is not None and not isinstance(recipes, Iterable):
        raise ArgumentError(f'recipes must be a list such as ["int8", "onnx"], not {recipes!r:.80}.')
    seconds = float(seconds)
    if objective not in ("time", "energy"):
        raise ArgumentError(f"objective must be 'time' or 'energy', not {objective!r:.80}.")
    options = BenchmarkOptions(items, warmup, iterations, None, device, layers=False, energy=energy)
    periods = sensor_periods(options, Failures())  # the interleaving tries again, and notes a failure
    if objective == "energy" and periods.slowest_s is None:
        raise NotApplicableError(
            "No energy sensor can be read on this machine, and the CPU estimate is too rough to choose between "
            'recipes. Use objective="time" instead.'
        )
    with random_state_kept():
        examples = examples_for(model, inputs, options.device)
    original, available = examples.runtime, examples.recipes()
    plan = _recipes_to_try(available, recipes)
    energy_s = ENERGY_ROUNDS * periods.shortest_window_s  # for each candidate
    title = name or f"Optimising {default_name(model)}"

    meter = JobMeter(title, "comparison", energy=energy)
    with meter as job, progress("Optimising") as report, Interleaving(options, accuracy) as interleaving:
        timers = interleaving.timers

        def committed_s() -> float:
            return now() - began + len(timers) * energy_s

        for recipe, obstacle in plan.items():
            report(committed_s() / seconds, recipe)
            if recipe != ORIGINAL and not obstacle:
                needed_s = available.likely_build_s(recipe) + 12 * timers[ORIGINAL].usual_s + energy_s
                if committed_s() + needed_s > _BUILDING_SHARE * seconds:
                    obstacle = f"It would take about {needed_s:.0f} s, which is more than is left of the time budget. "
                    obstacle += "Raise seconds= to try it."
            if obstacle:
                interleaving.skip(recipe, obstacle)
            else:
                interleaving.add(recipe, functools.partial(_transformed_runtime, original, available, recipe))
            if ORIGINAL not in timers:
                raise GreenprofError(f"The model itself fails: {interleaving.candidates[ORIGINAL].reason}")
        report(committed_s() / seconds, "checking outputs")
        interleaving.check_on([example.arguments for example in examples.every[1:]])
        round_s = sum(timer.usual_s for timer in timers.values())
        timing_s = max(0.05, min(0.8 * (seconds - committed_s()) - 2 * round_s, max(2.0, 50 * round_s)))
        candidates = interleaving.run(report, options if iterations else dataclasses.replace(options, seconds=timing_s))

    written = {"model": "YOUR_MODEL", "inputs": "YOUR_INPUTS"}
    with interleaving.failures.contained("Reading the names of the arguments"):
        written = call_site.expressions(sys._getframe(1), "optimize", {"model": model, "inputs": inputs})
        written["winner"] = call_site.unused_name(sys._getframe(1), "fast")
    rule = AcceptanceRule(float(tolerance), float(accuracy_tolerance) if accuracy else None, needs_reference=True)
    rule.apply(candidates)
    measured = [candidate for candidate in candidates if candidate.result]
    for candidate in measured:
        with interleaving.failures.contained(f"Writing the code of {candidate.name}"):
            candidate.code = printed_code.pasted(available.code(candidate.name), **written)
    notes = notes_on(candidates) + interleaving.failures.notes
    if any("static_int8" in candidate.name for candidate in measured) and not accuracy and len(examples.every) == 1:
        text = "Static INT8 was calibrated and checked on the same inputs. Give a list of inputs to check it on others."
        notes.append(warning("calibrated_on_test_inputs", text))
    if is_module(model) and getattr(model, "can_generate", bool)():
        text = (
            "This timed one forward pass, and the best recipe may not be able to generate. "
            "To judge the recipes on generation, use `gp.optimize(model.generate, inputs)`."
        )
        notes.append(warning("one_forward_pass", text))
    comparison = verdicts.build(candidates, title, notes, goal=f"least {objective}, {rule}", aim=objective)
    job.stop_for(comparison)
    remember(comparison)
    return comparison


def transform(model: object, recipe: str, inputs: object = None) -> Any:
    """Applies a recipe to a copy of a model. The copy is called as the original is.

    `int8` uses `torch.ao.quantization` while torch has it, and torchao after that. Where torch has no quantised engine,
    as on Apple silicon, it chooses QNNPACK, so set `torch.backends.quantized.engine` yourself to load the result
    elsewhere. An export gets as many threads as torch has.

    model: a module; an ONNX file or session, which gives a new session; or a model's `generate`.
    recipe: steps joined by `+`. They are `fp32`, `bf16`, `fp16`, `channels_last`, `int8`, `torchao_int8`, `prune` or
        `prune=SHARE`, `compile`, `threads=N` and `onnx`. After `onnx` may come `int8`, `static_int8` or `threads=N`.
    inputs: examples, which an export or a calibration needs.

    >>> half = gp.transform(model, "bf16")
    >>> half(batch).shape == model(batch).shape
    True
    """
    with random_state_kept():
        return examples_for(model, inputs).recipes().apply(recipe)


def _recipes_to_try(available: Recipes, chosen: Sequence[str] | None) -> dict[str, str | None]:
    """Gives each recipe to try, with the reason why it cannot work here if that is known."""
    if chosen is None:
        return available.usual()
    chosen = [chosen] if isinstance(chosen, str) else list(chosen)
    for recipe in chosen:
        available.check(recipe)
    return dict.fromkeys([ORIGINAL, *chosen])


def _transformed_runtime(original: Runtime, available: Recipes, recipe: str) -> Runtime:
    return runtime_for(available.apply(recipe), original.inputs)
