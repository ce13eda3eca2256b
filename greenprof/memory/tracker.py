"""Follows every tensor's storage from the operator that makes it until it is freed."""

from __future__ import annotations

import math
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from greenprof.memory.allocations import Block, DeviceAllocations, Owner, StepHistory
from greenprof.memory.locations import LineFinder, Location
from greenprof.memory.model_state import ModelState
from greenprof.results.records.memory import INPUTS, TEMPORARIES, WEIGHT_COPIES, MemoryKind, PhaseName
from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import tensors_among, tensors_in
from greenprof.torch_utils.operator_watch import OperatorWatch
from greenprof.torch_utils.tensors import all_instances, allocated_bytes, device_of, storages_of
from greenprof.tracing.libraries.transformers import cache_in, cache_storages
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.modules.interception import EndedCall, Listener
from greenprof.tracing.modules.phase_hooks import Ending, Phase
from greenprof.tracing.tracer import LayerTracer

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage
    from torch.nn import Module


CONVOLUTIONS = ("aten::convolution", "aten::convolution_backward")
_FUSED_ENCODERS = ("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention")
_WITH_LARGE_WORKSPACE = (*_FUSED_ENCODERS, "aten::mkldnn_rnn_layer_backward")


class _CallDepth(threading.local):
    """How deep one thread is in calls of modules."""

    depth = 0  # of the open calls of modules
    was_watched = False  # before its outermost call


class MemoryTracker(Listener):
    """Tracks which tensors are alive, what each is for, and which layer made it.

    Attach it before the layer tracer, which then knows the current layer when this is told of a call. With
    `planned_device`, every tensor counts as being there, and the planner reports the operators.
    """

    def __init__(self, tracer: LayerTracer, lines: LineFinder, *, planned_device: str | None = None) -> None:
        self.state = ModelState(tracer.calls.modules)
        tracer.listeners.insert(0, self.state)
        self.has_met_compiled_code = self.has_trained_elsewhere = False
        self.peak_with_workspace = 0  # estimated, at the operators that have a large one
        self.log: list[tuple[Block | int, bool | None]] = []  # of the planned device
        self._tracer, self._lines, self._planned_device = tracer, lines, planned_device
        self._devices: dict[str, DeviceAllocations] = {}
        self._blocks: dict[int, Block] = {}
        self._earlier: dict[int, weakref.ref[UntypedStorage]] = {}
        # A storage may be freed at any point of any thread, so that only adds it here, which runs no Python code.
        self._freed: deque[Block] = deque()
        self.lock = threading.RLock()
        self._home, self._thread = threading.get_ident(), _CallDepth()
        self._watch: OperatorWatch | None = None
        self._members_labelled = 0
        self._first_model: CallSite | None = None  # of this step
        self._is_step_over = True  # once that model is called again

    def detach(self) -> None:
        was_listening = self.is_listening
        super().detach()
        if self._watch:
            self._watch.switch(False)
        try:
            if was_listening:
                self._label_models()
        except Exception as error:
            self.failed(error)
        self._earlier = {}

    def prepare(self, torch: ModuleType) -> None:
        self._is_grad_enabled = torch.is_grad_enabled
        self._plain_types = (torch.Tensor, torch.nn.Parameter)
        self._from_python = torch.ops.aten.lift_fresh.default  # a view in name only: `torch.tensor` ends with it
        self._cast = compat.cast_operator()
        if self._planned_device is None:
            tensors, optimizers = all_instances()
            self._earlier = {id(one): weakref.ref(one) for tensor in tensors for one in storages_of(tensor)}
            self.state.add_optimizers(optimizers)
            self._watch = OperatorWatch(self, self.operator_ran)
            self._watch.switch(threading.get_ident() == self._home)

    def peak_steps(self) -> dict[str, StepHistory]:
        """Gives the history of the step that set the peak on each device."""
        with self.lock:
            self._take_out_freed()
            return {name: device.peak_step() for name, device in self._devices.items()}

    def alive(self) -> list[Block]:
        with self.lock:
            self._take_out_freed()
            return list(self._blocks.values())

    # For the planner

    def count_from_the_start(self, tensors: list[Tensor]) -> None:
        """Counts these tensors as alive since before the work began."""
        for storage in self._new_storages(tensors):
            self._note_used(storage)

    def bytes_alive(self) -> int:
        return sum(device.bytes for device in self._devices.values())

    def forget_log(self) -> None:
        """Starts the log again from the blocks that are alive."""
        self.log[:] = [(block, None) for block in self.alive() if block.device]

    def forget_peaks(self) -> None:
        self._end_step()
        for device in self._devices.values():
            device.forget_peak()

    # Operators

    def operator_ran(self, operator: Any, args: Sequence[object], kwargs: Mapping[str, object], result: object) -> None:
        """Adds the storages that an operator made, and those of its operands that were not known yet."""
        if getattr(operator, "is_view", False) and operator is not self._from_python:  # it takes no memory
            return
        with self.lock:
            if self._freed:
                self._take_out_freed()
            operands = tensors_among((*args, *kwargs.values()) if kwargs else args)
            for storage in self._new_storages(operands):  # it was made where no operator was seen, or has been resized
                self._note_used(storage)
            if made := self._new_storages(tensors_among(result if isinstance(result, tuple | list) else (result,))):
                phase, site = self._tracer.at_work()
                kind, detail = self._kind_of_result(operator, operands, phase)
                for storage in made:
                    self._add(storage, phase, kind, site, detail)
                if (name := getattr(operator, "name", str)()) in _WITH_LARGE_WORKSPACE:
                    size = estimated_bytes(name, args, result, is_on_cpu=operands[0].is_cpu)
                    self.peak_with_workspace = max(self.peak_with_workspace, self.bytes_alive() + size)

    def _new_storages(self, tensors: list[Tensor]) -> list[UntypedStorage]:
        """Lists the storages of these tensors that have no block yet, or whose size has changed."""
        changed, blocks, plain_types = [], self._blocks, self._plain_types
        storages: Sequence[UntypedStorage]
        for tensor in tensors:
            try:  # the usual case, without a further call
                storages = (tensor.untyped_storage(),) if type(tensor) in plain_types else storages_of(tensor)
            except RuntimeError:
                storages = storages_of(tensor)
            for storage in storages:
                block = blocks.get(id(storage))
                if block is None or block.stored_bytes != storage.nbytes() or block() is not storage:
                    changed.append(storage)
        return changed

    def _kind_of_result(self, operator: Any, operands: list[Tensor], phase: PhaseName) -> tuple[MemoryKind, str | None]:
        """Says what an operator's result is for, as far as that can be told when it is made."""
        if phase == "optimizer":  # its state is labelled when the step ends
            return "other", TEMPORARIES
        if phase == "forward" and operator is self._cast and compat.is_weight(operands[0]):
            return "other", WEIGHT_COPIES
        is_of_a_loss = phase == "other" and any(operand.grad_fn is not None for operand in operands)
        return "activations" if phase in ("forward", "backward") or is_of_a_loss else "other", None

    # Models and phases

    def before(self, module: Module) -> None:
        thread = self._thread
        thread.depth += 1
        if thread.depth > 1:
            return
        if self._watch:  # so that a model is followed in any thread
            thread.was_watched = self._watch.switch(True)
        phase, site = self._tracer.at_work()
        if phase == "forward" and self._is_step_over and self._first_model in (None, site):
            self._end_step()
            self._first_model, self._is_step_over = site, not self._is_grad_enabled()

    def after(self, module: Module, call: EndedCall) -> None:
        thread = self._thread
        thread.depth = max(0, thread.depth - 1)
        if thread.depth:
            return
        if self._watch:
            self._watch.switch(thread.was_watched and self.is_listening)
        if not self.is_listening:
            return
        with self.lock:
            self._take_out_freed()
            if len(self._tracer.calls.modules.members) > self._members_labelled:
                self._label_models()
            phase, site = self._tracer.at_work()
            for storage in self._new_storages(list(tensors_in(call.output))):  # compiled code makes them unseen
                self._note_used(storage)
            if phase == "forward":
                self._label_arguments(call, site)

    def phase_begins(self, phase: Phase, subject: object) -> Ending | None:
        if phase not in ("backward", "optimizer"):
            return None
        self.has_trained_elsewhere |= threading.get_ident() != self._home and self._tracer.at_work()[0] != "backward"

        def end() -> None:
            self._is_step_over = True
            self._first_model = None if phase == "optimizer" else self._first_model
            self._label_models()

        return end

    def _end_step(self) -> None:
        with self.lock:
            self._take_out_freed()
            for device in self._devices.values():
                device.end_step()

    def _label_models(self) -> None:
        """Marks the blocks that are weights, gradients or optimizer state."""
        with self.lock:
            self._take_out_freed()
            self._members_labelled = len(self._tracer.calls.modules.members)
            for storage, kind, owner in self.state.storages():
                block = self._note_used(storage)
                block.kind, block.owner, block.detail = kind, owner, None

    def _label_arguments(self, call: EndedCall, site: CallSite | None) -> None:
        """Marks the blocks that are a model's inputs or its KV cache."""
        for storage in (one for tensor in tensors_in((call.args, call.kwargs)) for one in storages_of(tensor)):
            if (block := self._note_used(storage)).kind == "other":
                block.detail = INPUTS
        if not self._is_grad_enabled():  # in training, what a cache holds is kept for the backward pass anyway
            for storage in cache_storages([cache_in(call.kwargs), cache_in(call.output)]):
                block = self._note_used(storage)
                block.kind, block.owner, block.detail = "cache", block.owner or site, None

    # The blocks

    def _note_used(self, storage: UntypedStorage) -> Block:
        """Gives a storage's block, which is new if no operator was seen to make it."""
        block = self._blocks.get(id(storage))
        if block is not None and block() is storage and block.stored_bytes == storage.nbytes():
            return block
        earlier = self._earlier.pop(id(storage), None)
        if block is None and (self._planned_device or (earlier is not None and earlier() is storage)):
            return self._add(storage, None, "other", None, None)
        self.has_met_compiled_code = self.has_met_compiled_code or compat.is_in_compiled_code()
        phase, site = self._tracer.at_work()
        # A batch from a DataLoader's worker is first seen inside the model, but was not made there.
        is_made_here = self.has_met_compiled_code and phase in ("forward", "backward")
        return self._add(storage, phase, "activations" if is_made_here else "other", site, None)

    def _add(
        self, storage: UntypedStorage, phase: PhaseName | None, kind: MemoryKind, owner: Owner, detail: str | None
    ) -> Block:
        """Makes a block for a storage. Without a phase, the storage is from before the profile began."""
        if (known := self._blocks.get(id(storage))) is not None:
            if known() is storage and known.stored_bytes == storage.nbytes():  # one result may hold it twice
                return known
            self._remove(known)
        block = self._blocks[id(storage)] = Block(storage, self._freed.append)
        block.key, block.stored_bytes, block.device = id(storage), storage.nbytes(), None
        block.kind, block.owner, block.detail = kind, owner if detail or kind != "other" else None, detail
        if device := self._planned_device or device_of(storage):
            block.size = allocated_bytes(block.stored_bytes, device)
            if device not in self._devices:
                self._devices[device] = DeviceAllocations(self._current_location)
                self._devices[device].log = self.log if self._planned_device else None
            block.device = self._devices[device]
            block.device.add(block, phase) if phase else block.device.add_earlier(block)
        return block

    def _remove(self, block: Block) -> None:
        if self._blocks.get(block.key) is block:
            del self._blocks[block.key]
        if block.device:
            block.device.remove(block)

    def _take_out_freed(self) -> None:
        while self._freed:
            self._remove(self._freed.popleft())

    def _current_location(self) -> Location:
        """Gives the phase, layer and lines at work. In autograd's threads, the lines are the profiled thread's."""
        if self._planned_device:  # a plan shows no lines
            return Location(*self._tracer.at_work(), [])
        lines = self._lines.lines_in(traceback.walk_stack(sys._getframe(1)))
        if not lines and threading.get_ident() != self._home:
            lines = self._lines.lines_in_thread(self._home)
        return Location(*self._tracer.at_work(), lines)


def estimated_bytes(name: str, args: Sequence[Any], result: Any, *, is_on_cpu: bool) -> int:
    """Estimates the workspace that a kernel takes and gives back within one operator, which no tensor shows.

    The figures are those of oneDNN and the CPU kernels. They are also the allowance for cuDNN.
    """
    if name in CONVOLUTIONS and not is_on_cpu:
        weight = args[1 if name == "aten::convolution" else 2]
        if weight.shape[1] == 1 or math.prod(weight.shape[2:]) == 1:
            return 0  # torch's depthwise kernel has no workspace, and a pointwise convolution is a matrix product
    if name == "aten::convolution":  # it copies its operands into layouts of its own
        return int(max(args[0].nbytes + args[1].nbytes, result.nbytes))
    if name == "aten::convolution_backward":
        gradient, source, weight = args[:3]
        copied = 0 if gradient.is_contiguous() or gradient.stride(1) == 1 else gradient.nbytes
        return int(copied + max(gradient.nbytes + source.nbytes, weight.nbytes))
    if name == "aten::mkldnn_rnn_layer_backward":  # the gradients of four gates and two states
        return 6 * int(args[7].nbytes)
    if name not in _FUSED_ENCODERS or args[0].is_nested or args[0].dim() != 3:
        return 0
    source, heads = args[0], args[2 if "encoder" in name else 4]
    scores = heads * math.prod(source.shape[:2]) * source.shape[1] * source.element_size()
    gives_scores = "encoder" not in name and (len(args) < 11 or args[10])
    return int(4 * source.nbytes + (scores if is_on_cpu or gives_scores else 0))
