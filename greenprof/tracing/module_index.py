"""Gives each module a record and a place: its model, and its path there. It holds no module alive."""

import functools
import sys
import weakref
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from greenprof.costs.torch_layers import Formula, formula_for
from greenprof.results.frames import PlainRow as Row
from greenprof.tracing import scope
from greenprof.tracing.tensors import learned_tensors


class Model:
    def __init__(self, names: list[str], type_name: str) -> None:
        self.names = names
        self.type_name = type_name


class Layer:
    """The sums for one module."""

    # With this many attributes, Python reads them more slowly from a dict.
    __slots__ = """module type is_opaque model parent step weights callees is_recursive calls total_s self_s ended_at
    first_calls first_total_s first_self_s first_macs output_bytes output_shape device backward_s saved_bytes
    allocated_growth_bytes row root_calls untraced_calls root_s untraced_s trace_at training requires_grad
    macs macs_per_output formula is_settled""".split()  # noqa: SIM905

    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module)
        self.type, self.is_opaque = _type_of(module)
        self.model: Model | None = None
        self.parent: Layer | None = None
        self.step = ""  # its name in its parent
        self.weights: dict[Any, int] = {}
        self.callees: set[Layer] = set()
        self.is_recursive = False
        self.calls = 0
        self.total_s = self.self_s = self.ended_at = 0.0
        # The part of each sum that fell in a model's first call. That call warms up, so it is never scaled up.
        self.first_calls = self.first_macs = 0
        self.first_total_s = self.first_self_s = 0.0
        self.output_bytes = -1
        self.output_shape: tuple[int, ...] | None = None
        self.device: Any = "cpu"
        self.backward_s: float | None = None
        self.saved_bytes: int | None = None
        self.allocated_growth_bytes: int | None = None
        self.row: Row | None = None
        # As an outermost call: those that were traced, those that were only timed, and when to trace the next.
        # `root_s` leaves out the first.
        self.root_calls = self.untraced_calls = 0
        self.root_s = self.untraced_s = 0.0
        self.trace_at = 0.0
        self.training: bool | None = None
        self.requires_grad: bool | None = None
        # The sum of MACs is None without a formula. A formula that is a number gives them per output element.
        self.macs: int | None = None
        self.macs_per_output = 0
        self.formula: Formula | None = None
        self.is_settled = False

    def read_settings(self, module: Any) -> None:
        """Its weights and its formula. A lazy module knows neither until it has run."""
        self.count_weights(module)
        if _traits_of(module.__class__).is_lazy and module.has_uninitialized_params():
            return
        try:
            formula = None if self.is_opaque else formula_for(module)
        except AttributeError:  # a subclass that lacks its parent's settings
            formula = None
        self.macs = None if formula is None else 0
        self.macs_per_output, self.formula = (formula, None) if isinstance(formula, int) else (0, formula)
        self.is_settled = not self.is_opaque  # which may hold lazy modules

    def count_weights(self, module: Any) -> None:
        weights = {}
        for owner in module.modules() if self.is_opaque else (module,):
            for key, tensor in learned_tensors(owner).items():
                weights[key] = tensor.numel()
        self.weights = weights

    def add_time(self, elapsed_s: float, caller: "Layer | None", is_reentry: bool, is_first: bool) -> None:
        self.self_s += elapsed_s
        self.total_s += 0.0 if is_reentry else elapsed_s
        if caller:
            caller.self_s -= elapsed_s
        if is_first:
            self.first_self_s += elapsed_s
            self.first_total_s += 0.0 if is_reentry else elapsed_s
            if caller:
                caller.first_self_s -= elapsed_s

    def add_macs(self, args: tuple[Any, ...], kwargs: Any, output: Any) -> None:
        try:
            if self.macs is not None and self.formula:
                self.macs += self.formula(args, kwargs)
            elif self.macs is not None and self.macs_per_output:
                self.macs += self.macs_per_output * output.numel()
        except (AttributeError, LookupError, RuntimeError):  # ragged inputs, or a hook that changed the output
            self.macs, self.macs_per_output, self.formula = None, 0, None

    def root(self) -> "Layer":
        return self if self.parent is None else self.parent.root()


class _Traits(NamedTuple):
    name: str
    is_scripted: bool
    is_lazy: bool


@functools.lru_cache(maxsize=256)
def _traits_of(kind: type) -> _Traits:
    torch = sys.modules["torch"]
    is_lazy = issubclass(kind, torch.nn.modules.lazy.LazyModuleMixin)
    return _Traits(kind.__name__, issubclass(kind, torch.jit.ScriptModule), is_lazy)


def _type_of(module: Any) -> tuple[str, bool]:
    """A label, and whether what happens inside is hidden from hooks."""
    name, is_scripted, _ = _traits_of(module.__class__)
    if name == "OptimizedModule":
        return f"{type(module._orig_mod).__name__} (compiled)", True
    if is_scripted:
        return f"{getattr(module, 'original_name', name)} (scripted)", True
    if getattr(module, "_compiled_call_impl", None) is not None:
        return f"{name} (compiled)", True
    return name, False


class ModuleIndex:
    def __init__(self) -> None:
        self.by_id: dict[int, Layer] = {}
        self.layers: list[Layer] = []
        self._throwaways: dict[Any, tuple[Layer, int]] = {}
        self._members: dict[int, tuple[Any, set[int]]] = {}
        self._names_taken: set[str] = set()

    def find(self, module: Any) -> Layer | None:
        layer = self.by_id.get(id(module))
        return layer if layer is not None and layer.module() is module else None

    def add(self, module: Any, caller: Layer | None) -> Layer:
        """Place a module that is being called for the first time, together with the rest of its model."""
        outer = caller.module() if caller else None
        if caller and outer is not None and any(child is module for child in outer._modules.values()):
            self._walk(outer, caller)  # it was attached after its model's first call
        elif any(True for _ in module.children()) or learned_tensors(module):
            self._add_model(module)
        else:
            self._add_stateless(module, caller)
        return self.find(module) or self._add_root(module, [])

    def _add_stateless(self, module: Any, caller: Layer | None) -> None:
        """`nn.Softmax()(x)` makes a module per call. They share a row, or memory would grow with calls."""
        key = (caller or scope.call_site(), type(module))
        layer, last_id = self._throwaways.get(key, (None, 0))
        if layer is not None and (caller or layer.module() is None):
            if self.by_id.get(last_id) is layer:
                del self.by_id[last_id]
            layer.module = weakref.ref(module)
            self.by_id[id(module)] = layer
        elif caller:
            layer = self._new_layer(module)
            layer.parent, layer.step = caller, f"<{layer.type}>"
        else:
            self._add_model(module)
            if (layer := self.find(module)) is None or layer.parent is not None:
                return
        self._throwaways[key] = (layer, id(module))

    def _add_model(self, module: Any) -> None:
        in_scope = scope.modules_in_scope(sys.modules["torch"].nn.Module)

        def names_of(wanted: Any) -> list[str]:
            names = (name for name, found in in_scope if found is wanted)
            return list(dict.fromkeys(name for name in names if name != "self" and not name.startswith("_")))

        root = next((m for name, m in in_scope if name == "self" and self._contains(m, module)), None)
        # A name that another module had before is a loop's variable, which says less than a path does.
        if root is None and self._names_taken.issuperset(names_of(module)):
            holders = [m for _, m in in_scope if m is not module and self._contains(m, module)]
            root = max(holders, key=lambda holder: len(self._members[id(holder)][1]), default=None)
        root = module if root is None else root
        if (known := self.find(root)) is not None:
            self._walk(root, known)
        else:
            self._add_root(root, names_of(root))

    def _contains(self, holder: Any, module: Any) -> bool:
        reference, members = self._members.get(id(holder), (None, set()))
        if reference is None or reference() is not holder:
            if "_modules" not in vars(holder):  # its constructor has only just begun
                return False
            members = {id(member) for member in _visible_modules(holder)}
            self._members[id(holder)] = (weakref.ref(holder), members)
        return id(module) in members

    def _add_root(self, module: Any, names: list[str]) -> Layer:
        root = self._new_layer(module)
        root.model = Model(names, root.type)
        self._names_taken.update(names)
        self._walk(module, root)
        return root

    def _new_layer(self, module: Any) -> Layer:
        layer = self.by_id[id(module)] = Layer(module)
        self.layers.append(layer)
        layer.read_settings(module)
        return layer

    def _walk(self, module: Any, layer: Layer) -> None:
        """In the order of `named_modules()`: a module under two parents keeps its first path."""
        for step, child in () if layer.is_opaque else list(module._modules.items()):
            if child is None:
                continue
            known = self.find(child)
            if known is None or (known.parent is None and known is not layer.root()):
                known = known or self._new_layer(child)  # a model called alone joins the one that holds it
                known.parent, known.step, known.model = layer, step, None
                self._walk(child, known)

    def rows(self) -> list[Row]:
        """A row per module called, each model in the order of its tree."""
        children: dict[Layer | None, list[Layer]] = defaultdict(list)
        for layer in self.layers:
            children[layer.parent].append(layer)
        tables = [(root, _rows_of(root, children)) for root in children[None]]
        tables = [(root, rows) for root, rows in tables if rows]
        names = _distinct_names([root.model for root, _ in tables if root.model])
        for name, (_, rows) in zip(names, tables, strict=True):
            for row in rows:
                row["model"] = name
        return [row for _, rows in tables for row in rows]


def _visible_modules(holder: Any) -> list[Any]:
    """Itself and its descendants, leaving out those inside compiled or scripted parts."""
    found, queue = {}, [holder]
    while queue:
        module = queue.pop()
        if id(module) not in found:
            found[id(module)] = module
            queue += [] if _type_of(module)[1] else module.children()
    return list(found.values())


def _rows_of(root: Layer, children: dict[Layer | None, list[Layer]]) -> list[Row]:
    rows: list[Row] = []
    counted: set[Any] = set()

    def visit(layer: Layer, path: str, depth: int, owner: Row | None) -> dict[Any, int]:
        if layer.calls:
            owner = layer.row = {
                "layer": path,
                "type": layer.type,
                "depth": depth,
                "calls": layer.calls,
                "total_s": layer.total_s,
                "self_s": max(0.0, layer.self_s),
                "backward_s": layer.backward_s,
                "saved_bytes": layer.saved_bytes,
                "allocated_growth_bytes": layer.allocated_growth_bytes,
                "params": 0,
                "output_shape": None if layer.output_shape is None else tuple(layer.output_shape),
                "output_bytes": None if layer.output_bytes < 0 else layer.output_bytes,
                "macs": None if layer.output_bytes < 0 else layer.macs,
                "flops_per_s": 2 * layer.macs / layer.self_s if layer.macs and layer.self_s > 0 else None,
                "device": str(layer.device),
                "training": layer.training,
                "requires_grad": layer.requires_grad,
            }
            rows.append(owner)
        if layer.weights and owner is not None:  # weights of a module that is never called are used by an ancestor
            for key, size in layer.weights.items():
                owner["params"] += 0 if key in counted else size
                counted.add(key)
        weights = layer.weights.copy() if layer in children else layer.weights
        for child in children.get(layer, ()):
            weights |= visit(child, f"{path}.{child.step}" if path else child.step, depth + 1, owner)
        if layer.calls and owner is not None:
            owner["total_params"] = sum(weights.values())
        return weights

    visit(root, "", 0, None)
    return rows


def _distinct_names(models: list[Model]) -> list[str]:
    claims = Counter(name for model in models for name in model.names)
    uses: Counter[str] = Counter()
    names = []
    for model in models:
        name = min(model.names, key=claims.__getitem__, default=model.type_name)
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name} #{uses[name]}")
    return names
