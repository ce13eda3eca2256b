"""Records torch's operators as nodes, running them on stand-ins for the model's tensors.

A stand-in is a meta tensor, which has a shape and no data. Small tensors that no weight has touched, such as masks
and positions, are worked out for real, because models branch on them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from greenprof.costs.graph import Graph, Node, Tensor, key_of
from greenprof.costs.operators import RULES, key_in
from greenprof.nested import is_tensor, mapped, tensors_in
from greenprof.tracing.tensors import bytes_of, packed_tensors

_SMALL = 1 << 18
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Table entries for other formats' operators, or for part of what torch does under that name.
_ALWAYS_DECOMPOSED = {"reshape", "flatten", "dropout", "pad", "select", "size", "range", "equal", "inverse", "shape"}


def _memory_of(tensor: Any) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _as_meta(tensor: Any) -> Any:
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class Recorder(TorchDispatchMode):
    def __init__(self, model: Any, place: Callable[[], str], *, for_real: bool) -> None:
        super().__init__()
        self.graph = Graph("PyTorch")
        self._place, self._for_real = place, for_real
        self._seen: dict[int, tuple[Any, Any, Tensor]] = {}  # the model's tensor, kept for its id; its stand-in; ours
        self._stale: set[int] = set()  # real memory into which unknown values were written
        self._weight_memory: set[int] = set()
        self._overwritten: list[tuple[Any, Any]] = []
        by_memory: dict[Any, Tensor] = {}
        self._packed: dict[int, list[Any]] = {}
        for module in model.modules():
            packed = packed_tensors(module)
            self._packed |= {hash(container): tensors for container, tensors in packed}
            own = [weight for weight in module._parameters.values() if weight is not None]
            for weight in own + [tensor for _, tensors in packed for tensor in tensors]:
                key = (_memory_of(weight), weight.storage_offset() if weight.layout == torch.strided else 0)
                tied = by_memory.get((*key, weight.numel()))
                described = self._described(weight)
                described.stored = tied.stored if tied else self.graph.store(described, is_learned=True).stored
                by_memory[*key, weight.numel()] = described
                self._weight_memory.add(key[0])
                self._seen[id(weight)] = (weight, weight if for_real else _as_meta(weight), described)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would import its compiler, which takes seconds

    def add_input(self, name: str, tensor: Any) -> Any:
        stand_in = self._stand_in(tensor, is_known=not tensor.is_floating_point())
        while name in self.graph.inputs:
            name += "'"
        described = self.graph.inputs[name] = self._described(stand_in)
        self._seen[id(stand_in)] = (stand_in, stand_in, described)
        return stand_in

    def tensor_of(self, tensor: Any) -> Tensor:
        return self._entry(tensor)[2]

    def undo_writes(self) -> None:
        for weight, before in reversed(self._overwritten):
            weight.data.copy_(before)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), func._schema.name.partition("::")[2]
        key = key_of(name) if func.namespace == "aten" else key_in(func.namespace, name)
        is_ours = key in RULES and (func.namespace in ("aten", "quantized") or "." in key)
        if (
            func.namespace == "aten"
            and (not is_ours or key in _ALWAYS_DECOMPOSED)
            and func.has_kernel_for_dispatch_key(_COMPOSITE)
        ):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if key == "tocopy" and not self._for_real and args[0].is_meta and _only_moves(args[0], kwargs):
            return args[0]
        self.graph.step()
        arguments = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        targets = list(tensors_in([arguments.get(slot) for slot in written]))
        result, used = self._run(func, args, kwargs, targets, is_heavy=is_ours and RULES[key].macs is not None)
        if not is_ours:
            tags = {str(tag) for tag in func.tags}
            key = "pointwise" if "Tag.pointwise" in tags else "reduce" if "Tag.reduction" in tags else f"{func}"
        node = Node(self._place(), name.strip("_"), key, self._operands(arguments))
        node.attributes = {slot: value for slot, value in arguments.items() if _is_setting(value)}
        results = list(tensors_in(result))
        targets = [] if torch.Tag.inplace_view in func.tags else targets
        node.outputs = [self._output(tensor, used, is_written=bool(targets)) for tensor in results]
        is_view = func.is_view or (not targets and all(output.base is not None for output in node.outputs))
        if not is_view:
            self.graph.nodes.append(node)
        return targets[0] if len(targets) == 1 and isinstance(result, torch.Tensor) else result

    def _run(
        self, func: Any, args: Any, kwargs: dict[str, Any], targets: list[Any], *, is_heavy: bool
    ) -> tuple[Any, dict[int, Tensor]]:
        """The result, and the operands by the memory that they ran on."""
        used: dict[int, Tensor] = {}

        def call(convert: Callable[[Any], Any], device: str | None) -> Any:
            def stand_in(tensor: Any) -> Any:
                _, own, described = self._entry(tensor)
                ran_on = convert(own)
                kept.append(ran_on)
                used[_memory_of(ran_on)] = described
                return ran_on

            used.clear()
            options = {slot: mapped(stand_in, value, is_tensor) for slot, value in kwargs.items()}
            if device and any(argument.name == "device" for argument in func._schema.arguments if argument.kwarg_only):
                options["device"] = torch.device(device)
            return func(*(mapped(stand_in, value, is_tensor) for value in args), **options)

        kept: list[Any] = []
        stand_ins = [self._entry(tensor)[1] for tensor in tensors_in([args, list(kwargs.values())])]
        if self._for_real:
            weights = (target for target in targets if _memory_of(target) in self._weight_memory)
            self._overwritten += [(weight, weight.clone()) for weight in weights]
            return call(lambda tensor: tensor, None), used
        is_known = not is_heavy and not any(t.is_meta or _memory_of(t) in self._stale for t in stand_ins)
        try:
            result = call(_as_meta, "meta")
        except Exception:
            if not is_known:
                raise
        else:
            if not is_known or any(tensor.numel() > _SMALL for tensor in tensors_in(result)):
                views = stand_ins[:1] if func.is_view else []
                if views and not views[0].is_meta:  # a write through this view would go unseen
                    self._stale.add(_memory_of(views[0]))
                self._stale.update(_memory_of(self._entry(target)[1]) for target in targets if not target.is_meta)
                return result, used
        return call(lambda tensor: tensor, "cpu"), used

    def _operands(self, arguments: dict[str, Any]) -> dict[Any, Tensor]:
        operands = {}
        for slot, value in arguments.items():
            if isinstance(value, torch.Tensor):
                operands[slot] = self.tensor_of(value)
            elif isinstance(value, list | tuple):
                for number, item in enumerate(value):
                    parts = self._unpacked(item) if isinstance(item, torch.ScriptObject) else [item]
                    found = (self.tensor_of(part) for part in parts if isinstance(part, torch.Tensor))
                    operands |= {f"{slot}.{number}.{n}": tensor for n, tensor in enumerate(found)}
            elif isinstance(value, torch.ScriptObject):
                operands |= dict(zip(("weight", "bias"), map(self.tensor_of, self._unpacked(value)), strict=False))
        return operands

    def _unpacked(self, packed: Any) -> list[Any]:
        return self._packed.get(hash(packed), [])

    def _output(self, tensor: Any, used: dict[int, Tensor], *, is_written: bool) -> Tensor:
        described = self._described(tensor)
        if source := used.get(_memory_of(tensor)):
            described.base, described.stored = source, source.stored
        if not (is_written and id(tensor) in self._seen):
            self._seen[id(tensor)] = (tensor, tensor, described)
        return described

    def _entry(self, tensor: Any) -> tuple[Any, Any, Tensor]:
        """A tensor that is new here is a buffer, or some other constant."""
        if id(tensor) not in self._seen:
            described = self.graph.store(self._described(tensor), is_learned=False)
            stand_in = self._stand_in(tensor, is_known=not tensor.is_floating_point() or tensor.numel() == 1)
            self._seen[id(tensor)] = self._seen[id(stand_in)] = (tensor, stand_in, described)
        return self._seen[id(tensor)]

    def _stand_in(self, tensor: Any, *, is_known: bool) -> Any:
        if self._for_real:
            return tensor.detach().clone()
        if is_known and not tensor.is_meta and tensor.numel() <= _SMALL:
            return tensor.detach().to("cpu", copy=True)
        return _as_meta(tensor.detach())

    @staticmethod
    def _described(tensor: Any) -> Tensor:
        if tensor.is_nested:
            return Tensor()
        is_dense = tensor.layout == torch.strided or not tensor.numel()
        bits = 8 * tensor.element_size() if is_dense else 8 * bytes_of(tensor) // tensor.numel()
        return Tensor(tuple(tensor.shape), bits)


def _only_moves(tensor: Any, options: dict[str, Any]) -> bool:
    return options.get("dtype") in (None, tensor.dtype) and options.get("memory_format") in (
        None,
        torch.preserve_format,
    )


def _is_setting(value: Any) -> bool:
    return isinstance(value, int | float | str) or (isinstance(value, list) and all(type(v) is int for v in value))
