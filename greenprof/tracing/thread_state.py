"""What the layer tracer knows about each thread."""

import itertools
import threading
from array import array
from collections.abc import Callable

from greenprof.results.records.memory import PhaseName
from greenprof.tracing.backward import BackwardPass
from greenprof.tracing.gpu.sampling import CallEvents
from greenprof.tracing.modules.call_tree import CallSite
from greenprof.tracing.phases import leading_phase
from greenprof.tracing.steps.finder import ModelCall, StepFinder

_numbers = itertools.count()


class ThreadState:
    """Where one thread is."""

    __slots__ = """backward_pass call depths end_count first_node has_new_output is_home number numbers owners phases
    sheet site steps trains""".split()  # noqa: SIM905

    def __init__(self, top: CallSite, steps: StepFinder, *, is_home: bool) -> None:
        self.is_home = is_home  # whether it is the thread that began the profile
        self.trains = False  # whether it has run a backward pass
        self.number = next(_numbers)  # the system reuses the ids of threads that have ended
        self.site = top
        self.phases = 0
        self.depths: dict[CallSite, int] = {}  # how many calls of each recursive site are open
        self.sheet: CallEvents | None = None  # of the outermost call, if that runs on a GPU
        self.backward_pass: BackwardPass | None = None
        # From each of these numbers on, the autograd nodes that this thread made belong to that owner.
        self.numbers = array("q", [-1])
        self.owners: list[CallSite | None] = [None]
        self.first_node = 0  # of the outermost call
        self.has_new_output = False
        self.steps = steps
        self.call: ModelCall | None = None  # the outermost, if it may be a step
        self.end_count: Callable[[], object] | None = None  # ends the count of the outermost call's FLOPs

    def at_work(self) -> tuple[PhaseName, CallSite | None]:
        """Autograd's own threads know of a backward pass, but have no phases."""
        site, backward_pass = self.site, self.backward_pass
        if backward_pass is not None and backward_pass.is_open:
            return "backward", site if site.caller is not None else backward_pass.owner
        return leading_phase(self.phases), site if site.caller is not None else None


class ThreadStates(threading.local):
    """Reading a thread-local attribute is slow, so there is only one."""

    def __init__(self, top: CallSite, home: int, finder: Callable[[], StepFinder]) -> None:
        self.thread = ThreadState(top, finder(), is_home=threading.get_ident() == home)
