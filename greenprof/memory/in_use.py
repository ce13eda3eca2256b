"""Defines `memory_in_use()`, which finds the variables that keep memory alive, and how much each has to itself."""

import contextlib
import gc
import sys
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

from greenprof._util.shells import running_shell
from greenprof._util.stacks import locals_of
from greenprof.memory.references import Buffer, ReferenceWalker, Walk
from greenprof.results.memory import DeviceRow, HolderRow, InUseRecords, MemoryInUse
from greenprof.results.records.notes import Failures, Note, info, warning
from greenprof.results.units import quantity
from greenprof.system import memory_limit
from greenprof.torch_utils import compat
from greenprof.torch_utils import devices as torch_devices
from greenprof.torch_utils.tensors import all_instances, storages_of

_TRACEBACK = "the last traceback"
_FORGET_IN_PYTHON = "sys.last_exc = sys.last_value = sys.last_traceback = None"
_FORGET_IN_IPYTHON = "get_ipython().InteractiveTB.tb = None"
LONGEST_S = 2.0
_MOST_LOOKED_AT = 5000
_SHARED_BY_ALL = (type, ModuleType, FunctionType, BuiltinFunctionType)
_WORTH_FREEING_ALONE = 0.1  # of what a holder reaches

Shares = Counter[tuple[str, frozenset[int]]]  # bytes, by their device and by the numbers of all who reach them


class _Holder(NamedTuple):
    """Something that the user can delete to free memory: a variable, a stored output or the last traceback."""

    name: str
    kind: Literal["variable", "output", "traceback"]
    type: str
    roots: list[object]


def memory_in_use() -> MemoryInUse:
    """Lists the variables, outputs and tracebacks that keep tensors, arrays and DataFrames alive, as a `MemoryInUse`.

    `%greenprof memory` shows the same. A tensor reaches its gradient and what its autograd graph keeps, so one stored
    loss can hold a whole step. The search runs none of your properties, misses what a library's own cache holds, and
    stops after two seconds. Outside a notebook it lists the caller's variables.

    >>> lines_to_run = gp.memory_in_use().table.to_free
    """
    collected = (failures := Failures()).attempt("Collecting garbage", _collected_bytes) or 0
    holders, namespaces = _find_holders(sys._getframe(1))
    walks = _walked(holders, ReferenceWalker(namespaces, failures))
    shares = _shared_bytes([walk.buffers for walk in walks])
    held: Counter[str] = Counter()
    for (device, _), size in shares.items():
        held[device] += size
    unfinished = [one.name for one, walk in zip(holders, walks, strict=True) if not (walk.is_done and walk.is_whole)]
    is_complete = not unfinished and not failures.notes
    devices = dict.fromkeys([*held, "cpu"])
    with failures.contained("Listing the GPUs"):
        devices |= dict.fromkeys(f"cuda:{index}" for index in torch_devices.cuda_devices_in_use())
    records = InUseRecords(
        table=sorted(_rows(holders, shares), key=lambda row: (-row.own_bytes, -row.bytes)),
        devices=[DeviceRow(device=one, held_bytes=held[one], used_bytes=_used_bytes(one, failures)) for one in devices],
        note_details=_notes(unfinished, collected) + failures.notes,
    )
    return MemoryInUse(name="Memory in use", held_bytes=held.total(), complete=is_complete, records=records)


def _collected_bytes() -> int:
    """Runs the garbage collector, and gives the bytes of the tensors that had only been waiting for it."""
    tensors = all_instances().tensors if torch_devices.loaded_torch() else []
    sizes = {id(one): (weakref.ref(one), one.nbytes()) for tensor in tensors for one in storages_of(tensor)}
    del tensors
    gc.collect()
    return sum(size for storage, size in sizes.values() if storage() is None)


def _has_a_cycle(root: object) -> bool:
    """Says whether the objects near a value refer to each other, so that only the garbage collector frees them."""
    done, path, looks = set[int](), {id(root)}, [(root, iter(gc.get_referents(root)))]
    while looks and len(done) < _MOST_LOOKED_AT:
        owner, parts = looks[-1]
        if (part := next(parts, looks)) is looks:
            path.remove(id(looks.pop()[0]))
            done.add(id(owner))
        elif id(part) in path:
            return True
        elif id(part) not in done and gc.is_tracked(part) and not issubclass(type(part), _SHARED_BY_ALL):
            path.add(id(part))
            looks.append((part, iter(gc.get_referents(part))))
    return False


def _find_holders(caller: FrameType) -> tuple[list[_Holder], list[dict[str, Any]]]:
    """Lists the notebook's holders, or outside one those that the caller can name. Also gives their namespaces."""
    shell = running_shell()
    is_ours = str(caller.f_globals.get("__name__")).startswith("greenprof.")
    namespaces = [shell.user_ns] if shell and is_ours else [caller.f_globals]
    variables = dict(namespaces[0]) | ({} if is_ours else locals_of(caller))
    outputs: dict[int, object] = {}
    if shell and namespaces[0] is shell.user_ns:
        outputs, hidden = dict(shell.history_manager.output_hist), shell.user_ns_hidden
        aliases = {"_", "__", "___", *(f"_{number}" for number in outputs)}
        shown = set(map(id, outputs.values()))
        variables = {
            name: value
            for name, value in variables.items()
            if hidden.get(name, hidden) is not value and not (name in aliases and id(value) in shown)
        }
    found = [_holder(name, "variable", value) for name, value in variables.items() if str(name).isidentifier()]
    found += [_holder(f"Out[{number}]", "output", value) for number, value in outputs.items()]
    if (error := getattr(sys, "last_value", None)) is not None:
        # After a syntax error, only IPython still has the traceback of the failure before it.
        roots = [error, getattr(sys, "last_traceback", None), shell and shell.InteractiveTB.tb]
        found.append(_Holder(_TRACEBACK, "traceback", _type_name(error), roots))
    return found, namespaces


def _holder(name: str, kind: Literal["variable", "output"], value: object) -> _Holder:
    return _Holder(name, kind, _type_name(value), [value])


def _type_name(value: object) -> str:
    """Gives the name of a value's type, without running any code of a metaclass."""
    return str(type.__dict__["__name__"].__get__(type(value)))


def _walked(holders: Sequence[_Holder], walker: ReferenceWalker) -> list[Walk]:
    """Follows the references from all the holders in turn, until they are done or the time is up."""
    walks = going = [Walk(walker, holder.roots) for holder in holders]
    deadline = time.monotonic() + LONGEST_S
    with compat.without_subclass_code() if torch_devices.loaded_torch() else contextlib.nullcontext():
        while going and time.monotonic() < deadline:
            for walk in going:
                if time.monotonic() < deadline:
                    walk.advance()
            going = [walk for walk in going if not walk.is_done]
    return walks


def _shared_bytes(reached: Sequence[set[Buffer]]) -> Shares:
    """Sums the bytes by who reaches them. Buffers that overlap, as an array's and its tensor's do, count once."""
    owners: dict[Buffer, set[int]] = defaultdict(set)
    for number, buffers in enumerate(reached):
        for buffer in buffers:
            owners[buffer].add(number)
    shares: Shares = Counter()
    device, start, end, sharers = "", 0, 0, set[int]()
    for buffer in [*sorted(owners), Buffer("", 0, 0)]:
        if buffer.device != device or buffer.address >= end:
            shares[device, frozenset(sharers)] += end - start
            device, start, end, sharers = buffer.device, buffer.address, buffer.address, set()
        end = max(end, buffer.address + buffer.size)
        sharers |= owners.get(buffer, set())
    return +shares


def _rows(holders: Sequence[_Holder], shares: Shares) -> Iterator[HolderRow]:
    groups: dict[tuple[int, str], dict[frozenset[int], int]] = defaultdict(dict)
    for (device, sharers), size in shares.items():
        for number in sharers:
            groups[number, device][sharers] = size
    for (number, device), sizes in groups.items():
        size, own_bytes = sum(sizes.values()), sizes.get(frozenset([number]), 0)
        others = () if own_bytes > _WORTH_FREEING_ALONE * size else sorted(max(sizes, key=sizes.__getitem__) - {number})
        holder, line = holders[number], _line_that_frees([holders[one] for one in (number, *others)])
        yield HolderRow(
            holder=holder.name, type=holder.type, device=device, bytes=size, own_bytes=own_bytes, to_free=line
        )


def _line_that_frees(holders: Sequence[_Holder]) -> str:
    """Writes the line of code that would let go of these holders."""
    variables = [holder.name for holder in holders if holder.kind == "variable"]
    outputs = [f"_{holder.name[4:-1]}" for holder in holders if holder.kind == "output"]
    if len(holders) == len(outputs) == 1:
        return f"%xdel {outputs[0]}"
    statements = [f"del {', '.join(variables)}"] if variables else []
    statements += [f'get_ipython().del_var("{name}")' for name in outputs]
    if any(holder.kind == "traceback" for holder in holders):
        in_ipython = [_FORGET_IN_IPYTHON] if running_shell() else []
        statements += ["import gc, sys", _FORGET_IN_PYTHON, *in_ipython, "gc.collect()"]
    elif any(_has_a_cycle(root) for holder in holders for root in holder.roots):
        statements += ["import gc", "gc.collect()"]
    return "; ".join(statements)


def _used_bytes(device: str, failures: Failures) -> int | None:
    with failures.contained(f"Reading the memory in use on {device}"):
        if device == "cpu":
            return memory_limit.resident_bytes()
        if device.startswith("cuda"):
            return int(torch_devices.cuda().memory_allocated(device))
    return None


def _notes(unfinished: list[str], collected_bytes: int) -> list[Note]:
    text = f"The garbage collector was run first, and freed {quantity(collected_bytes, 'B')} of tensors."
    notes = [info("garbage_collected", text)] * (collected_bytes > 1 << 20)
    if not unfinished:
        return notes
    names = ", ".join(unfinished[:5]) + (f" and {len(unfinished) - 5:,} more" if unfinished[5:] else "")
    text = (
        f"There was no time to look through all of {names}. They may hold more than is shown, "
        "including some of what another holder seems to have to itself."
    )
    return [*notes, warning("walk_unfinished", text)]
