"""The user's inputs as Python source, for the code that does a recipe without greenprof.

That code has one example in the variable `batch`, in the form in which the user gave it.
"""

import keyword
from collections.abc import Callable, Mapping
from typing import Any

from greenprof.runtimes.recipes.protocol_protocol import Example
from greenprof.static.input_shapes import by_name, is_shape
from greenprof.torch_utils import nested

Leaf = Callable[[str, Any, nested.Path], str]  # a tensor's source, from its plain source, its value and its path


def arguments(example: Example, leaf: Leaf = lambda source, *_: source) -> str:
    """What goes between the brackets of a call of a torch module."""
    given, (args, kwargs) = example
    is_keywords, is_positional = isinstance(given, Mapping), type(given) is tuple and not is_shape(given)
    origins = [(f"batch[{n}]", given[n]) if is_positional else ("batch", given) for n in range(len(args))]
    parts = [_source(value, *origins[n], (n,), leaf) for n, value in enumerate(args)]
    named = {
        name: _source(value, f"batch[{_text(name)}]", given[name], (name,), leaf) for name, value in kwargs.items()
    }
    if is_keywords and all(source == f"batch[{_text(name)}]" for name, source in named.items()):
        return "**batch"
    if is_positional and parts == [origin for origin, _ in origins]:
        return "*batch"
    keywords = (
        f"{name}={source}" if _is_a_name(name) else f"**{{{name!r}: {source}}}" for name, source in named.items()
    )
    return ", ".join([*parts, *keywords])


def tensor_sources(example: Example) -> dict[str, str]:
    """The source of each tensor, under a name that suits a variable and an ONNX input."""
    sources: dict[str, str] = {}

    def note(source: str, _: object, path: nested.Path) -> str:
        sources[name_of(path)] = source
        return source

    arguments(example, note)
    return sources


def name_of(path: nested.Path, fallback: str = "input") -> str:
    name = "".join(letter if letter.isalnum() else "_" for letter in "_".join(map(str, path)))
    return name if _is_a_name(name) and name != "self" else f"{fallback}_{name or 0}"


def feeds(example: Example) -> str:
    """A dict of arrays for a session."""
    given = example.given
    values = by_name(given, list(example.arguments.kwargs))
    is_one = not isinstance(given, Mapping | tuple | list) or is_shape(given)
    entries = []
    for number, (name, array) in enumerate(example.arguments.kwargs.items()):
        origin = "batch" if is_one else f"batch[{_text(name) if isinstance(given, Mapping) else number}]"
        value, dtype = values.get(name), _text(str(getattr(array, "dtype", "")))
        if value is None or is_shape(value):
            made = f"np.full({array.shape}, {array.flat[0] if array.size else 0}, {dtype})"
            source = (
                f"np.random.standard_normal({array.shape}).astype({dtype})" if "float" in dtype and array.ndim else made
            )
        elif not nested.is_array(array):
            source = origin
        else:
            source = f"np.asarray({origin}{'.detach().cpu()' * nested.is_tensor(value)}, {dtype})"
        entries.append(f"{_text(name)}: {source}")
    return "{" + ", ".join(entries) + "}"


def reached_by(root: str, value: Any, path: nested.Path) -> str:
    """The source of the item at `path`."""
    for step in path:
        is_attribute = isinstance(step, str) and not isinstance(value, Mapping)
        root += f".{step}" if is_attribute else f"[{_text(step)}]"
        value = getattr(value, str(step)) if is_attribute else value[step]
    return root


def _source(value: Any, origin: str, given: Any, path: nested.Path, leaf: Leaf) -> str:
    if nested.is_tensor(value):
        return leaf(_tensor(value, origin, given), value, path)
    if next(nested.tensors_in(value), None) is None:
        return origin
    if isinstance(value, Mapping):
        inner = {key: _source(value[key], f"{origin}[{_text(key)}]", given[key], (*path, key), leaf) for key in value}
        is_same = all(source == f"{origin}[{_text(key)}]" for key, source in inner.items())
        return origin if is_same else "{" + ", ".join(f"{_text(key)}: {source}" for key, source in inner.items()) + "}"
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
    device = "" if tensor.device.type == "cpu" else f", device={_text(str(tensor.device))}"
    if is_shape(given):
        options = f"dtype={tensor.dtype}{device}"
        if tensor.is_floating_point():
            return f"torch.randn({origin}, {options})"
        return f"torch.full({origin}, {int(tensor.flatten()[0]) if tensor.numel() else 0}, {options})"
    if nested.is_tensor(given):
        return origin if given.device == tensor.device else f"{origin}.to({_text(str(tensor.device))})"
    return f"torch.as_tensor({origin}{device})"


def _text(value: object) -> str:
    return (
        f'"{value}"' if isinstance(value, str) and value.isprintable() and not set(value) & {'"', "\\"} else repr(value)
    )


def _is_a_name(text: object) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)
