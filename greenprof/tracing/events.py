"""The events that the layer tracer emits, and the state of the thread in which each one happens."""

from __future__ import annotations

import itertools
import threading
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from greenprof.results.records.memory import PhaseName
from greenprof.tracing.backward import BackwardPass, OwnedNode
from greenprof.tracing.gpu.sampling import CallEvents
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.modules.phase_hooks import Ending, Phase
from greenprof.tracing.phases import leading_phase

if TYPE_CHECKING:
    from torch.nn import Module

MOST_REPEATS = 4096  # the length at which `PhaseLog.repeats` is taken in

_numbers = itertools.count()


class ModelCall(NamedTuple):
    """The call of a module that no other module made."""

    site: CallSite
    module: Module
    args: tuple[object, ...]
    kwargs: dict[str, object]
    records_graph: bool


class BackwardStart(NamedTuple):
    """A backward pass that is about to run."""

    nodes: Sequence[OwnedNode]
    models: set[CallSite]  # whose calls made those nodes
    wanted: Sequence[object]  # the tensors whose gradients are asked for; empty for all weights
    is_in_backward: bool
    is_in_forward: bool


class TracerListener:
    """Follows the layer tracer's events. Each method may give a function, which is called when that event ends."""

    def tracing_begins(self) -> None:
        """torch has been imported, and no call has been traced yet."""

    def tracing_ends(self) -> None:
        """No further event comes."""

    def call_begins(self, thread: ThreadState, call: ModelCall) -> Ending | None:
        """A torch model is called. The calls that a `PhaseLog` has asked to have logged are left out."""
        return None

    def foreign_call_begins(self, thread: ThreadState, model: Hashable) -> Ending | None:
        """A model that is not torch's is called, such as an ONNX Runtime session."""
        return None

    def backward_begins(self, thread: ThreadState, start: BackwardStart) -> Ending | None:
        """A backward pass begins."""
        return None

    def phase_begins(self, thread: ThreadState, phase: Phase, subject: object) -> Ending | None:
        """A wait for data, an optimizer's step or its closure begins. `thread.phases` is still that from before."""
        return None


class PhaseLog:
    """Is told each time that one thread's phases change. This base class keeps nothing.

    A loop that only calls a small model cannot afford events. While `repeating` is that model, the tracer just adds
    the start and the end of each call to `repeats`.
    """

    def __init__(self) -> None:
        self.repeating: Hashable = None
        self.is_training = False  # the mode of that model
        self.repeats: list[float] = []

    def phases_change(self, phases: int, at: float) -> None:
        """From this time on, the thread is in these phases."""

    def sampling_slowed(self) -> None:
        """The call that has just ended was slowed by the events at its layers."""

    def make_room_for_repeats(self) -> None:
        """Empties `repeats`."""


class ThreadState:
    """The layer and the phases that one thread is in."""

    __slots__ = """backward_pass depths endings events first_node has_new_output is_home log number numbers owners
    phases site trains""".split()  # noqa: SIM905

    def __init__(self, top: CallSite, log: PhaseLog, *, is_home: bool) -> None:
        self.is_home = is_home  # whether it is the thread that began the profile
        self.trains = False  # whether it has run a backward pass
        self.number = next(_numbers)  # the system reuses the ids of threads that have ended
        self.site = top
        self.phases = 0
        self.depths: dict[CallSite, int] = {}  # how many calls of each recursive site are open
        self.events: CallEvents | None = None  # of the outermost call, if that runs on a GPU
        self.backward_pass: BackwardPass | None = None
        # From each of these numbers on, the autograd nodes that this thread made belong to that owner.
        self.numbers = array("q", [-1])
        self.owners: list[CallSite | None] = [None]
        self.first_node = 0  # of the outermost call
        self.has_new_output = False
        self.log = log
        self.endings: list[Ending] = []  # of the listeners to the outermost call

    @property
    def is_in_backward(self) -> bool:
        return self.backward_pass is not None and self.backward_pass.is_open

    def at_work(self) -> tuple[PhaseName, CallSite | None]:
        """Gives the phase and the layer. Autograd's own threads know of a backward pass, but have no phases."""
        site, backward_pass = self.site, self.backward_pass
        if backward_pass is not None and backward_pass.is_open:
            return "backward", site if site.caller is not None else backward_pass.owner
        return leading_phase(self.phases), site if site.caller is not None else None


class ThreadStates(threading.local):
    """Holds each thread's state, in one attribute, since reading a thread-local attribute is slow."""

    def __init__(self, top: CallSite, home: int, make_log: Callable[[], PhaseLog]) -> None:
        self.thread = ThreadState(top, make_log(), is_home=threading.get_ident() == home)
