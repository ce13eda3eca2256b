"""A torch module as a `Graph`, from the operators that one forward pass dispatches."""

import contextlib
import copy
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from greenprof.errors import ArgumentError, GreenprofError, describe, warnings_ignored
from greenprof.flops.graph import Graph, Node, Slot, Tensor, key_of
from greenprof.flops.operators import RULES, key_in
from greenprof.flops.torch_operators import may_have_products
from greenprof.torch_utils import compat
from greenprof.torch_utils.example_inputs import Arguments, likely_mistake
from greenprof.torch_utils.nested import is_tensor, mapped, tensors_in, with_copied_arrays
from greenprof.torch_utils.restoring import random_state_kept, stand_ins_removed, state_kept
from greenprof.torch_utils.tensors import bytes_of, copy_of_lazy, is_lazy, packed_tensors
from greenprof.tracing.modules.interception import INTERCEPTION, EndedCall, Listener

# Records torch's operators as nodes, running them on stand-ins for the model's tensors.
#
# A stand-in is a meta tensor, which has a shape and no data. Small tensors that no weight has touched, such as masks
# and positions, are worked out for real, because models branch on them.

_SMALL = 1 << 18
# Table entries for other formats' operators, or for part of what torch does under that name.
_ALWAYS_DECOMPOSED = {"reshape", "flatten", "dropout", "pad", "select", "size", "range", "equal", "inverse", "shape"}
# What torch raises when an operator has no meta kernel, needs its operands' values, or refuses their shapes.
_META_FAILURES = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class _Seen(NamedTuple):
    original: torch.Tensor  # kept alive, so that no other tensor takes its id
    stand_in: torch.Tensor
    described: Tensor


def _memory_of(tensor: torch.Tensor) -> int:
    return compat.storage_id(tensor) if tensor.layout == torch.strided else id(tensor)


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        return tensor
    if tensor.layout != torch.strided:
        raise NotImplementedError("the cost of a sparse tensor depends on its values")
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class Recorder(compat.dispatch_mode_class()):  # type: ignore[misc]
    def __init__(self, model: torch.nn.Module, place: Callable[[], str], *, for_real: bool) -> None:
        super().__init__()
        self.graph = Graph("PyTorch")
        self._place = place
        self._for_real = for_real
        self._seen: dict[int, _Seen] = {}
        self._stale: set[int] = set()  # real memory into which unknown values were written
        self._weight_memory: set[int] = set()
        self._overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._packed: dict[int, list[torch.Tensor]] = {}
        by_region: dict[tuple[int, int, int], Tensor] = {}  # weights over the same elements in memory are tied
        for module in model.modules():
            packed = packed_tensors(module)
            self._packed |= {hash(container): tensors for container, tensors in packed}
            own = [weight for weight in compat.own_parameters(module) if weight is not None]
            unpacked = [tensor for _, tensors in packed for tensor in tensors]
            for weight in [*own, *unpacked]:
                memory = _memory_of(weight)
                offset = int(weight.storage_offset()) if weight.layout == torch.strided else 0
                region = (memory, offset, weight.numel())
                described = self._described(weight)
                if region in by_region:
                    described.stored = by_region[region].stored
                else:
                    by_region[region] = self.graph.store(described, is_learned=True)
                self._weight_memory.add(memory)
                self._seen[id(weight)] = _Seen(weight, weight if for_real else _as_meta(weight), described)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would import its compiler, which takes seconds

    def add_input(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        stand_in = self._stand_in(tensor, is_known=not tensor.is_floating_point())
        while name in self.graph.inputs:
            name += "'"
        described = self.graph.inputs[name] = self._described(stand_in)
        self._seen[id(stand_in)] = _Seen(stand_in, stand_in, described)
        return stand_in

    def tensor_of(self, tensor: torch.Tensor) -> Tensor:
        return self._entry(tensor).described

    def undo_writes(self) -> None:
        for weight, before in reversed(self._overwritten):
            weight.data.copy_(before)

    def __torch_dispatch__(
        self,
        func: compat.Operator,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = dict(kwargs or {})
        name = compat.schema_of(func).name.partition("::")[2]
        key = key_of(name) if func.namespace == "aten" else key_in(func.namespace, name)
        is_ours = key in RULES and (func.namespace in ("aten", "quantized") or "." in key)
        wants_parts = not is_ours or key in _ALWAYS_DECOMPOSED
        if func.namespace == "aten" and wants_parts and (composite := compat.composite_kernel(func)):
            with self:
                return composite(*args, **kwargs)
        if key == "tocopy" and not self._for_real and _only_moves_meta_tensor(args[0], kwargs):
            return args[0]
        self.graph.step()
        arguments = (
            dict(zip((argument.name for argument in compat.schema_of(func).arguments), args, strict=False)) | kwargs
        )
        written = [a.name for a in compat.schema_of(func).arguments if a.alias_info and a.alias_info.is_write]
        targets = list(tensors_in([arguments.get(slot) for slot in written]))
        result, used = self._run(func, args, kwargs, targets, is_heavy=is_ours and RULES[key].macs is not None)
        if not is_ours:
            key = _key_from_tags(func)
        node = Node(self._place(), name.strip("_"), key, self._operands(arguments))
        node.attributes = {slot: value for slot, value in arguments.items() if _is_setting(value)}
        results = list(tensors_in(result))
        if torch.Tag.inplace_view in func.tags:  # it changes the shape, and writes no data
            targets = []
        node.outputs = [self._output(tensor, used, is_written=bool(targets)) for tensor in results]
        is_view = func.is_view or (not targets and all(output.base is not None for output in node.outputs))
        if not is_view:
            self.graph.nodes.append(node)
        return targets[0] if len(targets) == 1 and isinstance(result, torch.Tensor) else result

    def _run(
        self,
        func: compat.Operator,
        args: Sequence[object],
        kwargs: dict[str, object],
        targets: list[torch.Tensor],
        *,
        is_heavy: bool,
    ) -> tuple[object, dict[int, Tensor]]:
        """The result, and the operands by the memory that they ran on."""
        used: dict[int, Tensor] = {}
        kept: list[torch.Tensor] = []  # alive, so that no result takes the memory of an operand

        def call(convert: Callable[[torch.Tensor], torch.Tensor], device: str | None) -> object:
            def stand_in(tensor: torch.Tensor) -> torch.Tensor:
                entry = self._entry(tensor)
                ran_on = convert(entry.stand_in)
                kept.append(ran_on)
                used[_memory_of(ran_on)] = entry.described
                return ran_on

            used.clear()
            options = {slot: mapped(stand_in, value, is_tensor) for slot, value in kwargs.items()}
            if device and any(
                argument.name == "device" for argument in compat.schema_of(func).arguments if argument.kwarg_only
            ):
                options["device"] = torch.device(device)
            return func(*(mapped(stand_in, value, is_tensor) for value in args), **options)

        stand_ins = [self._entry(tensor).stand_in for tensor in tensors_in([args, list(kwargs.values())])]
        if self._for_real:
            weights = (target for target in targets if _memory_of(target) in self._weight_memory)
            self._overwritten += [(weight, weight.clone()) for weight in weights]
            return call(lambda tensor: tensor, None), used
        is_known = not is_heavy and not any(t.is_meta or _memory_of(t) in self._stale for t in stand_ins)
        try:
            result = (
                _grouped_product(call)
                if func.name() == "aten::_grouped_mm" and not is_known
                else call(_as_meta, "meta")
            )
        except _META_FAILURES:
            if not is_known:  # with known values, the operator can still run on the CPU
                raise
        else:
            if not is_known or any(tensor.numel() > _SMALL for tensor in tensors_in(result)):
                if func.is_view and stand_ins and not stand_ins[0].is_meta:  # a write through this view would go unseen
                    self._stale.add(_memory_of(stand_ins[0]))
                self._stale.update(_memory_of(self._entry(target).stand_in) for target in targets if not target.is_meta)
                return result, used
        return call(lambda tensor: tensor, "cpu"), used

    def _operands(self, arguments: dict[str, object]) -> dict[Slot, Tensor]:
        operands: dict[Slot, Tensor] = {}
        for slot, value in arguments.items():
            if isinstance(value, torch.Tensor):
                operands[slot] = self.tensor_of(value)
            elif isinstance(value, list | tuple):
                for number, item in enumerate(value):
                    parts = self._unpacked(item) if isinstance(item, torch.ScriptObject) else [item]
                    found = (self.tensor_of(part) for part in parts if isinstance(part, torch.Tensor))
                    operands |= {f"{slot}.{number}.{n}": tensor for n, tensor in enumerate(found)}
            elif isinstance(value, torch.ScriptObject):
                for role, tensor in zip(("weight", "bias"), self._unpacked(value), strict=False):
                    operands[role] = self.tensor_of(tensor)
        return operands

    def _unpacked(self, packed: torch.ScriptObject) -> list[torch.Tensor]:
        return self._packed.get(hash(packed), [])

    def _output(self, tensor: torch.Tensor, used: dict[int, Tensor], *, is_written: bool) -> Tensor:
        described = self._described(tensor)
        if source := used.get(_memory_of(tensor)):
            described.base = source
            described.stored = source.stored
        if not (is_written and id(tensor) in self._seen):
            self._seen[id(tensor)] = _Seen(tensor, tensor, described)
        return described

    def _entry(self, tensor: torch.Tensor) -> _Seen:
        """A tensor that is new here is a buffer, or some other constant."""
        if id(tensor) not in self._seen:
            described = self.graph.store(self._described(tensor), is_learned=False)
            stand_in = self._stand_in(tensor, is_known=not tensor.is_floating_point() or tensor.numel() == 1)
            self._seen[id(tensor)] = self._seen[id(stand_in)] = _Seen(tensor, stand_in, described)
        return self._seen[id(tensor)]

    def _stand_in(self, tensor: torch.Tensor, *, is_known: bool) -> torch.Tensor:
        if self._for_real:
            return tensor.detach().clone()
        if is_known and not tensor.is_meta and tensor.numel() <= _SMALL:
            return tensor.detach().to("cpu", copy=True)
        return _as_meta(tensor.detach())

    @staticmethod
    def _described(tensor: torch.Tensor) -> Tensor:
        if tensor.is_nested:
            return Tensor()
        described = Tensor(tuple(tensor.shape), 8 * tensor.element_size())
        if tensor.layout not in (torch.strided, torch.jagged) and not tensor.is_mkldnn:
            values = compat.parts_of_coo(tensor)[1] if tensor.is_sparse else tensor.values()
            described.sparse = values.numel(), bytes_of(tensor)
        return described


def _grouped_product(call: Callable[[Callable[[torch.Tensor], torch.Tensor], str], object]) -> object:
    """torch's shape rule takes only bf16, although the CPU's kernel takes other types too."""
    types = []

    def as_bf16(tensor: torch.Tensor) -> torch.Tensor:
        types.append(tensor.dtype)
        return _as_meta(tensor).bfloat16() if tensor.is_floating_point() else _as_meta(tensor)

    return mapped(lambda result: result.to(types[0]), call(as_bf16, "meta"), is_tensor)


def _key_from_tags(func: compat.Operator) -> str:
    """An operator without a cost rule of its own takes the rule of its kind, if torch has tagged it with one."""
    tags = {str(tag) for tag in func.tags}  # by name, since older versions of torch have no reduction tag
    if "Tag.pointwise" in tags:
        return "pointwise"
    if "Tag.reduction" in tags:
        return "reduce"
    is_plain = func.namespace == "aten" and not may_have_products(compat.schema_of(func).name.partition("::")[2])
    return "withoutproducts" if is_plain else str(func)


def _only_moves_meta_tensor(source: object, options: dict[str, object]) -> bool:
    """Whether a copy changes nothing but the device of a stand-in, which has no data to move."""
    if not isinstance(source, torch.Tensor) or not source.is_meta:
        return False
    keeps_dtype = options.get("dtype") in (None, source.dtype)
    keeps_layout = options.get("memory_format") in (None, torch.preserve_format)
    return keeps_dtype and keeps_layout


def _is_setting(value: object) -> bool:
    return isinstance(value, int | float | str) or (isinstance(value, list) and all(type(v) is int for v in value))


# A torch module as a `Graph`, from the operators that one forward pass dispatches.


def read(model: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object], *, run: bool = False) -> Graph:
    model = compat.uncompiled(model)
    if is_lazy(model):
        model = copy_of_lazy(model)  # its first call would make the weights
        with random_state_kept(), torch.no_grad():
            copied_args, copied_kwargs = with_copied_arrays((args, kwargs))
            model(*copied_args, **copied_kwargs)
    reason = "run=True was given"
    try:
        if not run:
            return _traced(model, args, kwargs, for_real=False)
    except GreenprofError:
        raise
    except Exception as error:  # the model's own code may raise anything on tensors without data
        reason = describe(error)
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ArgumentError(
                f"The model's weights are on the meta device, and its forward pass failed without their values "
                f"({reason}). Check that the inputs fit the model. If its control flow depends on tensor values, "
                "load the real weights."
            ) from error
    try:
        graph = _traced(model, args, kwargs, for_real=True)
    except GreenprofError:
        raise
    except Exception as error:
        hint = likely_mistake(model, Arguments(args, kwargs)) or "Check their shapes, dtypes and device."
        raise ArgumentError(f"The model fails on these inputs ({describe(error)}). {hint}") from error
    graph.note(
        "model_was_run",
        f"The model was not traced from tensor shapes alone ({reason}), so it was run once on the given inputs. "
        "If its control flow depends on the data, other inputs may give other counts.",
    )
    return graph


def _traced(model: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object], *, for_real: bool) -> Graph:
    place = _ModulePosition(model)
    recorder = Recorder(model, place.name, for_real=for_real)
    with contextlib.ExitStack() as stack:
        stack.enter_context(stand_ins_removed(model, lambda tensor: tensor.is_meta))
        stack.enter_context(state_kept(model))
        stack.enter_context(random_state_kept())
        stack.enter_context(warnings_ignored())
        stack.enter_context(torch.no_grad())
        # Its fused kernels would hide the products inside.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.callback(INTERCEPTION.unsubscribe, place)
        INTERCEPTION.subscribe(place)
        stack.callback(recorder.undo_writes)
        names = ["input"] if len(args) == 1 else [f"input {number}" for number in range(len(args))]
        args = tuple(_given(recorder, name, value) for name, value in zip(names, args, strict=True))
        kwargs = {name: _given(recorder, name, value) for name, value in kwargs.items()}
        # Below autograd, operators arrive whole: `linear` and `lstm`, not each device's own parts of them.
        with compat.BELOW_AUTOGRAD.get()(), recorder:
            output = model(*args, **kwargs)
        recorder.graph.outputs = [recorder.tensor_of(tensor) for tensor in tensors_in(output)]
    return recorder.graph


def _given(recorder: Recorder, name: str, value: object) -> object:
    holds_tensors = next(tensors_in(value), None) is not None
    if not holds_tensors and hasattr(value, "__dict__") and not callable(value):
        try:
            return copy.deepcopy(value)  # a cache that the model would write to
        except Exception as error:  # copying runs the object's own code
            recorder.graph.note(
                "input_not_copied",
                f"The argument {name!r} could not be copied ({describe(error)}), so the model received the original "
                "object. If the model writes to that object, create a new one before you use it again.",
            )
    return mapped(lambda tensor: recorder.add_input(name, tensor), value, is_tensor)


class _ModulePosition(Listener):
    """Follows which module is running in this thread."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._thread = threading.get_ident()
        self._root = type(model).__name__
        self._stack: list[int] = []

    def name(self) -> str:
        path = self._paths[self._stack[-1]] if self._stack else ""
        return path or self._root  # the model's own path is empty

    def before(self, module: torch.nn.Module) -> None:
        if id(module) in self._paths and threading.get_ident() == self._thread:
            self._stack.append(id(module))

    def after(self, module: torch.nn.Module, call: EndedCall) -> None:
        if self._stack[-1:] == [id(module)] and threading.get_ident() == self._thread:
            self._stack.pop()
