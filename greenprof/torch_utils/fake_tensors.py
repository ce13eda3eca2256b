"""Runs operators on torch's fake tensors, which choose the CPU's real kernels but hold no data.

Small tensors that no weight has touched, such as token ids and masks, are worked out for real. Libraries branch on
them, and would take another path if they were fake.
"""

import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from greenprof._util.origins import is_users, operators_caller
from greenprof.results.records.notes import Note, warning
from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import is_tensor, mapped, tensors_among, tensors_in
from greenprof.torch_utils.tensors import all_instances, instances_of

# Remembers the shapes of operators' results. A model repeats its layers, and torch is slow to work each out.

_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # the shape, the strides and the type


class KnownShapes:
    def __init__(self) -> None:
        self.fake_mode = compat.fake_tensor_mode()
        self._layouts: dict[Hashable, _Layout] = {}
        self._in_place: set[Hashable] = set()

    def run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        """All tensors that it is given are fake."""
        key = (operator, _key_of(args), tuple(kwargs), _key_of(tuple(kwargs.values())))
        if key in self._in_place:
            return args[0]
        if layout := self._layouts.get(key):
            return compat.empty_fake(self.fake_mode, *layout)
        with self.fake_mode:
            result = operator(*args, **kwargs)
        if operator is torch.ops.aten.mkldnn_rnn_layer.default and args[-1]:
            return *result[:3], self._recurrent_workspace(result[0])
        if args and result is args[0] and _key_of(args) == key[1] and torch.Tag.inplace_view not in operator.tags:
            self._in_place.add(key)
        elif compat.is_fake(result) and _is_new(result, tensors_among((*args, *kwargs.values()))):
            self._layouts[key] = tuple(result.shape), result.stride(), result.dtype
        return result

    def _recurrent_workspace(self, output: torch.Tensor) -> torch.Tensor:
        """torch's fake kernel leaves it empty. oneDNN keeps four gates, and three states and their gradients twice."""
        return compat.empty_fake(self.fake_mode, (16 * output.nbytes,), (1,), torch.uint8)


def _key_of(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return (value.shape, value.stride(), value.dtype) if value.layout is torch.strided else object()
    if isinstance(value, list | tuple):
        return tuple(map(_key_of, value))
    return type(value).__name__, value  # 1, 1.0 and True are equal, but give different types


def _is_new(result: torch.Tensor, operands: list[torch.Tensor]) -> bool:
    if any(tensor.layout is not torch.strided for tensor in (result, *operands)):
        return False
    storage = result.untyped_storage()
    return storage.nbytes() == result.nbytes and all(one.untyped_storage() is not storage for one in operands)


# Runs operators on torch's fake tensors, which choose the CPU's real kernels but hold no data.

CPU = torch.device("cpu")
_SMALL_BYTES, _SMALL_WHOLE_NUMBER_BYTES = 1 << 20, 16 << 20
_READS_VALUES = torch.Tag.data_dependent_output

Listener = Callable[[compat.Operator, Sequence[object], dict[str, object], object], None]


def is_small(elements: int, dtype: torch.dtype) -> bool:
    return elements * dtype.itemsize <= (_SMALL_BYTES if dtype.is_floating_point else _SMALL_WHOLE_NUMBER_BYTES)


class StandIns(compat.quiet_dispatch_mode_class()):  # type: ignore[misc]
    def __init__(self, operator_ran: Listener, shapes: KnownShapes) -> None:
        super().__init__()
        # Where values cannot change any size, this gives a number to stand for the unknown ones.
        self.guess: Callable[[], int | None] = lambda: None
        self.read_at: str | None = None  # where the user's own code first read a value that was known
        self._operator_ran = operator_ran
        self._fake, self._shapes = shapes.fake_mode, shapes
        self.real_weights: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}  # each with its gradient
        # Real storages: those that may be written to, and those into which unknown values have been written.
        self._ours: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._spoiled: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    def without_data(
        self, like: torch.Tensor, dtype: torch.dtype | None = None, rows: int | None = None
    ) -> torch.Tensor:
        shape, is_channels_last = like.shape if rows is None else (rows, *like.shape[1:]), _is_channels_last(like)
        layout = torch.channels_last if is_channels_last else torch.contiguous_format
        with self._fake:
            return torch.empty(shape, dtype=dtype or like.dtype, device=CPU, memory_format=layout)

    def with_data(self, copy: torch.Tensor) -> torch.Tensor:
        storage = copy.untyped_storage()
        self._ours[id(storage)] = storage
        return copy

    def __torch_dispatch__(
        self, operator: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        if operator is torch.ops.prim.device.default:
            return CPU
        for weight in tensors_among(args):  # a loss may call another network, whose weights then get fake gradients
            if type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.requires_grad and weight.is_leaf:
                self.real_weights.setdefault(id(weight), (weight, weight.grad))
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None:
            kwargs["device"] = CPU
        kwargs.pop("pin_memory", None)
        result = self._run(operator, args, kwargs)
        self._operator_ran(operator, args, kwargs, result)
        return result

    def _run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if operator.is_view and operator is not torch.ops.aten.lift_fresh.default:
            return operator(*args, **kwargs)
        tensors = tensors_among((*args, *kwargs.values()))
        real = [tensor for tensor in tensors if not compat.is_fake(tensor)]
        if operator is torch.ops.aten.lift_fresh.default and real:  # its data may be the user's NumPy array
            return self.with_data(real[0].to(CPU, copy=True)) if not real[0].is_meta else self.without_data(real[0])
        written = _written(operator, args, kwargs) if real else []
        is_known = len(real) == len(tensors) and all(map(self._has_its_values, real))
        if not is_known or any(id(tensor.untyped_storage()) not in self._ours for tensor in written):
            return self._on_fakes(operator, args, kwargs, real, written)
        if not written and _READS_VALUES not in operator.tags:
            try:
                result = self._without_values(operator, args, kwargs, real)
                if not all(is_small(tensor.numel(), tensor.dtype) for tensor in tensors_in(result)):
                    return result
            except RuntimeError as error:
                if compat.needs_values(error):
                    self._note_reading()
        elif not written:
            self._note_reading()
        return mapped(self.with_data, operator(*args, **kwargs), is_tensor)

    def _on_fakes(
        self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], real: list[Any], written: list[Any]
    ) -> object:
        for tensor in written:
            if not compat.is_fake(tensor):
                storage = tensor.untyped_storage()
                self._spoiled[id(storage)] = storage
        guess = self.guess()
        if guess is not None and operator is compat.item_operator():
            return torch.tensor(guess, dtype=args[0].dtype).item()
        result = self._without_values(operator, args, kwargs, real)
        return result if guess is None or written else mapped(lambda one: self._guessed(one, guess), result, is_tensor)

    def _guessed(self, result: torch.Tensor, guess: int) -> torch.Tensor:
        if result.is_floating_point() or not is_small(result.numel(), result.dtype):
            return result
        return self.with_data(torch.full(result.shape, result.dtype is not torch.bool and guess, dtype=result.dtype))

    def _without_values(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], real: list[Any]) -> object:
        if not real:
            return self._shapes.run(operator, args, kwargs)
        fakes = {id(one): compat.empty_fake(self._fake, one.shape, one.stride(), one.dtype) for one in real}
        args, kwargs = mapped(lambda tensor: fakes.get(id(tensor), tensor), (args, kwargs), is_tensor)
        result = self._shapes.run(operator, args, kwargs)
        originals = {id(fakes[id(tensor)]): tensor for tensor in real}  # an operator in place gives its operand back
        return mapped(lambda tensor: originals.get(id(tensor), tensor), result, is_tensor)

    def _has_its_values(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu and id(tensor.untyped_storage()) not in self._spoiled

    def _note_reading(self) -> None:
        frame = operators_caller()
        if self.read_at is None and is_users(frame.f_code.co_filename):
            self.read_at = f"line {frame.f_lineno}, in `{frame.f_code.co_qualname}`"


def _is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 4 and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


def _written(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    schema = compat.schema_of(operator)
    if not schema.is_mutable:
        return []
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    names = [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    return list(tensors_in([given.get(name) for name in names]))


# Stand-ins that the model's own code has stored outside the model. Real work would fail on them.

_CACHE = type(functools.cache(bool))


def clear(fake_mode: Any) -> list[Note]:
    """Takes this plan's stand-ins out of the functions' caches, and says so if others are left."""
    if not _left(fake_mode):
        return []
    cached = set().union(*(_evict(cache, fake_mode) for cache in instances_of({_CACHE})))
    text = (
        "The model's code stored some of the plan's tensors, which have no data, where greenprof could not take them "
        "back. Clear whatever holds them before you run the model."
    )
    return [warning("stand_ins_kept", text)] if _left(fake_mode) - cached else []


def _evict(cache: Any, fake_mode: Any) -> set[int]:
    """Forgets the entries that hold stand-ins, and gives the `id` of those. `cache_clear` would lose the real ones too.

    The garbage collector shows a cache's dict. A bounded cache hides its results from that dict, and shows each one
    after its key. It lets go of a forgotten result only when that becomes its oldest.
    """
    parts = gc.get_referents(cache)
    size, is_bounded = cache.cache_info().currsize, cache.cache_info().maxsize is not None
    tables = [part for part in parts if type(part) is dict and part is not vars(cache) and len(part) == size]
    if not size or not tables:
        return set()
    entries = tables[-1] if is_bounded else tables[0]
    pairs = itertools.pairwise(parts) if is_bounded else entries.items()
    found: set[int] = set()
    keys = set(map(id, entries))
    for key, result in [pair for pair in pairs if id(pair[0]) in keys]:
        if stand_ins := {id(one) for one in tensors_in([key, result]) if _is_of(one, fake_mode)}:
            entries.pop(key, None)
            found |= stand_ins
    return found


def _left(fake_mode: Any) -> set[int]:
    gc.collect()
    return {id(one) for one in all_instances().tensors if _is_of(one, fake_mode)}


def _is_of(tensor: object, fake_mode: Any) -> bool:
    return compat.is_fake(tensor) and vars(tensor).get("fake_mode") is fake_mode
