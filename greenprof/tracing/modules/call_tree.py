"""Keeps the sums of a profile's module calls, in a tree that follows who called whom."""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from greenprof.torch_utils import compat
from greenprof.torch_utils.tensors import measure_output
from greenprof.tracing.modules.module_tree import ModuleClass, ModuleInfo, ModuleTree

if TYPE_CHECKING:
    import torch
    from torch.nn import Module

_NEVER_CALLED = ("ModuleList", "ModuleDict")  # the module that holds one calls its items

_turns = itertools.count(1)


@dataclass(slots=True, eq=False, repr=False)  # with this many attributes, Python reads them more slowly from a dict
class CallSite:
    """The calls of one module by one caller, and their sums. A module that several parents call has a site under each.

    Without a caller, it is the top of a tree, and stands for the code outside any module.
    """

    caller: CallSite | None = None
    member: ModuleInfo = field(init=False)
    module: weakref.ref[Module] = field(init=False)
    module_id: int = 0
    outermost: CallSite = field(init=False)  # the site of the model that it is in
    original: CallSite | None = None  # the site whose calls a checkpoint recomputes here
    sites: dict[ModuleInfo, CallSite] = field(default_factory=dict)  # of the modules that it calls, or may call
    callees: dict[int, CallSite] = field(default_factory=dict)  # the same by `module_id`, for the hot path
    is_direct: bool = False  # whether its `forward` may be called in place of torch's own call
    is_recursive: bool = False
    takes_slow_path: bool = False  # the hot path leaves outermost and recursive calls to the tracer
    read_inputs: Callable[..., None] | None = None  # is shown even the calls that listeners are not told of

    calls: int = 0
    turn: int = 0  # sites are numbered as they give their first output
    gross_s: float = 0.0
    children_s: float = 0.0
    reentered_s: float = 0.0  # the part of `gross_s` that recursion counted again
    backward_s: float | None = 0.0
    is_sampled: bool = False
    formula_macs: int | None = 0
    macs_per_output: int = 0  # of a layer whose MACs follow from `output_elements`
    output_elements: int = 0
    plain_type: type[torch.Tensor] | None = None  # set if the hot path can account for a lone tensor
    is_vmapped: bool = False
    output_bytes: int = -1  # of the largest output
    recorded_bytes: int = -1  # of the largest output with autograd on
    output_shape: tuple[int, ...] | None = None
    device: torch.device | None = None
    gpu: int | None = None
    training: bool = False
    requires_grad: bool = False
    saved_bytes: int | None = None
    allocated_growth_bytes: int | None = None

    def __post_init__(self) -> None:
        self.outermost = self.caller.outermost if self.caller and self.caller.caller else self
        self.takes_slow_path = self.outermost is self

    @property
    def path(self) -> tuple[str, ...] | None:
        """Gives its path from its caller, if the caller holds it."""
        return self.member.path_from(self.caller.member) if self.caller and self.caller.caller else None

    def layers(self) -> list[CallSite]:
        """Lists the sites that this one has called, in the order of their first calls."""
        called = [site for site in list(self.sites.values()) if site.calls and site.caller is self]
        return sorted(called, key=lambda site: site.turn)

    def is_usual_tuple(self, output: tuple[Any, ...], largest_bytes: int) -> bool:
        """Says whether an output such as attention's holds only plain tensors, and would add nothing to the sums."""
        for part in output:
            if type(part) is self.plain_type:
                largest_bytes -= part.nbytes
            elif part is not None:
                return False
        return largest_bytes >= 0 and not self.macs_per_output

    def add_output(
        self, module: Module, args: tuple[object, ...], kwargs: dict[str, object], output: object, records_graph: bool
    ) -> bool:
        """Counts a call's MACs and measures its output. Says whether that is the largest with autograd on."""
        member, self.turn = self.member, self.turn or next(_turns)
        size, first = measure_output(output)
        copies = 1 if first is None else compat.vmap_size(first)
        size *= copies
        self.is_vmapped |= copies != 1
        self.training = self.training or getattr(module, "training", False)  # a frozen scripted module has no mode
        if first is not None and size > self.output_bytes:
            if not member.is_settled or (not member.weights and compat.own_parameters(module)):
                member.read_settings(module, ModuleClass(module))  # it may have made its weights as it ran
            self.output_bytes, self.device = size, first.device
            self.output_shape = None if first.is_nested else tuple(first.shape)
        self._add_macs(args, kwargs, output, copies)
        is_plain = not callable(member.formula) and not self.is_vmapped and (member.is_settled or member.is_opaque)
        self.plain_type = sys.modules["torch"].Tensor if is_plain else None
        if not records_graph or first is None or size <= self.recorded_bytes:
            return False
        self.recorded_bytes = size
        return True

    def _add_macs(self, args: tuple[object, ...], kwargs: dict[str, object], output: object, copies: int) -> None:
        """Adds a call's MACs. Each count is found before its sum is read, since other threads add to it too."""
        formula = self.member.formula
        self.macs_per_output = formula if isinstance(formula, int) else 0
        try:
            if formula is None or self.formula_macs is None:
                self.formula_macs = None
            elif callable(formula):
                macs = copies * formula(args, kwargs)
                self.formula_macs += macs
            elif formula:
                elements = copies * output.numel()  # type: ignore[attr-defined]
                self.output_elements += elements
        except (AttributeError, LookupError, RuntimeError):  # ragged inputs, or a hook that changed the output
            self.formula_macs = None

    def macs(self) -> int | None:
        """Gives the MACs of all its calls, or None if the module has no formula."""
        return None if self.formula_macs is None else self.formula_macs + self.macs_per_output * self.output_elements


class CallTree:
    """The call sites of one profile, and the modules behind them."""

    def __init__(self) -> None:
        self.modules = ModuleTree()
        self.top = CallSite()
        self.gpu_top = CallSite()  # calls on a GPU are timed on another clock, so their sums are kept apart
        self.sites: list[CallSite] = []  # a caller comes before its callees
        self._with_sites: set[ModuleInfo] = set()
        self._recomputed: dict[tuple[CallSite, CallSite], CallSite] = {}  # by the outermost site and the original
        self._lock = threading.RLock()

    def site_for(self, module: Module, caller: CallSite, depths: dict[CallSite, int]) -> CallSite | None:
        """Finds or makes the site of a module under this caller. Gives None inside compiled or scripted code."""
        outer = caller.member if caller.caller else None
        if outer and outer.is_opaque:
            return None
        with self._lock:
            member = self.modules.find(module) or self.modules.add(module, outer)
            if outer and not caller.sites:
                self._expect_callees(caller)
            site = caller.sites.get(member)
            if site is None:
                reentered = _reentered(member, caller, depths) if member in self._with_sites else None
                site = caller.sites[member] = reentered or self._new_site(member, caller)
            elif caller.callees.get(site.module_id) is site:
                del caller.callees[site.module_id]  # an earlier module that stood for the same member
            _bind(site, module, caller)
        return site

    def _expect_callees(self, first: CallSite) -> None:
        """Makes the sites of all the layers below this one, as if each were called by its parent.

        In one loop that takes a quarter of the time that it would between torch's operators, with cold caches.
        """
        under_way = {site.member for site in _chain_up_from(first)}
        queue = [(first, first.member)]
        for caller, parent in queue:
            for member in parent.children.values():
                module = member.module()
                if module is None or member.parent is not parent or member in under_way or member in caller.sites:
                    continue
                site = caller
                if member.type not in _NEVER_CALLED:
                    site = caller.sites[member] = self._new_site(member, caller)
                    _bind(site, module, caller)
                if member.children:
                    queue.append((site, member))

    def site_of_recomputation(self, outermost: CallSite, owner: CallSite) -> CallSite:
        """Gives the site of a call that a checkpoint recomputes during the backward pass of `owner`.

        Such a call has no parent on the stack. Where the module alone does not tell who its parent was, the nearest
        caller of it around `owner` does.
        """
        member = outermost.member
        candidates = (site.sites[member] for site in _chain_up_from(owner) if member in site.sites)
        original = next((site for site in candidates if site.calls), None)
        if original is None or outermost.caller is None or _has_only_one_path(original):
            return outermost
        with self._lock:
            if (repeat := self._recomputed.get((outermost, original))) is None:
                repeat = self._recomputed[outermost, original] = self._new_site(member, outermost.caller)
                repeat.original = original
        return repeat

    def known_site(self, modules: list[Module]) -> CallSite | None:
        """Finds the site of the last of `modules`, when each of them was called by the one before."""
        for top in (self.gpu_top, self.top):
            site: CallSite | None = top
            for module in modules:
                member = self.modules.find(module)
                site = site.sites.get(member) if site and member else None
            if site and site.calls:
                return site
        return None

    def _new_site(self, member: ModuleInfo, caller: CallSite) -> CallSite:
        site = CallSite(caller)
        site.member = member
        self.sites.append(site)
        self._with_sites.add(member)
        return site


def _bind(site: CallSite, module: Module, caller: CallSite) -> None:
    """Lets the hot path find the site when `caller` calls this module."""
    site.module_id, site.module = id(module), weakref.ref(module)
    site.is_direct = compat.only_runs_hooks(module)
    caller.callees[site.module_id] = site


def _chain_up_from(site: CallSite) -> Iterator[CallSite]:
    """Gives the site and its callers, as far as the outermost."""
    while site.caller is not None:
        yield site
        site = site.caller


def _has_only_one_path(site: CallSite) -> bool:
    """Says whether the module alone tells where the site is in its model, because nothing above it is shared."""
    inner = (link for link in _chain_up_from(site) if link.outermost is not link)
    return not site.outermost.original and all(link.path and len(link.member.parents) == 1 for link in inner)


def _reentered(member: ModuleInfo, caller: CallSite, depths: dict[CallSite, int]) -> CallSite | None:
    """Finds the site of a module that is called from inside its own call, so recursion does not grow the tree."""
    chain = []
    for site in _chain_up_from(caller):
        chain.append(site)
        if site.member is member:
            for link in chain:
                if not link.is_recursive:
                    link.is_recursive = link.takes_slow_path = True
                    depths[link] = 1
            return site
    return None
