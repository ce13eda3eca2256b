"""The sums of a profile, in a tree that follows who called whom."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from greenprof.torch_utils import compat
from greenprof.torch_utils.nested import tensors_in
from greenprof.torch_utils.tensors import measure_output
from greenprof.tracing.modules.module_tree import ModuleInfo, ModuleTree

if TYPE_CHECKING:
    import torch
    from torch.nn import Module


class CallSite:
    """The calls of one module from one calling site. A module that several parents call has a site under each."""

    # With this many attributes, Python reads them more slowly from a dict.
    __slots__ = """member module key caller outermost steps callees sites is_direct is_recursive is_special
    calls gross_s children_s reentered_s backward_s is_sampled formula_macs macs_per_output output_elements plain_type
    is_vmapped output_bytes recorded_bytes output_shape device gpu training requires_grad saved_bytes
    allocated_growth_bytes original has_telling_inputs""".split()  # noqa: SIM905

    member: ModuleInfo
    module: weakref.ref[Module]

    def __init__(self, caller: CallSite | None = None) -> None:
        """Without a caller, it is the top of a tree, and stands for the code outside any module."""
        self.caller = caller
        self.outermost: CallSite = caller.outermost if caller and caller.caller else self
        self.steps: tuple[str, ...] | None = None  # its path from its caller, if the caller holds it
        self.original: CallSite | None = None  # the site whose calls a checkpoint repeats here
        self.sites: dict[ModuleInfo, CallSite] = {}
        self.callees: dict[int, CallSite] = {}  # the same sites, by the `id` of the latest module, for the hot path
        self.key = 0
        self.is_direct = False  # whether its `forward` may be called in place of torch's own call
        self.is_recursive = False
        self.has_telling_inputs = True  # until its first call shows that it takes no mask and no cache
        self.is_special = self.outermost is self  # the hot path leaves outermost and recursive calls to other code

        self.calls = 0
        self.gross_s = self.children_s = self.reentered_s = 0.0
        self.backward_s: float | None = 0.0
        self.is_sampled = False
        self.formula_macs: int | None = 0
        self.macs_per_output = self.output_elements = 0  # of a layer whose MACs follow from its output's size
        self.plain_type: type[torch.Tensor] | None = None  # set if the hot path can account for a lone tensor
        self.is_vmapped = False
        self.output_bytes = self.recorded_bytes = -1  # the largest output, and the largest with autograd on
        self.output_shape: tuple[int, ...] | None = None
        self.device: torch.device | None = None
        self.gpu: int | None = None
        self.training = self.requires_grad = False
        self.saved_bytes: int | None = None
        self.allocated_growth_bytes: int | None = None

    def add_output(
        self, module: Module, args: tuple[object, ...], kwargs: dict[str, object], output: object, records_graph: bool
    ) -> bool:
        """Count a call's MACs and measure its output. True if that is the largest that autograd has recorded."""
        member = self.member
        size, first = measure_output(output)
        copies = 1 if first is None else compat.vmap_size(first)
        size *= copies
        self.is_vmapped |= copies != 1
        self.training = self.training or getattr(module, "training", False)  # a frozen scripted module has no mode
        if first is not None and size > self.output_bytes:
            if not member.is_settled or (not member.weights and compat.own_parameters(module)):
                member.read_settings(module)  # it may have made its weights as it ran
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
        """Each count is found before its sum is read, because another thread may add to the sum during a call."""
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
        return None if self.formula_macs is None else self.formula_macs + self.macs_per_output * self.output_elements

    def note_gradients(self, output: object) -> None:
        self.requires_grad = any(tensor.grad_fn is not None for tensor in tensors_in(output))


class CallTree:
    def __init__(self) -> None:
        self.modules = ModuleTree()
        self.top = CallSite()
        self.gpu_top = CallSite()  # calls on a GPU are timed on another clock, so their sums are kept apart
        self.sites: list[CallSite] = []  # a caller comes before its callees
        self._called: set[ModuleInfo] = set()
        self._repeats: dict[tuple[CallSite, CallSite], CallSite] = {}  # by the outermost site and the original
        self._lock = threading.RLock()

    def site_for(self, module: Module, caller: CallSite, depths: dict[CallSite, int]) -> CallSite | None:
        """The slow path, for a module or a caller that is new. None inside compiled or scripted code."""
        outer = caller.member if caller.caller else None
        if outer and outer.is_opaque:
            return None
        with self._lock:
            member = self.modules.find(module) or self.modules.add(module, outer)
            site = caller.sites.get(member)
            if site is None:
                reentered = _reentered(member, caller, depths) if member in self._called else None
                site = caller.sites[member] = reentered or self._new_site(member, caller)
            elif caller.callees.get(site.key) is site:
                del caller.callees[site.key]  # an earlier module that stood for the same member
            site.key, site.module = id(module), weakref.ref(module)
            site.is_direct = compat.only_runs_hooks(module)
            caller.callees[site.key] = site
        return site

    def site_of_repeat(self, outermost: CallSite, owner: CallSite) -> CallSite:
        """A checkpoint repeats a call during the backward pass of `owner`, with no parent on the stack.

        Where the module alone does not tell who its parent was, the nearest caller of it around `owner` does.
        """
        member = outermost.member
        original = next((site.sites[member] for site in _chain_up_from(owner) if member in site.sites), None)
        if original is None or outermost.caller is None or _has_only_one_path(original):
            return outermost
        with self._lock:
            if (repeat := self._repeats.get((outermost, original))) is None:
                repeat = self._repeats[outermost, original] = self._new_site(member, outermost.caller)
                repeat.original = original
        return repeat

    def known_site(self, modules: list[Module]) -> CallSite | None:
        """The site of the last of `modules`, when each of them was called by the one before."""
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
        site.steps = member.steps_from(caller.member) if caller.caller else None
        self.sites.append(site)
        self._called.add(member)
        return site


def _chain_up_from(site: CallSite) -> Iterator[CallSite]:
    """The site and its callers, as far as the outermost."""
    while site.caller is not None:
        yield site
        site = site.caller


def _has_only_one_path(site: CallSite) -> bool:
    inner = (link for link in _chain_up_from(site) if link.outermost is not link)
    return not site.outermost.original and all(link.steps and len(link.member.holders) == 1 for link in inner)


def _reentered(member: ModuleInfo, caller: CallSite, depths: dict[CallSite, int]) -> CallSite | None:
    """A module that is called from inside its own call keeps its site, so that recursion does not grow the tree."""
    chain = []
    for site in _chain_up_from(caller):
        chain.append(site)
        if site.member is member:
            for link in chain:
                if not link.is_recursive:
                    link.is_recursive = link.is_special = True
                    depths[link] = 1
            return site
    return None
