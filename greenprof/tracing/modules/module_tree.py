"""What is known of each module apart from its calls: its model, its path there, and its weights.

It holds no module alive.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, NamedTuple, cast

from greenprof._util import stacks
from greenprof.flops.torch_layers import Formula, formula_for
from greenprof.torch_utils import compat
from greenprof.torch_utils.tensors import learned_tensors

if TYPE_CHECKING:
    from torch.nn import Module


class ModuleInfo:
    """One module, or several that stand for one: its replicas, or helpers that are made anew for each call."""

    __slots__ = "children formula holders is_opaque is_settled module names parent step type weights".split()  # noqa: SIM905

    def __init__(self, module: Module) -> None:
        self.module = weakref.ref(module)
        self.type, self.is_opaque = _type_of(module)
        self.parent: ModuleInfo | None = None  # the first of its holders, as in `named_modules()`
        self.step = ""  # its name in that parent
        self.holders: dict[ModuleInfo, str] = {}
        self.children: dict[str, ModuleInfo] = {}
        self.names: list[str] = []  # of the variables that hold it, if it is a whole model
        self.read_settings(module)

    def read_settings(self, module: Module) -> None:
        """A lazy module knows its weights and its MAC formula only once it has run."""
        self.weights: dict[Hashable, int] = {}
        for owner in module.modules() if self.is_opaque else (module,):
            for key, tensor in learned_tensors(owner).items():
                self.weights[key] = tensor.numel()
        is_lazy = _traits_of(cast(type, type(module))).is_lazy and module.has_uninitialized_params()  # type: ignore[operator]
        self.is_settled = not is_lazy and not self.is_opaque  # which may hold lazy modules
        self.formula: Formula | int | None
        try:
            self.formula = formula_for(module) if self.is_settled else None
        except AttributeError:  # a subclass that lacks its parent's settings
            self.formula = None

    def root(self) -> ModuleInfo:
        return self if self.parent is None else self.parent.root()

    def path(self) -> str:
        """From its root."""
        return "" if self.parent is None else f"{self.parent.path()}.{self.step}".lstrip(".")

    def steps_from(self, ancestor: ModuleInfo) -> tuple[str, ...] | None:
        """The shortest path down from `ancestor`, or None if that does not hold this module."""
        if ancestor in self.holders:
            return (self.holders[ancestor],)
        paths: dict[ModuleInfo, tuple[str, ...]] = {self: ()}
        queue = [self]
        for member in queue:
            for holder, step in member.holders.items():
                if holder not in paths:
                    paths[holder] = (step, *paths[member])
                    queue.append(holder)
        return paths.get(ancestor)


class _Traits(NamedTuple):
    name: str
    is_scripted: bool
    is_lazy: bool


@functools.lru_cache(maxsize=256)
def _traits_of(kind: type) -> _Traits:
    torch = sys.modules["torch"]
    is_lazy = issubclass(kind, torch.nn.modules.lazy.LazyModuleMixin)
    return _Traits(kind.__name__, issubclass(kind, torch.jit.ScriptModule), is_lazy)


def _type_of(module: Module) -> tuple[str, bool]:
    """A label, and whether the calls inside the module are hidden from us."""
    name, is_scripted, _ = _traits_of(cast(type, type(module)))
    if name == "OptimizedModule":
        return f"{type(compat.uncompiled(module)).__name__} (compiled)", True
    if is_scripted:
        return f"{getattr(module, 'original_name', name)} (scripted)", True
    if compat.is_compiled_in_place(module):
        return f"{name} (compiled)", True
    return name, False


class ModuleTree:
    def __init__(self) -> None:
        self.members: list[ModuleInfo] = []  # in the order in which they were met
        self._by_id: dict[int, ModuleInfo] = {}
        self._stand_ins: dict[int, tuple[weakref.ref[Module], ModuleInfo]] = {}
        self._by_shared_part: dict[int, tuple[weakref.ref[object], ModuleInfo]] = {}
        self._helpers: dict[Hashable, dict[Hashable, ModuleInfo]] = {}  # by where they were called, then by likeness
        self._names_taken: set[str] = set()

    def find(self, module: Module) -> ModuleInfo | None:
        member = self._by_id.get(id(module))
        if member is not None and member.module() is module:
            return member
        reference, member = self._stand_ins.get(id(module), (None, None))
        if reference is not None and reference() is module:
            return member
        return self._original_of(module) if compat.is_replica(module) else None

    def add(self, module: Module, caller: ModuleInfo | None) -> ModuleInfo:
        """Place a module that is being called for the first time, together with the rest of its model."""
        place = (caller or stacks.call_site(), type(module).__qualname__)
        twin = self._helpers[place].get(_likeness_of(module)) if place in self._helpers else None
        # `nn.Softmax()(x)` makes a module for each call. They share a row, or the table would grow with the calls.
        if twin and twin.module() is None:
            return self._stand_in_for(twin, module)
        if caller and (outer := caller.module()) is not None:
            self._walk(outer, caller, again=set())  # it may have been attached after its model's first call
        if member := self.find(module):
            return member
        has_weights = any(map(learned_tensors, _visible_modules(module)))
        names = self._add_holder_in_scope(module) if has_weights or not caller else []
        if member := self.find(module):
            return member
        if twin and not names and not has_weights:
            return self._stand_in_for(twin, module)
        member = self._add_root(module, names)
        if caller or not names or not has_weights:
            self._helpers.setdefault(place, {})[_likeness_of(module)] = member
        return member

    def _add_holder_in_scope(self, module: Module) -> list[str]:
        """If the calling code has a model that holds this module, add that. Otherwise give the module's own names."""
        in_scope = stacks.named_in_scope(sys.modules["torch"].nn.Module)

        def names_of(wanted: Module) -> list[str]:
            names = (name for name, found in in_scope if found is wanted)
            return list(dict.fromkeys(name for name in names if name != "self" and not name.startswith("_")))

        others = {id(found): found for _, found in in_scope if found is not module}.values()
        selves = (found for name, found in in_scope if name == "self" and found is not module)
        holder = next((found for found in selves if _holds(found, module)), None)
        # A name that another module had before is a loop's variable, which says less than a path does.
        if holder is None and (self._names_taken.issuperset(names_of(module)) or compat.is_replica(module)):
            holders = [found for found in others if _holds(found, module)]
            holder = max(holders, key=lambda found: len(list(_visible_modules(found))), default=None)
        if holder is None:
            return names_of(module)
        if known := self.find(holder):
            self._walk(holder, known, again=set())
        else:
            self._add_root(holder, names_of(holder))
        return []

    def _add_root(self, module: Module, names: list[str]) -> ModuleInfo:
        root = self._new_member(module)
        root.names = names
        self._names_taken.update(names)
        self._walk(module, root)
        return root

    def _new_member(self, module: Module) -> ModuleInfo:
        member = self._by_id[id(module)] = ModuleInfo(module)
        self.members.append(member)
        if self._by_shared_part or compat.is_replica(module):
            self._expect_replicas_of(module, member)
        return member

    def _expect_replicas_of(self, module: Module, member: ModuleInfo) -> None:
        shared = compat.shared_with_replicas(module)
        self._by_shared_part[id(shared)] = (weakref.ref(shared), member)

    def _original_of(self, replica: Module) -> ModuleInfo | None:
        for known in () if self._by_shared_part else list(self._by_id.values()):  # few runs ever meet a replica
            if (module := known.module()) is not None:
                self._expect_replicas_of(module, known)
        shared = compat.shared_with_replicas(replica)
        reference, member = self._by_shared_part.get(id(shared), (None, None))
        return member if reference is not None and reference() is shared else None

    def _walk(self, module: Module, member: ModuleInfo, again: set[ModuleInfo] | None = None) -> None:
        """With `again`, it also looks inside the modules that it already knows, and notes them there."""
        for step, child in () if member.is_opaque else list(compat.children_of(module).items()):
            if child is None:
                continue
            is_familiar = id(child) in self._by_id or self._stand_ins or self._by_shared_part
            known = self.find(child) if is_familiar else None
            inside = member.children[step] = known or self._new_member(child)
            inside.holders.setdefault(member, step)
            if inside.parent is None and (not known or inside is not member.root()):
                inside.parent, inside.step = member, step  # a model that was called alone joins the one that holds it
            if not known and compat.children_of(child):
                self._walk(child, inside)
            elif known and again is not None and inside not in again:
                again.add(inside)
                self._walk(child, inside, again)

    def _stand_in_for(self, member: ModuleInfo, module: Module) -> ModuleInfo:
        key, stand_ins = id(module), self._stand_ins
        stand_ins[key] = (weakref.ref(module, lambda _: stand_ins.pop(key, None)), member)
        for step, child in compat.children_of(module).items():
            if child is not None and step in member.children and not self.find(child):
                self._stand_in_for(member.children[step], child)
        return member


def _visible_modules(holder: Module) -> Iterator[Module]:
    """Itself and its descendants, leaving out those inside compiled or scripted parts."""
    seen, queue = set(), [holder]
    while queue:
        module = queue.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield module
            if (children := compat.children_of(module)) and not _type_of(module)[1]:
                queue += [child for child in children.values() if child is not None]


def _holds(holder: Module, module: Module) -> bool:
    shared = compat.shared_with_replicas(module)
    if compat.is_replica(module) and not compat.is_replica(holder):
        return any(compat.shared_with_replicas(inside) is shared for inside in _visible_modules(holder))
    return any(inside is module for inside in _visible_modules(holder))


def _likeness_of(module: Module) -> Hashable:
    """Equal for modules that cost the same MACs."""
    return tuple(
        (type(inside).__qualname__, *(weight.shape for weight in learned_tensors(inside).values()))
        for inside in _visible_modules(module)
    )
