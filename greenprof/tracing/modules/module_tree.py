"""Keeps what is known of each module apart from its calls: its model, its path there, and its weights."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from greenprof._util import stacks
from greenprof.flops.torch_layers import Formula, formula_reader
from greenprof.torch_utils import compat
from greenprof.torch_utils.tensors import elements_of, learned_tensors, may_pack_weights

if TYPE_CHECKING:
    from torch.nn import Module


class ModuleClass:
    """The facts that all modules of one class share. It holds the class weakly, since one may hold its module."""

    def __init__(self, module: Module) -> None:
        kind = module.__class__
        self.reference, self.name = weakref.ref(type(module)), type(module).__name__
        self.hides_its_layers = _hides_its_layers(module)
        self.may_be_lazy = hasattr(kind, "has_uninitialized_params")
        self.may_pack_weights = may_pack_weights(kind)
        self.read_formula = formula_reader(kind)


class ModuleInfo:
    """The facts about one module. Its replicas share them, and so do copies that are made anew for each call."""

    __slots__ = """children formula is_compiled is_opaque is_settled module name parent parents type variables
    weights""".split()  # noqa: SIM905

    def __init__(self, module: Module, kind: ModuleClass) -> None:
        self.module = weakref.ref(module)
        self.type, self.is_compiled, self.is_opaque = kind.name, False, False
        if kind.hides_its_layers or compat.is_compiled_in_place(module):
            self.is_compiled, self.is_opaque = not _is_scripted(module), True
            name = type(compat.uncompiled(module)).__name__
            self.type = (
                f"{name} (compiled)" if self.is_compiled else f"{getattr(module, 'original_name', name)} (scripted)"
            )
        self.parent: ModuleInfo | None = None  # the first of its parents, as in `named_modules()`
        self.name = ""  # its name in that parent
        self.parents: dict[ModuleInfo, str] = {}
        self.children: dict[str, ModuleInfo] = {}
        self.variables: Sequence[str] = ()  # the names of those that hold it, if it is a whole model
        self.read_settings(module, kind)

    def read_settings(self, module: Module, kind: ModuleClass) -> None:
        """Reads the module's weights and its MAC formula. A lazy module knows them only once it has run."""
        self.weights: dict[Hashable, int] = {}
        for owner in module.modules() if self.is_opaque else (module,):
            if self.is_opaque or kind.may_pack_weights or compat.own_parameters(owner):
                for key, tensor in learned_tensors(owner).items():
                    self.weights[key] = elements_of(tensor)
        is_lazy = kind.may_be_lazy and module.has_uninitialized_params()  # type: ignore[operator]
        self.is_settled = not is_lazy and not self.is_opaque  # an opaque module may hold lazy ones
        self.formula: Formula | int | None = kind.read_formula(module) if self.is_settled else None

    def root(self) -> ModuleInfo:
        return self if self.parent is None else self.parent.root()

    def path(self) -> str:
        """Gives its dotted name in its model."""
        return "" if self.parent is None else f"{self.parent.path()}.{self.name}".lstrip(".")

    def path_from(self, ancestor: ModuleInfo) -> tuple[str, ...] | None:
        """Gives the shortest path down from `ancestor`, or None if that does not hold this module."""
        if ancestor in self.parents:
            return (self.parents[ancestor],)
        paths: dict[ModuleInfo, tuple[str, ...]] = {self: ()}
        queue = [self]
        for member in queue:
            for parent, name in member.parents.items():
                if parent not in paths:
                    paths[parent] = (name, *paths[member])
                    queue.append(parent)
        return paths.get(ancestor)


class ModuleTree:
    """The modules that a profile has met, arranged into models. It holds none of them alive."""

    def __init__(self) -> None:
        self.members: list[ModuleInfo] = []  # in the order in which they were met
        self._by_id: dict[int, ModuleInfo] = {}
        self._aliases: dict[int, tuple[weakref.ref[Module], ModuleInfo]] = {}
        self._by_shared_part: dict[int, tuple[weakref.ref[object], ModuleInfo]] = {}  # to know replicas
        self._temporaries: dict[Hashable, dict[Hashable, ModuleInfo]] = {}  # by calling place, then by signature
        self._variables_taken: set[str] = set()
        self._classes: dict[int, ModuleClass] = {}

    def find(self, module: Module) -> ModuleInfo | None:
        member = self._by_id.get(id(module))
        if member is not None and member.module() is module:
            return member
        reference, member = self._aliases.get(id(module), (None, None))
        if reference is not None and reference() is module:
            return member
        return self._original_of(module) if compat.is_replica(module) else None

    def add(self, module: Module, caller: ModuleInfo | None) -> ModuleInfo:
        """Places a module that is being called for the first time, together with the rest of its model."""
        place = (caller or stacks.call_site(), type(module).__qualname__)
        twin = self._temporaries[place].get(_signature_of(module)) if place in self._temporaries else None
        # `nn.Softmax()(x)` makes a module for each call. They share a row, or the table would grow with the calls.
        if twin and twin.module() is None:
            return self._add_alias(twin, module)
        if caller and (outer := caller.module()) is not None:
            self._walk(outer, caller, again=set())  # it may have been attached after its model's first call
        if member := self.find(module):
            return member
        has_weights = any(map(learned_tensors, _visible_modules(module)))
        variables = self._add_model_in_scope(module) if has_weights or not caller else []
        if member := self.find(module):
            return member
        if twin and not variables and not has_weights:
            return self._add_alias(twin, module)
        member = self._add_root(module, variables)
        if caller or not variables or not has_weights:
            self._temporaries.setdefault(place, {})[_signature_of(module)] = member
        return member

    def _add_model_in_scope(self, module: Module) -> list[str]:
        """Adds a model of the calling code that holds this module, or else gives the module's own variables."""
        in_scope = stacks.named_in_scope(sys.modules["torch"].nn.Module)
        variables = stacks.names_of(module, in_scope)
        others = {id(found): found for _, found in in_scope if found is not module}.values()
        selves = (found for name, found in in_scope if name == "self" and found is not module)
        model = next((found for found in selves if _holds(found, module)), None)
        # A name that another module had before is a loop's variable, which says less than a path does.
        if model is None and (self._variables_taken.issuperset(variables) or compat.is_replica(module)):
            models = [found for found in others if _holds(found, module)]
            model = max(models, key=lambda found: len(list(_visible_modules(found))), default=None)
        if model is None:
            return variables
        if known := self.find(model):
            self._walk(model, known, again=set())
        else:
            self._add_root(model, stacks.names_of(model, in_scope))
        return []

    def _add_root(self, module: Module, variables: list[str]) -> ModuleInfo:
        root = self._new_member(module)
        root.variables = variables
        self._variables_taken.update(variables)
        self._walk(module, root)
        return root

    def _new_member(self, module: Module) -> ModuleInfo:
        kind = self._classes.get(id(type(module)))
        if kind is None or kind.reference() is not type(module):
            kind = self._classes[id(type(module))] = ModuleClass(module)
        member = self._by_id[id(module)] = ModuleInfo(module, kind)
        self.members.append(member)
        if self._by_shared_part or compat.is_replica(module):
            self._expect_replicas_of(module, member)
        return member

    def _expect_replicas_of(self, module: Module, member: ModuleInfo) -> None:
        shared = compat.shared_with_replicas(module)
        self._by_shared_part[id(shared)] = (weakref.ref(shared), member)

    def _original_of(self, replica: Module) -> ModuleInfo | None:
        """Finds the module that `DataParallel` made this replica from."""
        for known in () if self._by_shared_part else list(self._by_id.values()):  # few runs ever meet a replica
            if (module := known.module()) is not None:
                self._expect_replicas_of(module, known)
        shared = compat.shared_with_replicas(replica)
        reference, member = self._by_shared_part.get(id(shared), (None, None))
        return member if reference is not None and reference() is shared else None

    def _walk(self, module: Module, member: ModuleInfo, again: set[ModuleInfo] | None = None) -> None:
        """Adds a module's descendants. With `again`, it also looks inside known ones, and notes them there."""
        for name, child in () if member.is_opaque else list(compat.children_of(module).items()):
            if child is None:
                continue
            is_familiar = id(child) in self._by_id or self._aliases or self._by_shared_part
            known = self.find(child) if is_familiar else None
            inside = member.children[name] = known or self._new_member(child)
            inside.parents.setdefault(member, name)
            if inside.parent is None and (not known or inside is not member.root()):
                inside.parent, inside.name = member, name  # a model that was called alone joins the one that holds it
            if not known and compat.children_of(child):
                self._walk(child, inside)
            elif known and again is not None and inside not in again:
                again.add(inside)
                self._walk(child, inside, again)

    def _add_alias(self, member: ModuleInfo, module: Module) -> ModuleInfo:
        """Lets a new module and its children share the rows of an equal one that came before."""
        key, aliases = id(module), self._aliases
        aliases[key] = (weakref.ref(module, lambda _: aliases.pop(key, None)), member)
        for name, child in compat.children_of(module).items():
            if child is not None and name in member.children and not self.find(child):
                self._add_alias(member.children[name], child)
        return member


def _is_scripted(module: Module) -> bool:
    return isinstance(module, sys.modules["torch"].jit.ScriptModule)


def _hides_its_layers(module: Module) -> bool:
    """Says whether a module is of a class for compiled or scripted code, which hides the calls inside it from us."""
    return type(module).__name__ == "OptimizedModule" or _is_scripted(module)


def _visible_modules(root: Module) -> Iterator[Module]:
    """Gives a module and its descendants, leaving out those inside compiled or scripted parts."""
    seen, queue = set(), [root]
    while queue:
        module = queue.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield module
            if (children := compat.children_of(module)) and not (
                _hides_its_layers(module) or compat.is_compiled_in_place(module)
            ):
                queue += [child for child in children.values() if child is not None]


def _holds(model: Module, module: Module) -> bool:
    """Says whether the model contains the module, or the one that the module is a replica of."""
    shared = compat.shared_with_replicas(module)
    if compat.is_replica(module) and not compat.is_replica(model):
        return any(compat.shared_with_replicas(inside) is shared for inside in _visible_modules(model))
    return any(inside is module for inside in _visible_modules(model))


def _signature_of(module: Module) -> Hashable:
    """Gives a key that is equal for modules of the same types and weight shapes, which cost the same MACs."""
    return tuple(
        (type(inside).__qualname__, *(weight.shape for weight in learned_tensors(inside).values()))
        for inside in _visible_modules(module)
    )
