"""Holds every private torch name that greenprof uses. torch may change any of them, so no other file spells one out.

Importing this file does not import torch. Values are typed `Any`, because torch gives these names no types.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

if TYPE_CHECKING:
    import torch
    from torch.autograd.graph import Node

    Module = torch.nn.Module


class Private(NamedTuple):
    """A name under `torch`, and what a profile loses without it."""

    path: str
    loss: str = ""

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def owner(self) -> Any:
        """Gives the module or the class that has this name, or None if this torch lacks it."""
        found = sys.modules.get("torch")
        for step in self.path.split(".")[:-1]:
            found = getattr(found, step, None)
        return found

    def get(self, default: Any = None) -> Any:
        return getattr(self.owner(), self.name, default)


RUN_BACKWARD = Private("autograd._engine_run_backward", "backward passes count as other time, with no time per layer")
NEXT_NODE_NUMBER = Private("autograd._get_sequence_nr", "backward time and saved bytes per layer are unknown")
QUEUE_AFTER_BACKWARD = Private(
    "autograd.Variable._execution_engine.queue_callback", "waiting for other ranks counts as a layer's backward time"
)
NEXT_BATCH = Private("utils.data.dataloader._BaseDataLoaderIter.__next__", "waiting for data counts as other time")
START_LOADER = Private("utils.data.DataLoader._get_iterator", "starting a DataLoader's workers counts as other time")
JIT_TRACING_STATE = Private("_C._get_tracing_state", "calls that torch.jit.trace makes count as layer calls")
COMPILER_CALLBACK = Private(
    "_C._dynamo.eval_frame.get_eval_frame_callback", "the uncompiled parts of a compiled function count as models"
)
COMPILING_FLAG = Private("compiler._is_compiling_flag", "calls that torch.export makes count as layer calls")
IS_WRAPPED_BY_FUNC = Private(
    "_C._functorch.is_functorch_wrapped_tensor", "under torch.vmap, MACs and output sizes are those of one sample"
)
HAS_CUDA_CONTEXT = Private("_C._cuda_hasPrimaryContext")
IS_PROFILER_ON = Private("autograd._profiler_enabled")
BELOW_AUTOGRAD = Private("_C._AutoDispatchBelowADInplaceOrView")
INT8_MATMUL = Private("_int_mm")
RESETS_OF_PEAKS = (  # the public function, and what its aliases and `torch.accelerator` call
    Private("cuda.reset_peak_memory_stats"),
    Private("_C._cuda_resetPeakMemoryStats"),
    Private("_C._accelerator_resetPeakStats"),
)
PYTREE_NODES = Private("utils._pytree.SUPPORTED_NODES")


def is_real(torch: object) -> bool:
    """Says whether this is torch itself, and not a stub or a mock of it."""
    return type(getattr(torch, "Tensor", None)).__name__ == "_TensorMeta"


def missing() -> list[Private]:
    """Lists the names that a profile needs and that the installed torch lacks."""
    needed = (
        RUN_BACKWARD,
        NEXT_NODE_NUMBER,
        QUEUE_AFTER_BACKWARD,
        NEXT_BATCH,
        START_LOADER,
        JIT_TRACING_STATE,
        COMPILER_CALLBACK,
        COMPILING_FLAG,
        IS_WRAPPED_BY_FUNC,
    )
    return [private for private in needed if private.get() is None]


# Calling a module

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
COMPILED_CALL = "_compiled_call_impl"
_DISPATCH = "_call_impl"
_HOOK_TABLE_SET = frozenset(HOOK_TABLES)


def global_hook_tables() -> list[Mapping[int, object]]:
    """Gives the tables of torch's global hooks. One that is missing counts as holding a hook, which is safe."""
    home = sys.modules["torch.nn.modules.module"]
    return [getattr(home, f"_global{table}", {0: None}) for table in HOOK_TABLES]


def is_torchs_own_call(call: Callable[..., object]) -> bool:
    """Says whether this is torch's own `Module.__call__`, and not somebody's wrapper round it."""
    return getattr(call, "__code__", None) is not None and call.__code__.co_name == "_wrapped_call_impl"


def only_runs_hooks(module: Module) -> bool:
    """Says whether torch's call of this module does nothing but run its hooks and its `forward`."""
    own = module.__dict__
    try:
        is_torchs = getattr(type(module), _DISPATCH).__globals__["__name__"] == "torch.nn.modules.module"
    except (AttributeError, KeyError):
        return False
    return is_torchs and _DISPATCH not in own and own.keys() >= _HOOK_TABLE_SET


def call_with_hooks(module: Module) -> Callable[..., object]:
    """Gives the function that torch's `Module.__call__` would pass the call on to."""
    return module._compiled_call_impl or module._call_impl


def call_without_hooks(module: Module) -> Callable[..., object]:
    return getattr(module, COMPILED_CALL, None) or module.forward


# DataLoaders


def progress_of(iterator: Any) -> tuple[int, int] | None:
    """Gives the `id` of the data set behind a DataLoader's iterator, and how many batches this epoch has given."""
    return (id(iterator._dataset), iterator._num_yielded) if hasattr(iterator, "_num_yielded") else None


def workers_of(iterator: Any) -> list[int]:
    """Gives the process ids of the workers behind a DataLoader's iterator."""
    return [worker.pid for worker in getattr(iterator, "_workers", ())]


def sizes_of(iterator: Any) -> tuple[int | None, int | None]:
    """Gives the batches in an epoch and the batch size, where they are known. `len` of the loader has side effects."""
    sampler, length = iterator._index_sampler, None
    batch_size = getattr(sampler, "batch_size", None)
    with contextlib.suppress(TypeError, NotImplementedError):  # a stream has no length
        is_stream = isinstance(iterator._dataset, sys.modules["torch"].utils.data.IterableDataset)
        length = -(-len(iterator._dataset) // (batch_size or 1)) if is_stream else len(sampler)
    return length, batch_size if isinstance(batch_size, int) else None


# The compiler

DYNAMO = "torch._dynamo"
_KEEPERS_OF_MODULE_CALL = ("torch._dynamo.utils", "torch._dynamo.variables.nn_module")


COMPILE_FRAME = "_compile"


def compiler_entry_points(dynamo: Any) -> tuple[object, type]:
    """Gives the module that has `COMPILE_FRAME`, and the class that runs the compiler's callbacks."""
    return dynamo.convert_frame, dynamo.callback.CompilationCallbackHandler


def failed_guards(code: object) -> list[str]:
    """Gives every guard that has failed for a function. At a recompilation, that of its latest version comes first."""
    return list(map(str, sys.modules[DYNAMO].utils.guard_failures.get(code, ())))


def graph_breaks() -> list[tuple[str, Sequence[traceback.FrameSummary]]]:
    """Gives every graph break so far, as its reason and the stack of the code that was being traced."""
    return [(one.reason, one.user_stack) for one in sys.modules[DYNAMO].utils.graph_break_reasons]


def has_compiled_code(outcome: object) -> bool:
    return getattr(outcome, "guarded_code", outcome) is not None


def recompile_limit() -> int:
    config = sys.modules[DYNAMO].config
    return int(getattr(config, "recompile_limit", None) or config.cache_size_limit)  # the second is torch 2.6's name


def tell_dynamo_of_module_call(call: Callable[..., object]) -> None:
    """Updates dynamo's own reference to `Module.__call__`. It traces a module differently once the two differ."""
    for name in _KEEPERS_OF_MODULE_CALL:
        if hasattr(keeper := sys.modules.get(name), "unpatched_nn_module_call"):
            keeper.unpatched_nn_module_call = call  # type: ignore[union-attr]


def module_call_known_to_dynamo() -> object:
    return getattr(sys.modules.get(_KEEPERS_OF_MODULE_CALL[0]), "unpatched_nn_module_call", None)


def compiler_callback_reader() -> Callable[[], object]:
    """Makes a function that gives None, unless dynamo is watching this thread's frames."""
    read = COMPILER_CALLBACK.get()
    if read is None:
        return type(None)
    if sys.modules["torch"].__version__ >= (2, 8):
        return cast("Callable[[], object]", read)
    # Older versions return a reference that they do not own, so each read would bring a crash nearer.
    swap = COMPILER_CALLBACK.owner().set_eval_frame

    def read_by_swapping() -> object:
        callback = swap(None)
        swap(callback)
        return callback

    hide_from_dynamo(read_by_swapping)
    return read_by_swapping


def hide_from_dynamo(function: Callable[..., object], *, with_callees: bool = False) -> None:
    """Keeps dynamo from compiling one of our functions, as it would try to after a graph break."""
    frames = COMPILER_CALLBACK.owner()
    if hasattr(frames, "set_code_exec_strategy"):
        actions = frames._FrameAction
        strategy = frames._FrameExecStrategy(actions.SKIP, actions.SKIP if with_callees else actions.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(frames, "skip_code"):  # before torch 2.7
        frames.skip_code(function.__code__)


def compiler_off() -> contextlib.AbstractContextManager[object]:
    """Gives a context in which the compiled parts of a model run as their Python does."""
    return (
        sys.modules["torch"].compiler.set_stance("force_eager") if DYNAMO in sys.modules else contextlib.nullcontext()
    )


def uncompiled(module: Module) -> Module:
    """Gives the module that `torch.compile` wrapped, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def is_compiled_in_place(module: Module) -> bool:
    return module.__dict__.get(COMPILED_CALL) is not None


# What a module holds. These run for every layer of a model, and `__dict__` takes half the time of `vars`.


def children_of(module: Module) -> Mapping[str, Module | None]:
    """Gives a module's children. Unlike `named_children`, it lists a child under each of its names, and is quick."""
    return module.__dict__.get("_modules", {})


def own_parameters(module: Module) -> Iterable[torch.Tensor | None]:
    return (module.__dict__.get("_former_parameters") or module._parameters).values()  # the first is a replica's


def own_buffers(module: Module) -> Iterable[torch.Tensor | None]:
    return module._buffers.values()


def tables_of_tensors(module: Module) -> list[dict[str, Any]]:
    """Gives the dicts in which a module keeps its parameters and its buffers."""
    return [module._parameters, module._buffers]


def is_replica(module: Module) -> bool:
    """Says whether `DataParallel` made this module for one call."""
    return "_is_replica" in module.__dict__


def shared_with_replicas(module: Module) -> object:
    """Gives an object that a module and all its replicas hold, and no other module does."""
    return vars(module).get(HOOK_TABLES[0], module)


def unpacked_weights(module: Any, packed: Any) -> object:
    """Gives the weights and biases in one of `torch.ao`'s opaque quantised containers."""
    if hasattr(module, "_weight_bias"):
        return module._weight_bias()
    if hasattr(module, "_weight"):
        return module._weight()
    if "CellParams" in packed._type().name():  # a recurrent layer's: two packed linear maps
        return [linear.__getstate__()[0] for linear in packed.__getstate__()[0][4]]
    return ()


# Tensors


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Gives the tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_weight(tensor: torch.Tensor) -> bool:
    """Says whether a tensor is a parameter, or a view of one."""
    with without_subclass_code():
        base = base_of(tensor)
    return issubclass(type(base), sys.modules["torch"].nn.Parameter) or "_is_param" in _attributes(base)


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Gives a tensor's gradient, without the warning that `grad` gives for a tensor that is not a leaf."""
    read = sys.modules["torch"].Tensor
    return read.grad.__get__(tensor) if read.is_leaf.__get__(tensor) else None


def without_subclass_code() -> contextlib.AbstractContextManager[object]:
    """Gives a context in which no tensor subclass's `__torch_function__` runs."""
    return sys.modules["torch"]._C.DisableTorchFunction()


def attributes_of_wrapper(tensor: torch.Tensor) -> Iterable[Any]:
    """Lists the attributes of a subclass that runs operators itself, such as a quantised or a sharded tensor.

    Such a tensor keeps its data in them.
    """
    if type(tensor).__torch_dispatch__ is sys.modules["torch"].Tensor.__torch_dispatch__:
        return ()
    return [one for one in gc.get_referents(tensor, _attributes(tensor)) if one is not gradient_of(tensor)]


def _attributes(tensor: torch.Tensor) -> dict[str, object]:
    return cast("dict[str, object]", object.__getattribute__(tensor, "__dict__"))


def is_fake(tensor: object) -> bool:
    """Says whether this is one of torch's fake tensors, which have a shape and a device, but no data."""
    return type(tensor).__name__ == "FakeTensor"


def fake_tensor_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    # Its fallback would run an operator that has no shape rule on real tensors of the full size.
    return FakeTensorMode(allow_fallback_kernels=False)


@contextlib.contextmanager
def fake_tensor_log_hidden() -> Iterator[None]:
    """Hides the traceback that torch logs when a fake kernel refuses its operands. The error itself is still raised."""
    log = sys.modules["torch._subclasses.fake_tensor"].log
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def empty_fake(mode: Any, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Makes a fake CPU tensor, many times more quickly than an operator under the mode does."""
    torch = sys.modules["torch"]
    meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return torch._subclasses.FakeTensor(mode, meta, torch.device("cpu"))


def fake_view(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs a view operator that has a kernel of its own on a fake tensor, many times more quickly than its mode."""
    fakes, mode, device = sys.modules["torch._subclasses.fake_tensor"], args[0].fake_mode, args[0].fake_device
    with fakes.in_kernel_invocation_manager(mode):
        result = operator(*args, **kwargs)
    if isinstance(result, list | tuple):
        return [fakes.FakeTensor(mode, meta, device) for meta in result]
    return result if is_fake(result) else fakes.FakeTensor(mode, result, device)


def fake_parameter(fake: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Makes a parameter on a fake tensor's storage, with the `requires_grad` and the attributes of a real one."""
    parameter = fake_view(sys.modules["torch"].ops.aten.detach.default, [fake], {})
    vars(parameter).update(vars(like) | vars(parameter), _is_param=True)
    return parameter.requires_grad_(like.requires_grad)


def needs_values(error: BaseException) -> bool:
    """Says whether an operator on fake tensors failed for lack of their data."""
    return type(error).__name__ in ("DataDependentOutputException", "DynamicOutputShapeException")


@functools.cache
def _cached(private: Private) -> Any:
    return private.get()


def vmap_size(tensor: torch.Tensor) -> int:
    """Gives how many tensors this one stands for. Inside `torch.vmap`, it shows the shape of only one of them."""
    is_wrapped, whole = _cached(IS_WRAPPED_BY_FUNC), tensor
    while is_wrapped and is_wrapped(whole):
        whole = IS_WRAPPED_BY_FUNC.owner().get_unwrapped(whole)
    return 1 if whole is tensor else whole.numel() // max(1, tensor.numel())


def parts_of_coo(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives a COO tensor's indices and values. The public methods refuse one that is not coalesced."""
    return tensor._indices(), tensor._values()


def values_of_jagged(tensor: Any) -> torch.Tensor:
    """Gives a jagged tensor's values. The public method would add a node to the autograd graph."""
    return tensor._values


# Autograd's graph


def number_of(node: Node) -> int:
    """Gives a node's sequence number. Each thread numbers its nodes as it makes them."""
    return node._sequence_nr()


def call_after_last_node(function: Callable[[], None]) -> None:
    """Has autograd call `function` after the last node of the running pass, and after those queued earlier."""
    if queue := QUEUE_AFTER_BACKWARD.get():
        queue(function)


class SavedTensorsHidden(Exception):
    """Raised where this torch shows a saved tensor only by unpacking it, which may recompute a checkpoint."""


_saved_slots: dict[type, list[str]] = {}


def saved_by(node: Node) -> Iterator[object]:
    """Gives what a node keeps for its backward pass, apart from tensors that a hook has packed away."""
    for slot in _saved_slots_of(node):
        if not hasattr(slot, "unpack_hook"):
            raise SavedTensorsHidden
        if slot.unpack_hook is None:
            with contextlib.suppress(RuntimeError):  # already freed
                yield slot.data


def unpack_hooks_of(node: Node) -> list[object]:
    """Lists the unpack hooks of a node's saved tensors. A checkpoint's hold the inputs that it recomputes from."""
    return [getattr(slot, "unpack_hook", None) for slot in _saved_slots_of(node)]


def is_saved_slot(kind: type) -> bool:
    return kind is getattr(sys.modules["torch"]._C._autograd, "SavedTensor", None)


def _saved_slots_of(node: Node) -> Iterator[Any]:
    if type(node) not in _saved_slots:
        _saved_slots[type(node)] = [name for name in dir(type(node)) if name.startswith("_raw_saved_")]
    for name in _saved_slots[type(node)]:
        with contextlib.suppress(RuntimeError):  # already freed
            slots = getattr(node, name)
            yield from slots if isinstance(slots, tuple) else (slots,)


# The dispatcher

Operator = Any  # one overload, such as `aten.add.Tensor`


def dispatch_mode_class() -> Any:
    return sys.modules["torch.utils._python_dispatch"].TorchDispatchMode


def cast_operator() -> Operator:
    return sys.modules["torch"].ops.aten._to_copy.default


def item_operator() -> Operator:
    return sys.modules["torch"].ops.aten._local_scalar_dense.default


def schema_of(operator: Operator) -> Any:
    return operator._schema


def composite_kernel(operator: Operator) -> Callable[..., object] | None:
    """Gives the form of an operator that calls other operators, if that is its only form."""
    core = sys.modules["torch"]._C
    keys, key = core.DispatchKey, core.DispatchKey.CompositeImplicitAutograd
    if getattr(operator, "namespace", None) != "aten" or not core._dispatch_has_kernel(operator.name()):
        return None  # such as the size of a nested tensor, of which the dispatcher knows nothing
    has_kernel = operator.has_kernel_for_dispatch_key
    if not has_kernel(key) or any(map(has_kernel, (keys.CPU, keys.CUDA, keys.MPS))):
        return None
    return lambda *args, **kwargs: operator._op_dk(key, *args, **kwargs)


def lazy_views_switch() -> Callable[[bool], bool]:
    """Makes a function that switches this thread's handling of conjugate views, negative views and lazy zeros.

    torch turns it off inside a dispatch mode. A kernel that makes such a view, as `pinv` does, would then ignore it.
    The function says whether it was on.
    """
    core = sys.modules["torch"]._C
    exclude, keys = core._dispatch_tls_set_dispatch_key_excluded, core.DispatchKey
    conjugate, negative, zeros = keys.Conjugate, keys.Negative, keys.ZeroTensor

    is_excluded = core._dispatch_tls_is_dispatch_key_excluded

    def switch(is_on: bool) -> bool:
        was_on = not is_excluded(conjugate)
        if was_on != is_on:
            exclude(conjugate, was_on)
            exclude(negative, was_on)
            exclude(zeros, was_on)
        return was_on

    hide_from_dynamo(switch)
    return switch


def autocast_inside(operator: Operator) -> Callable[[], contextlib.AbstractContextManager[object]] | None:
    """Gives what turns autocast back on round an operator, if its kernel calls others that autocast would cast.

    torch turns it off inside a dispatch mode, so a custom operator would compute in another type than it usually does.
    """
    torch = sys.modules["torch"]
    core, name = torch._C, operator.name()
    called_as = "aten::bilinear" if name == "aten::_trilinear" else name
    calls_others = not name.startswith("aten::") or name in ("aten::_trilinear", "aten::affine_grid_generator")
    if is_higher_order(operator) or not calls_others:
        return None
    if not core._dispatch_has_kernel(name):
        return None
    keys = (core.DispatchKey.AutocastCPU, core.DispatchKey.AutocastCUDA, core.DispatchKey.AutocastMPS)
    without_rule = [key for key in keys if not core._dispatch_has_kernel_for_dispatch_key(called_as, key)]

    def as_the_caller_had_it() -> contextlib.AbstractContextManager[object]:
        with core._RestorePythonTLSSnapshot():
            were_on = [key for key in without_rule if not core._dispatch_tls_is_dispatch_key_excluded(key)]
        undo = contextlib.ExitStack()
        for key in were_on:
            undo.enter_context(core._SetExcludeDispatchKeyGuard(key, False))
        return undo

    return as_the_caller_had_it


def is_higher_order(operator: Operator) -> bool:
    """Says whether an operator runs functions, as `flex_attention` and `cond` do. Those have no schema."""
    return not hasattr(operator, "_schema")


def quiet_dispatch_mode_class() -> Any:
    """Makes the base of a dispatch mode that leaves compiled code as it is, and does not import the compiler."""

    class QuietMode(dispatch_mode_class()):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

    return QuietMode


def let_higher_order_operators_through(mode_class: type) -> None:
    """Gives a mode a rule for `torch.cond` and each of its like, which torch 2.6 otherwise refuses to run."""

    def run(operator: Operator, mode: Any, *args: object, **kwargs: object) -> object:
        return mode.__torch_dispatch__(operator, (), args, kwargs)

    if not hasattr(dispatch_mode_class(), "supports_higher_order_operators"):
        for operator in list(sys.modules["torch._ops"]._higher_order_ops.values()):
            operator.py_impl(mode_class)(functools.partial(run, operator))


def has_dispatch_mode() -> bool:
    """Says whether any dispatch mode is on in this thread. One that is handling an operator does not count."""
    return bool(sys.modules["torch"]._C._len_torch_dispatch_stack())


def place_dispatch_mode(mode: object, is_on: bool) -> bool:
    """Turns a mode on or off in this thread, and says whether it was on.

    It goes at the bottom of the stack of modes, where it is in no `with` statement's way.
    """
    core = sys.modules["torch"]._C
    stack = [core._get_dispatch_stack_at(place) for place in range(core._len_torch_dispatch_stack())]
    was_on = any(other is mode for other in stack)
    if was_on != is_on:
        usual = [other for other in stack if not hasattr(other, "_mode_key")]  # torch's own have fixed places
        for _ in usual:
            core._pop_torch_dispatch_stack(None)
        for other in [mode, *usual] if is_on else (other for other in usual if other is not mode):
            core._push_on_torch_dispatch_stack(other)
    return was_on


def compiler_callback_swapper() -> Callable[[object], object]:
    """Gives the function that sets dynamo's callback for this thread's frames, and returns the one before."""
    return COMPILER_CALLBACK.owner().set_eval_frame


def is_in_compiled_code() -> bool:
    """Says whether the caller runs inside something that `torch.compile` returned."""
    return DYNAMO in sys.modules and any(
        frame.f_code.co_name in ("compile_wrapper", "_fn")
        and frame.f_globals.get("__name__") == f"{DYNAMO}.eval_frame"
        and "callback" in frame.f_code.co_freevars
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
