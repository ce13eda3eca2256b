"""Writes code that applies a recipe without greenprof.

That code is a function of `model` and `inputs`, which changes neither. It gives the winner, which is called as the
model is. Where it needs an example, it keeps that in the variable `batch`, in the form in which the user gave it.
"""

import keyword
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from greenprof.runtimes import ort_sessions
from greenprof.runtimes.recipes.protocol import ORIGINAL, Example, RecipeStep
from greenprof.static.input_shapes import by_name, is_shape
from greenprof.torch_utils import nested

_DTYPES = {"fp32": "torch.float32", "bf16": "torch.bfloat16", "fp16": "torch.float16"}

_ON_TORCH = {
    ORIGINAL: "",
    **{name: f"fast = fast.to({dtype})" for name, dtype in _DTYPES.items()},
    "channels_last": "fast = fast.to(memory_format=torch.channels_last)",
    "int8": """
        if torch.backends.quantized.engine == "none":  # as on Apple silicon
            torch.backends.quantized.engine = "qnnpack"
        kinds = {torch.nn.Linear, torch.nn.LSTM, torch.nn.GRU}
        fast = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(fast), kinds, inplace=True)[0]""",
    "torchao_int8": """
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
        quantize_(fast, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))""",
    "prune": """
        from torch.nn.utils import prune
        for layer in fast.modules():
            if isinstance(layer, (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)):
                prune.remove(prune.l1_unstructured(layer, "weight", VALUE), "weight")""",
    "compile": "fast = torch.compile(fast)",
    "threads": "torch.set_num_threads(VALUE)",
}
_COMPILE_FORWARD = "fast.forward = torch.compile(fast.forward)"
_CAST = """
    def cast(given):
        if isinstance(given, dict):
            return {name: cast(one) for name, one in given.items()}
        if type(given) in (tuple, list):
            return type(given)(map(cast, given))
        return given.to(DTYPE) if torch.is_tensor(given) and given.is_floating_point() else given"""
_QUANTISE = """
    import pathlib
    import tempfile
    import onnx
    from onnxruntime import quantization
    path = pathlib.Path(tempfile.mkdtemp(), "int8.onnx")
    settings = {"per_channel": True, "reduce_range": True}"""
_DYNAMIC = 'quantization.quantize_dynamic(graph, path, ["MatMul", "Gemm", "Gather", "LSTM"], **settings)'
_STATIC = """
    class Reader(quantization.CalibrationDataReader):
        batches = iter([feeds_for(one) for one in BATCHES])

        def get_next(self):
            return next(self.batches, None)

    kinds = None if any(node.op_type == "Conv" for node in graph.graph.node) else ["MatMul", "Gemm"]
    quantization.quantize_static(
        graph, path, Reader(), op_types_to_quantize=kinds, activation_type=quantization.QuantType.QUInt8, **settings
    )"""


Steps = Sequence[RecipeStep]
Leaf = Callable[[str, Any, nested.Path], str]  # a tensor's source, from its plain source, its value and its path


class Given(NamedTuple):
    """What the variable `inputs` of the printed code holds."""

    example: Example
    calibrated_on: int | None  # how many of its examples, if it is a list of several

    def first(self) -> str:
        return "inputs" if self.calibrated_on is None else "inputs[0]"

    def for_calibration(self) -> str:
        return "[inputs]" if self.calibrated_on is None else f"inputs[:{self.calibrated_on}]"


def pasted(body: str, model: str, inputs: str, winner: str = "fast") -> str:
    """Puts the code into its function, and calls that with the caller's own expressions."""
    parameters, arguments = ("model, inputs", f"{model}, {inputs}") if "batch = " in body else ("model", model)
    function = f"def build_fast({parameters}):\n{textwrap.indent(body, '    ')}"
    return f"{function}\n\n{winner} = build_fast({arguments})\n"


def for_module(recipe: Steps, device: str) -> str:
    """Writes the code for a recipe that leaves a torch module a torch module."""
    steps = _changed_copy(recipe, device, "model")
    if (dtype := _dtype_after(recipe)) is None:
        return _lines([*steps, "return fast"])
    hook = "fast.register_forward_pre_hook(lambda _, *given: cast(given), with_kwargs=True)"
    return _lines([*steps, _CAST.replace("DTYPE", dtype), "\n" + hook, "return fast"])


def for_generation(recipe: Steps, device: str, *, has_settings: bool) -> str:
    """Writes the code for a `generate`, which is a method or a partial of one."""
    steps = _changed_copy(recipe, device, "model.func.__self__" if has_settings else "model.__self__")
    steps = [_COMPILE_FORWARD if line == _ON_TORCH["compile"] else line for line in steps]
    settings = "model.keywords | kwargs" if has_settings else "kwargs"
    if dtype := _dtype_after(recipe):
        steps, call = [*steps, _CAST.replace("DTYPE", dtype)], f"*cast(args), **cast({settings})"
    else:
        call = f"*args, **{settings}"
    return _lines([*steps, f"\nreturn lambda *args, **kwargs: fast.generate({call})"])


def for_export(before: Steps, after: Steps, given: Given, device: str, output: Any, *, has_open_axes: bool) -> str:
    """Writes the code that changes a module by the steps `before`, exports it, and applies the steps `after`."""
    sources, dtype = _tensor_sources(given.example), _dtype_after(before)
    example = _arguments(given.example, lambda source, *_: source)

    def variable(_: str, tensor: Any, path: nested.Path) -> str:
        return _cast(_name_of(path), tensor, dtype)

    results = {
        _name_of(path, "output"): _reached_by("output", output, path)
        + ".float()" * bool(dtype and tensor.is_floating_point())
        for path, tensor in nested.leaves_with_paths(output, nested.is_tensor)
    }
    results = {f"{name}_output" if name in sources else name: source for name, source in results.items()}
    tensors = ", ".join(f'"{name}": {source}' for name, source in sources.items())
    axes = "dict.fromkeys(range(min(one.dim(), 1 if one.is_floating_point() else 2)), torch.export.Dim.AUTO)"
    batch = f"copy.deepcopy({given.first()})"
    if any(tensor.grad_fn for tensor in nested.tensors_in(given.example)):  # `deepcopy` refuses these
        batch = f"pickle.loads(pickle.dumps({given.first()}))"
    export = f"""
        class Exportable(torch.nn.Module):  # ONNX takes and gives only tensors
            def __init__(self, model):
                super().__init__()
                self.model = model

            def forward(self, {", ".join(sources)}):
                output = self.model({_arguments(given.example, variable)})
                return {", ".join(results.values())}

        def tensors_in(*args, **kwargs):
            return {{{tensors}}}

        def arrays_in(*args, **kwargs):
            return {{name: one.detach().cpu().numpy() for name, one in tensors_in(*args, **kwargs).items()}}

        def feeds_for(batch):
            return arrays_in({example})

        batch = {batch}
        tensors = tuple(tensors_in({example}).values())
        axes = {f"tuple({axes} for one in tensors)" if has_open_axes else "None  # it exports only with fixed shapes"}
        names = {{"input_names": {list(sources)}, "output_names": {list(results)}}}
        program = torch.onnx.export(Exportable(fast).eval(), tensors, dynamo=True, dynamic_shapes=axes, **names)
        graph = program.model_proto
        del graph.graph.value_info[:]"""
    call = f"""
        def run(*args, **kwargs):
            wanted = {{one.name for one in session.get_inputs()}}
            feeds = {{name: one for name, one in arrays_in(*args, **kwargs).items() if name in wanted}}
            results = map(torch.from_numpy, session.run(None, feeds))
            return {_rebuilt(output)}

        return run"""
    return _lines(
        [
            "import pickle" * ("pickle" in batch),
            *_changed_copy(before, device, "model"),
            export,
            *_session(after, given, device),
            call,
        ]
    )


def for_onnx(recipe: Steps, given: Given, device: str, *, is_session: bool) -> str:
    """Writes the code for an ONNX model, whose `model` is a path or a session."""
    source = "model._model_path or io.BytesIO(model._model_bytes)" if is_session else "model"
    start = f"""
        import numpy as np
        import onnx

        def feeds_for(batch):
            return {_feeds(given.example)}

        batch = {given.first()}"""
    calibrates = any(step.name == "static_int8" for step in recipe)
    opening = ["import io" * is_session, start if calibrates else "import onnx", f"graph = onnx.load({source})"]
    return _lines([*opening, *_session(recipe, given, device), "return session"])


def _changed_copy(recipe: Steps, device: str, model: str) -> list[str]:
    """Writes the lines that copy the model to the variable `fast`, and apply the steps to it."""
    move = "" if device == "cpu" else f'.to("{device}")'
    start = f"import copy\nimport torch\n\nfast = copy.deepcopy({model}){move}.eval()"
    return [start, *(_ON_TORCH[name].replace("VALUE", str(value)) for name, value in recipe)]


def _rebuilt(output: Any) -> str:
    """Writes the expression that puts the next of `results` in the place of each of an output's tensors."""
    if nested.is_tensor(output) or next(nested.tensors_in(output), None) is None:
        return "next(results)" if nested.is_tensor(output) else "None"
    if isinstance(output, tuple | list):
        items = ", ".join(map(_rebuilt, output))
        return f"[{items}]" if isinstance(output, list) else f"({items},)"
    fields = output if isinstance(output, Mapping) else vars(output)
    entries = "{" + ", ".join(f"{_literal(key)}: {_rebuilt(item)}" for key, item in fields.items()) + "}"
    module = type(output).__module__
    if module.startswith("transformers."):
        return f'__import__("sys").modules["{module}"].{type(output).__name__}(**{entries})'
    return entries if isinstance(output, Mapping) else f'__import__("types").SimpleNamespace(**{entries})'


def _cast(source: str, tensor: Any, dtype: str | None) -> str:
    return f"{source}.to({dtype})" if dtype and tensor.is_floating_point() else source


def _dtype_after(recipe: Steps) -> str | None:
    return next((_DTYPES[step.name] for step in reversed(recipe) if step.name in _DTYPES), None)


def _session(recipe: Steps, given: Given, device: str) -> list[str]:
    """Writes the lines that apply the steps to the ONNX model in the variable `graph`, and run it."""
    lines = []
    for step in recipe:
        if step.name in ("int8", "static_int8"):
            quantise = _DYNAMIC if step.name == "int8" else _STATIC.replace("BATCHES", given.for_calibration())
            lines += [_QUANTISE, quantise, "graph = onnx.load(path)"]
    threads = next((int(step.value) for step in reversed(recipe) if step.name == "threads"), None)
    provider = ort_sessions.PROVIDERS.get(device.partition(":")[0], ort_sessions.PROVIDERS["cpu"])
    return [
        *lines,
        "\nimport onnxruntime\noptions = onnxruntime.SessionOptions()",
        f"options.intra_op_num_threads = {threads}" if threads else "",
        f'session = onnxruntime.InferenceSession(graph.SerializeToString(), options, ["{provider}"])',
    ]


def _lines(pieces: Sequence[str]) -> str:
    """Joins pieces of code. One that starts on a new line is dedented, and is a paragraph of its own."""
    return "\n".join(textwrap.dedent(one) if one.startswith("\n") else one for one in pieces if one).strip() + "\n"


def _arguments(example: Example, leaf: Leaf) -> str:
    """Writes what goes between the brackets of a call of a torch module. `leaf` writes each tensor."""
    given, (args, kwargs) = example
    is_keywords, is_positional = isinstance(given, Mapping), type(given) is tuple and not is_shape(given)
    origins = [(f"batch[{n}]", given[n]) if is_positional else ("batch", given) for n in range(len(args))]
    parts = [_source(value, *origins[n], (n,), leaf) for n, value in enumerate(args)]
    named = {
        name: _source(value, f"batch[{_literal(name)}]", given[name], (name,), leaf) for name, value in kwargs.items()
    }
    if is_keywords and all(source == f"batch[{_literal(name)}]" for name, source in named.items()):
        return "**batch"
    if is_positional and parts == [origin for origin, _ in origins]:
        return "*batch"
    keywords = (
        f"{name}={source}" if _is_a_name(name) else f"**{{{name!r}: {source}}}" for name, source in named.items()
    )
    return ", ".join([*parts, *keywords])


def _tensor_sources(example: Example) -> dict[str, str]:
    """Gives each tensor's place in `args` and `kwargs`, under a name that suits a variable and an ONNX input."""
    sources: dict[str, str] = {}
    args, kwargs = example.arguments

    def note(source: str, _: object, path: nested.Path) -> str:
        root, value = ("args", args) if isinstance(path[0], int) else ("kwargs", kwargs)
        sources[_name_of(path)] = _reached_by(root, value, path)
        return source

    _arguments(example, note)
    return sources


def _name_of(path: nested.Path, fallback: str = "input") -> str:
    name = "".join(letter if letter.isalnum() else "_" for letter in "_".join(map(str, path)))
    return name if _is_a_name(name) and name != "self" else f"{fallback}_{name or 0}"


def _feeds(example: Example) -> str:
    """Writes the dict of arrays that a session takes."""
    given = example.given
    values = by_name(given, list(example.arguments.kwargs))
    is_one = not isinstance(given, Mapping | tuple | list) or is_shape(given)
    entries = []
    for number, (name, array) in enumerate(example.arguments.kwargs.items()):
        origin = "batch" if is_one else f"batch[{_literal(name) if isinstance(given, Mapping) else number}]"
        value, dtype = values.get(name), _literal(str(getattr(array, "dtype", "")))
        if value is None or is_shape(value):
            source = f"np.full({array.shape}, {array.flat[0] if array.size else 0}, {dtype})"
            if "float" in dtype and array.ndim:
                source = f"np.random.standard_normal({array.shape}).astype({dtype})"
        elif not nested.is_array(array):
            source = origin
        else:
            source = f"np.asarray({origin}{'.detach().cpu()' * nested.is_tensor(value)}, {dtype})"
        entries.append(f"{_literal(name)}: {source}")
    return "{" + ", ".join(entries) + "}"


def _reached_by(root: str, value: Any, path: nested.Path) -> str:
    """Writes the expression that reaches the item at `path` from the variable `root`."""
    for step in path:
        is_attribute = isinstance(step, str) and not isinstance(value, Mapping)
        root += f".{step}" if is_attribute else f"[{_literal(step)}]"
        value = getattr(value, str(step)) if is_attribute else value[step]
    return root


def _source(value: Any, origin: str, given: Any, path: nested.Path, leaf: Leaf) -> str:
    """Writes one argument. `origin` is the expression for what the user gave, which is kept where nothing differs."""
    if nested.is_tensor(value):
        return leaf(_tensor(value, origin, given), value, path)
    if next(nested.tensors_in(value), None) is None:
        return origin
    if isinstance(value, Mapping):
        inner = {
            key: _source(value[key], f"{origin}[{_literal(key)}]", given[key], (*path, key), leaf) for key in value
        }
        is_same = all(source == f"{origin}[{_literal(key)}]" for key, source in inner.items())
        return (
            origin if is_same else "{" + ", ".join(f"{_literal(key)}: {source}" for key, source in inner.items()) + "}"
        )
    if isinstance(value, tuple | list):
        items = [_source(item, f"{origin}[{n}]", given[n], (*path, n), leaf) for n, item in enumerate(value)]
        if items == [f"{origin}[{n}]" for n in range(len(items))]:
            return origin
        listed = f"[{', '.join(items)}]"
        return f"type({origin})(*{listed})" if hasattr(value, "_fields") else f"type({origin})({listed})"
    fields = {name: item for name, item in vars(value).items() if next(nested.tensors_in(item), None) is not None}
    inner = {
        name: _source(item, f"{origin}.{name}", getattr(given, name), (*path, name), leaf)
        for name, item in fields.items()
    }
    changes = ", ".join(f"{name}={source}" for name, source in inner.items() if source != f"{origin}.{name}")
    return f"__import__('dataclasses').replace({origin}, {changes})" if changes else origin


def _tensor(tensor: Any, origin: str, given: object) -> str:
    """Writes the expression that turns what the user gave, which may be a shape or an array, into this tensor."""
    device = "" if tensor.device.type == "cpu" else f", device={_literal(str(tensor.device))}"
    if is_shape(given):
        options = f"dtype={tensor.dtype}{device}"
        if tensor.is_floating_point():
            return f"torch.randn({origin}, {options})"
        return f"torch.full({origin}, {int(tensor.flatten()[0]) if tensor.numel() else 0}, {options})"
    if nested.is_tensor(given):
        return origin if given.device == tensor.device else f"{origin}.to({_literal(str(tensor.device))})"
    return f"torch.as_tensor({origin}{device})"


def _literal(value: object) -> str:
    """Writes a value as `repr` does, but plain text in double quotes."""
    is_plain = isinstance(value, str) and value.isprintable() and not set(value) & {'"', "\\"}
    return f'"{value}"' if is_plain else repr(value)


def _is_a_name(text: object) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)
