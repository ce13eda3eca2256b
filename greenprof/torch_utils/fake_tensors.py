"""Runs a model without data, for `analyze` and `plan_memory`.

Weights and activations become torch's fake tensors, which choose the CPU's real kernels but have only a shape and a
type. Small tensors that no weight has touched, such as token ids and masks, are computed for real. Libraries branch on
them, and would take another path if they were fake.
"""

import contextlib
import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from greenprof._util.origins import is_users, operators_caller
from greenprof.errors import warnings_ignored
from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import is_tensor, mapped, tensors_among, tensors_in
from greenprof.torch_utils.restoring import random_state_kept, state_kept, stored_fakes_removed
from greenprof.torch_utils.tensors import instances_of

CPU = torch.device("cpu")
LEFT_BEHIND = (
    "The model's code stored some of greenprof's fake tensors, which have no data, where they could not be taken back. "
    "Clear whatever holds them before you run the model."
)
_SMALL_BYTES, _SMALL_WHOLE_NUMBER_BYTES = 1 << 20, 16 << 20
_FROM_PYTHON = torch.ops.aten.lift_fresh.default  # a view in name only: `torch.tensor` ends with it
_composite_kernel = functools.lru_cache(maxsize=4096)(compat.composite_kernel)

Args = Sequence[Any]
Kwargs = dict[str, Any]
_Layout = tuple[Sequence[int], Sequence[int], torch.dtype]


class NeedsValuesError(RuntimeError):
    """The model's control flow, or the size of a result, depends on values that a fake tensor does not have."""


@contextlib.contextmanager
def left_untouched(model: torch.nn.Module) -> Iterator[None]:
    """Lets a model run uncompiled and without warnings, and then puts back its tensors, state and random state."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(stored_fakes_removed(model))
        stack.enter_context(state_kept(model, depth=4))
        stack.enter_context(random_state_kept())
        stack.enter_context(warnings_ignored())
        stack.enter_context(compat.fake_tensor_log_hidden())
        stack.enter_context(compat.compiler_off())
        stack.enter_context(torch.inference_mode(False))
        stack.callback(torch.clear_autocast_cache)  # it holds fake copies of weights while a caller's autocast is open
        yield


class OperatorMode(compat.quiet_dispatch_mode_class()):  # type: ignore[misc]
    """A dispatch mode that hands each operator to the function `run`, which gives the operator's result."""

    def __init__(self, run: Callable[[compat.Operator, Args, Kwargs], object]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, operator: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        if operator is torch.ops.prim.device.default and compat.is_fake(args[0]):
            return CPU
        return self._run(operator, args, kwargs or {})


class FakeExecutor:
    """Makes the fake tensors for one run of a model, and runs its operators on them or on small real tensors.

    It writes to no real tensor but its own. Use it inside `left_untouched`, and call `run` from an `OperatorMode`.
    With `dtype`, floating-point weights, buffers and inputs get that type.
    """

    def __init__(self, kernels: "FakeKernels", dtype: torch.dtype | None = None) -> None:
        # Where values cannot change any size, this gives a number to use for the unknown ones.
        self.guess: Callable[[], int | None] = lambda: None
        self.read_at: str | None = None  # where the user's own code first read a value that was known
        self._kernels, self._dtype = kernels, dtype
        self._ours = _Storages()  # of the real tensors that were made here, and so may be written to
        self._unknown = _Storages()  # of the real tensors into which unknown values have been written

    def replace_weights(self, model: torch.nn.Module) -> dict[int, torch.Tensor]:
        """Replaces a model's parameters and buffers, and gives the replacements by the `id` of the real tensors."""
        replaced: dict[int, torch.Tensor] = {}
        by_region: dict[Hashable, torch.Tensor] = {}

        def for_weight(weight: torch.Tensor) -> torch.Tensor:
            if type(weight) is not torch.nn.Parameter:  # a subclass, such as a quantised weight, needs its own code
                return weight
            return compat.fake_parameter(by_region.setdefault(region_of(weight), self._fake_like(weight)), weight)

        def for_buffer(buffer: torch.Tensor) -> torch.Tensor:
            is_like_weight = buffer.is_floating_point() and buffer.numel() > 1
            return self._fake_like(buffer) if is_like_weight else self._copy_if_small(buffer)

        modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
        for module in modules:
            for table, replace in zip(compat.tables_of_tensors(module), (for_weight, for_buffer), strict=True):
                for name, tensor in table.items():
                    if tensor is not None and id(tensor) not in replaced:
                        replaced[id(tensor)] = replace(tensor)
                    table[name] = replaced.get(id(tensor))
        for own in map(vars, modules):  # a recurrent layer, for one, also keeps its weights in a list
            for name, value in own.items():
                if is_tensor(value):
                    own[name] = replaced.get(id(value), value)
                elif type(value) is list and any(id(item) in replaced for item in value):
                    own[name] = [replaced.get(id(item), item) for item in value]
        return replaced

    def replace_input(self, tensor: torch.Tensor, rows: int | None = None) -> torch.Tensor:
        """Gives the tensor to use for an input, with `rows` in its first axis. Whole numbers keep their values."""
        if tensor.is_floating_point():
            return self._fake_like(tensor, rows).requires_grad_(tensor.requires_grad)
        return self._copy_if_small(tensor, rows)

    def run(self, operator: Any, args: Args, kwargs: Kwargs, *, is_costly: bool = False) -> object:
        """Runs an operator for real if its operands are known and its result is small, unless it `is_costly`."""
        if operator.is_view and operator is not _FROM_PYTHON:
            return self._kernels.run(operator, args, kwargs) if compat.is_fake(args[0]) else operator(*args, **kwargs)
        kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
        if kwargs.get("device") is not None:
            kwargs["device"] = CPU
        tensors = tensors_among((*args, *kwargs.values()))
        real = [tensor for tensor in tensors if not compat.is_fake(tensor)]
        if operator is _FROM_PYTHON and real:  # its data may be the user's NumPy array
            return self._fake_like(real[0]) if real[0].is_meta else self._own(real[0].to(CPU, copy=True))
        written = written_by(operator, args, kwargs) if real else []
        is_known = len(real) == len(tensors) and all(one.is_cpu and not self._unknown.holds(one) for one in real)
        if is_costly or not is_known or not all(map(self._ours.holds, written)):
            return self._run_unknown(operator, args, kwargs, real, written)
        if not written:
            try:
                result = self._on_fakes(operator, args, kwargs, real)
                if not all(_is_small(tensor.numel(), tensor.dtype) for tensor in tensors_in(result)):
                    return result
            except NeedsValuesError:
                self._note_reading()
            except Exception:  # the real kernel may do without a shape rule, or else gives the clearer error
                pass
        result = operator(*args, **kwargs)
        for tensor in tensors_in(result):
            if not _shares_storage(tensor, real):
                self._ours.add(tensor)
        return result

    def _run_unknown(self, operator: Any, args: Args, kwargs: Kwargs, real: list[Any], written: list[Any]) -> object:
        """Runs an operator whose result has no values, or only guessed ones."""
        for tensor in written:
            self._unknown.add(tensor)
        guess = self.guess()
        if guess is not None and operator is compat.item_operator():
            return torch.tensor(guess, dtype=args[0].dtype).item()
        result = self._on_fakes(operator, args, kwargs, real)
        return result if guess is None or written else mapped(lambda one: self._guessed(one, guess), result, is_tensor)

    def _on_fakes(self, operator: Any, args: Args, kwargs: Kwargs, real: list[Any]) -> object:
        """Runs an operator's fake kernel, with a fake tensor in the place of each `real` operand."""
        if not real:
            return self._kernels.run(operator, args, kwargs)
        fakes = {id(one): self._kernels.empty(one.shape, one.stride(), one.dtype) for one in real}
        args, kwargs = mapped(lambda tensor: fakes.get(id(tensor), tensor), (args, kwargs), is_tensor)
        result = self._kernels.run(operator, args, kwargs)
        originals = {id(fakes[id(tensor)]): tensor for tensor in real}  # an operator in place gives its operand back
        return mapped(lambda tensor: originals.get(id(tensor), tensor), result, is_tensor)

    def _guessed(self, result: torch.Tensor, guess: int) -> torch.Tensor:
        if result.is_floating_point() or not _is_small(result.numel(), result.dtype):
            return result
        return self._own(torch.full(result.shape, result.dtype is not torch.bool and guess, dtype=result.dtype))

    def _fake_like(self, tensor: torch.Tensor, rows: int | None = None) -> torch.Tensor:
        """Makes a fake tensor whose axes lie in memory in the same order, as in the channels-last format."""
        shape = tensor.shape if rows is None else (rows, *tensor.shape[1:])
        order = list(range(len(shape)))
        if tensor.layout is torch.strided and not tensor.is_contiguous() and 0 not in tensor.stride():
            order.sort(key=tensor.stride, reverse=True)
        strides = torch.empty_permuted(shape, order, device="meta").stride()
        return self._kernels.empty(shape, strides, self._dtype_of(tensor))

    def _copy_if_small(self, tensor: torch.Tensor, rows: int | None = None) -> torch.Tensor:
        """Copies a small tensor, repeating its rows as needed. A large one becomes fake."""
        elements = tensor.numel() if rows is None else tensor[0].numel() * rows
        if tensor.is_meta or not _is_small(elements, tensor.dtype):
            return self._fake_like(tensor, rows)
        values = tensor.detach().to(CPU, self._dtype_of(tensor), copy=True)
        return self._own(values if rows is None else values[torch.arange(rows) % len(values)])

    def _dtype_of(self, tensor: torch.Tensor) -> torch.dtype:
        return self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype

    def _own(self, tensor: torch.Tensor) -> torch.Tensor:
        self._ours.add(tensor)
        return tensor

    def _note_reading(self) -> None:
        frame = operators_caller()
        if self.read_at is None and is_users(frame.f_code.co_filename):
            self.read_at = f"line {frame.f_lineno}, in `{frame.f_code.co_qualname}`"


class FakeKernels:
    """Runs operators on fake tensors. It remembers their results' shapes, since torch is slow to work each out.

    Several runs of a model can share it. Call `close` after the last.
    """

    def __init__(self) -> None:
        self._mode = compat.fake_tensor_mode()
        self._layouts: dict[Hashable, tuple[type | None, list[_Layout]]] = {}  # with the type of their container
        self._in_place: set[Hashable] = set()
        self._alive = _Storages()  # of the fake tensors that it has made

    def empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        fake = compat.empty_fake(self._mode, shape, strides, dtype)
        self._alive.add(fake)
        return fake

    def run(self, operator: Any, args: Args, kwargs: Kwargs) -> object:
        """Runs an operator whose tensors are all fake. One that is made of others runs as its parts."""
        composite = _composite_kernel(operator)
        if operator.is_view and not composite and compat.is_fake(args[0]) and args[0].layout is torch.strided:
            return compat.fake_view(operator, args, kwargs)
        key = (operator, _key_of(args), tuple(kwargs), _key_of(tuple(kwargs.values())))
        if key in self._in_place:
            return args[0]
        if layouts := self._layouts.get(key):
            made = [self.empty(*layout) for layout in layouts[1]]
            return layouts[0](made) if layouts[0] else made[0]
        if operator.name().startswith("aten::_foreach") and operator.name().partition(".")[0].endswith("_"):
            return None  # it works in place, and torch would take a second to check each of a large model's weights
        try:
            with OperatorMode(self.run) if composite else self._mode:  # so that the parts are remembered too
                result: Any = composite(*args, **kwargs) if composite else _corrected(operator, args, kwargs)
        except RuntimeError as error:
            if compat.needs_values(error):
                raise NeedsValuesError("the model's control flow or sizes depend on the data in its tensors") from error
            raise
        for fake in tensors_in(result):
            self._alive.add(fake)
        if args and result is args[0] and _key_of(args) == key[1] and torch.Tag.inplace_view not in operator.tags:
            self._in_place.add(key)
        container = type(result) if type(result) in (tuple, list) else None
        parts, operands = result if container else [result], tensors_among((*args, *kwargs.values()))
        storages = {id(one.untyped_storage()) for one in operands if one.layout is torch.strided}
        is_dense = all(one.layout is torch.strided for one in operands)
        if is_dense and parts and all(_is_new_and_whole(part, storages) for part in parts):
            self._layouts[key] = container, [(tuple(part.shape), part.stride(), part.dtype) for part in parts]
        return result

    def close(self) -> bool:
        """Takes its fake tensors out of functions' caches, and gives whether the model's code has kept any others."""
        if self._alive:
            gc.collect()
        if not self._alive:
            return False
        caches = instances_of({type(functools.cache(bool))})
        dropped = {id(fake.untyped_storage()) for cache in caches for fake in _evict(cache, self._alive.holds)}
        gc.collect()
        return not dropped.issuperset(self._alive)


class _Storages(weakref.WeakValueDictionary[int, torch.UntypedStorage]):
    """A set of tensors' storages, which keeps none of them alive. Sparse tensors have none, and are never in it."""

    def add(self, tensor: torch.Tensor) -> None:
        if tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            self[id(storage)] = storage

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.layout is torch.strided and id(tensor.untyped_storage()) in self


def written_by(operator: Any, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """Lists the operands that a call may write to."""
    return list(tensors_in([args[n] if n < len(args) else kwargs.get(name) for n, name in _written_slots(operator)]))


def region_of(weight: torch.Tensor) -> Hashable:
    """Gives a key that is equal for tied weights, which are the same elements of one storage."""
    if weight.layout is not torch.strided:
        return id(weight)
    return compat.storage_id(weight), weight.storage_offset(), weight.shape


@functools.lru_cache(maxsize=4096)
def _written_slots(operator: Any) -> list[tuple[int, str]]:
    """Lists positions and names. The schemas of batch norm do not say that it updates its running statistics."""
    return [
        (position, argument.name)
        for position, argument in enumerate(compat.schema_of(operator).arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in ("running_mean", "running_var")
    ]


def _corrected(operator: Any, args: Args, kwargs: Kwargs) -> Any:
    """Calls an operator, and makes up for the fake kernels that differ from the CPU's real ones."""
    if operator.name() == "aten::_grouped_mm":  # the fake kernel takes only bf16
        return operator(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    result = operator(*args, **kwargs)
    if operator is torch.ops.aten.mkldnn_rnn_layer.default and args[-1]:
        # The fake workspace is empty. oneDNN keeps four gates, and three states and their gradients twice.
        return *result[:3], torch.empty(16 * result[0].nbytes, dtype=torch.uint8, device=CPU)
    return result


def _is_new_and_whole(result: Any, storages: set[int]) -> bool:
    """Says whether a result is a fake tensor that fills a storage of its own, which is then added to `storages`."""
    if not compat.is_fake(result) or result.layout is not torch.strided or id(result.untyped_storage()) in storages:
        return False
    storages.add(id(result.untyped_storage()))
    return bool(result.untyped_storage().nbytes() == result.nbytes)


def _is_small(elements: int, dtype: torch.dtype) -> bool:
    return elements * dtype.itemsize <= (_SMALL_BYTES if dtype.is_floating_point else _SMALL_WHOLE_NUMBER_BYTES)


def _key_of(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return (value.shape, value.stride(), value.dtype) if value.layout is torch.strided else object()
    if isinstance(value, list | tuple):
        return tuple(map(_key_of, value))
    return type(value).__name__, value  # 1, 1.0 and True are equal, but give different types


def _shares_storage(result: torch.Tensor, operands: list[torch.Tensor]) -> bool:
    """Tells whether a result may use the memory of an operand. With sparse tensors it always may."""
    if any(tensor.layout is not torch.strided for tensor in (result, *operands)):
        return True
    return any(one.untyped_storage() is result.untyped_storage() for one in operands)


def _evict(cache: Any, is_wanted: Callable[[torch.Tensor], bool]) -> list[torch.Tensor]:
    """Drops the entries of an `lru_cache` that hold the wanted fake tensors, and gives those tensors.

    `cache_clear` would lose the real ones too. The garbage collector shows a cache's dict. A bounded cache hides its
    results from that dict, and shows each after its key. It lets go of a dropped one only when that becomes its oldest.
    """
    parts = gc.get_referents(cache)
    size, is_bounded = cache.cache_info().currsize, cache.cache_info().maxsize is not None
    tables = [part for part in parts if type(part) is dict and part is not vars(cache) and len(part) == size]
    if not size or not tables:
        return []
    entries = tables[-1] if is_bounded else tables[0]
    pairs = itertools.pairwise(parts) if is_bounded else entries.items()
    found = []
    keys = set(map(id, entries))
    for key, result in [pair for pair in pairs if id(pair[0]) in keys]:
        if fakes := [one for one in tensors_in([key, result]) if compat.is_fake(one) and is_wanted(one)]:
            entries.pop(key, None)
            found += fakes
    return found
