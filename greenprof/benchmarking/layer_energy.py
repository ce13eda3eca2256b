"""Measures each layer's energy, by repeating its call for long enough that a slow counter can see it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from greenprof._util.clocks import Clock
from greenprof._util.progress_bar import Report
from greenprof.benchmarking.workload import Workload
from greenprof.energy.update_periods import UpdatePeriods
from greenprof.errors import describe, describe_failure
from greenprof.profiling.window import EnergyOptions, open_window
from greenprof.results.records.energy import EnergyUse
from greenprof.results.records.layers import LayerRow
from greenprof.results.records.notes import Note, warning
from greenprof.runtimes.protocol import RuntimeLayers
from greenprof.torch_utils import compat
from greenprof.torch_utils.devices import synchronize
from greenprof.torch_utils.nested import is_leaf, is_tensor, leaves, mapped, tensors_in
from greenprof.torch_utils.restoring import state_kept
from greenprof.torch_utils.tensors import learned_tensors
from greenprof.tracing.modules.interception import INTERCEPTION, EndedCall, Listener

if TYPE_CHECKING:
    from torch.nn import Module


DEFAULT_BUDGET_S = 60.0
_BURST_S = 0.02  # of queued work, between waits for a GPU
_MISSING = "layer_energy_missing"


_PLAIN = (bool, int, float, str, type(None))


class _CallEnergy(NamedTuple):
    """The energy and the time of one call of a layer."""

    energy_j: float
    uncertainty_j: float
    time_s: float


def measure_layers(
    workload: Workload, table: RuntimeLayers, whole: EnergyUse, periods: UpdatePeriods, budget_s: float, report: Report
) -> tuple[Sequence[LayerRow], float | None]:
    """Gives the table's rows with their energies, and the sum of those. The slowest layers are measured first."""
    notes, now = workload.runtime.notes, workload.clock.now
    if table.trace is None or not whole.energy_j or periods.slowest_s is None:
        cause = "no sensor gave a reading" if table.trace else "only torch modules can be repeated on their own"
        notes.append(warning(_MISSING, f"Energy by layer was not measured, because {cause}."))
        return table.rows, None
    give_up_at = now() + budget_s
    recorder = LeafRecorder(table.trace.row_of)
    with contextlib.closing(recorder), workload.calling():
        workload.renew_inputs()
        workload.call()
    calls = sorted(recorder.calls.values(), key=lambda call: -sum(table.rows[row].self_s for row in call.uses))
    affordable_s = 0.8 * budget_s / max(1, len(calls)) - periods.slowest_s
    window_s = max(periods.shortest_window_s, min(periods.ample_window_s, affordable_s), 0.25)
    costs: dict[LeafCall, _CallEnergy] = {}
    problems: Counter[str] = Counter()
    for number, call in enumerate(calls):
        report(number / len(calls), "energy by layer")
        if now() + window_s > give_up_at:
            problems[f"the budget of {budget_s:g} s ran out; set layer_energy to a larger number of seconds"] += 1
            continue
        try:
            costs[call] = _measure_call(call, workload, window_s, periods, whole)
        except Exception as error:  # the user's layer may not bear being called on its own
            problems[f"{type(call.module).__name__}: {describe(error)}"] += 1
    for problem, count in problems.most_common(3):
        notes.append(warning(_MISSING, f"The energy of {count} distinct layers is unknown ({problem})."))
    notes += recorder.notes
    return _with_energies(table.rows, calls, costs)


def _measure_call(
    call: LeafCall, workload: Workload, window_s: float, periods: UpdatePeriods, whole: EnergyUse
) -> _CallEnergy:
    clock = workload.clock
    steady = periods.for_next_window(clock)
    with sys.modules["torch"].no_grad(), workload.calling(), call.replaying() as replay:
        settling_s = max(periods.slowest_s or 0.0, _BURST_S)  # power takes a moment to follow the work
        count, elapsed_s = _repeat(replay, 1, settling_s, clock)
        with open_window(clock, EnergyOptions(estimate=False, steady=steady)) as window:
            count, _ = _repeat(replay, max(1, int(_BURST_S * count / elapsed_s)), window_s, clock)
    usage = window.usage()
    if usage.energy.energy_j is None or not _covers_as_much(usage.energy, whole):
        raise RuntimeError("not every sensor gave a reading")
    uncertainty_j = sum(row.uncertainty_j or 0.0 for row in usage.energy.domains if row.counted)
    return _CallEnergy(usage.energy.energy_j / count, uncertainty_j / count, usage.wall_s / count)


def _covers_as_much(layer: EnergyUse, whole: EnergyUse) -> bool:
    """Says whether a layer has a complete figure from each of the sensors that are in the whole model's total."""
    complete = {(row.sensor, row.domain) for row in layer.domains if row.counted and row.status == "measured"}
    return complete == {(row.sensor, row.domain) for row in whole.domains if row.counted}


def _repeat(replay: Callable[[], object], burst: int, least_s: float, clock: Clock) -> tuple[int, float]:
    """Replays a call in bursts for at least `least_s`, and gives the number of calls and their time."""
    began, count = clock.now(), 0
    while (elapsed_s := clock.now() - began) < least_s or not count:
        for _ in range(burst):
            replay()
        synchronize()
        count += burst
    return count, elapsed_s


def _with_energies(
    rows: Sequence[LayerRow], calls: Sequence[LeafCall], costs: Mapping[LeafCall, _CallEnergy]
) -> tuple[Sequence[LayerRow], float | None]:
    """Fills in the rows. A layer gets a figure only if every one of its distinct calls was measured."""
    calls_by_row: dict[int, list[LeafCall]] = defaultdict(list)
    for call in calls:
        for number in call.uses:
            calls_by_row[number].append(call)
    filled, energies_j = list(rows), []
    for number, own in calls_by_row.items():
        if all(call in costs for call in own):
            energy_j = sum(costs[call].energy_j * call.uses[number] for call in own)
            filled[number] = dataclasses.replace(
                rows[number],
                energy_per_call_j=energy_j,
                uncertainty_j=sum(costs[call].uncertainty_j * call.uses[number] for call in own),
                power_w=energy_j / sum(costs[call].time_s * call.uses[number] for call in own),
            )
            energies_j.append(energy_j)
    return filled, sum(energies_j) if energies_j else None


@dataclass(eq=False)
class LeafCall:
    """One distinct call of a module that calls no others, with a copy of its inputs. `uses` counts it by row."""

    module: Module
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    autocast: dict[str, Any]
    uses: Counter[int] = field(default_factory=Counter)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[Callable[[], Any]]:
        """Yields a function that makes the call once. The user's hooks are skipped, and the module ends as it began."""
        torch, module = sys.modules["torch"], self.module
        args, kwargs = inputs = _copied(self.inputs)
        call = functools.partial(compat.call_without_hooks(module), *args, **kwargs)
        tensors = list(tensors_in(inputs))
        with contextlib.ExitStack() as undo:
            undo.enter_context(state_kept(module))
            for buffer in module.buffers():
                buffer.data = buffer.data.clone()
            for device, dtype in self.autocast.items():
                undo.enter_context(torch.autocast(device, dtype))
            call()
            settled = _copied(tensors)
            call()
            drifting = [(now, then) for now, then in zip(tensors, settled, strict=True) if not torch.equal(now, then)]

            def renewed() -> Any:  # repeated in place, a step such as x *= 2 would soon work on infinities
                for now, then in drifting:
                    now.copy_(then)
                return call()

            yield renewed if drifting else call


class LeafRecorder(Listener):
    """Collects the distinct `LeafCall`s until `close`. `row_of` gives the row of the last in a chain of calls."""

    def __init__(self, row_of: Callable[[list[Module]], int | None]) -> None:
        self.calls: dict[object, LeafCall] = {}
        self.notes: list[Note] = []
        self._row_of, self._open = row_of, _OpenCalls()
        self._base = set(vars(sys.modules["torch"].nn.Module()))
        INTERCEPTION.subscribe(self)

    def close(self) -> None:
        INTERCEPTION.unsubscribe(self)

    def failed(self, error: Exception) -> None:
        text = f"Some layers' inputs could not be kept, so their energy is unknown ({describe_failure(error)})."
        self.notes = [warning(_MISSING, text)]

    def before(self, module: Module) -> None:
        self._open.modules.append(module)
        if self._row_of(self._open.modules) is not None:
            self._open.latest = module

    def after(self, module: Module, call: EndedCall) -> None:
        layer, torch = self._row_of(self._open.modules), sys.modules["torch"]
        self._open.modules.pop()
        if layer is None or call.has_raised or self._open.latest is not module:
            return
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
        args, kwargs = call.args, call.kwargs
        key = _module_signature(module, self._base), _signature(dict(enumerate(args)) | kwargs), _signature(autocast)
        if key not in self.calls:
            self.calls[key] = LeafCall(module, _copied((args, copy.copy(kwargs))), autocast)
        self.calls[key].uses[layer] += 1


class _OpenCalls(threading.local):
    """The modules whose calls have begun and not ended in this thread, and the last layer to be called."""

    def __init__(self) -> None:
        self.modules: list[Module] = []
        self.latest: Module | None = None


def _signature(named: Mapping[Any, object]) -> object:
    """Gives a key that is equal for values that cost the same to work on, such as tensors of one shape and dtype."""
    return tuple((name, *map(_leaf_signature, leaves(value, is_leaf))) for name, value in named.items())


def _leaf_signature(value: object) -> object:
    torch = sys.modules["torch"]
    if is_tensor(value):
        is_dense = value.layout == torch.strided and not value.is_nested
        return (value.shape, value.stride(), value.dtype, value.device) if is_dense else id(value)
    if isinstance(value, (*_PLAIN, torch.dtype)):
        return value
    return getattr(value, "__code__", None) or (id(value) if callable(value) else type(value))


def _module_signature(module: Module, base: set[str]) -> object:
    settings = {name: value for name, value in vars(module).items() if name not in base}
    children = tuple(_module_signature(child, base) for child in module.children())
    tensors = [*learned_tensors(module).values(), *module.buffers(recurse=False)]
    return type(module), module.training, _signature(settings), tuple(map(_leaf_signature, tensors)), children


def _copied(value: Any) -> Any:
    copies: dict[int, Any] = {}  # one tensor given twice stays one
    return mapped(lambda tensor: copies.setdefault(id(tensor), tensor.detach().clone()), value, is_tensor)
