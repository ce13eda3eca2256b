"""Parses a suite file, and checks all of it before anything runs. Nothing in a file is ever constructed or run."""

from __future__ import annotations

import dataclasses
import re
from collections import ChainMap, Counter
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path

import psutil
import yaml

from greenprof._util.names import distinct
from greenprof.errors import FileError, suggestion
from greenprof.results.units import quantity
from greenprof.suites import cases, presets
from greenprof.suites.backends import BACKENDS
from greenprof.suites.cases import PRECISIONS, SIMULATED, Case, CaseError, Setting

MOST_BYTES = 1 << 20
_MOST_VALUES = 100_000
_TAG_PREFIX = "tag:yaml.org,2002:"
_TAGS = ("map", "seq", "str", "int", "float", "bool", "null", "merge", "timestamp", "value", "python/tuple")
_TOP_KEYS = ("output_dir", "warmup", "runs", "seed", "backend", "backends", "benchmarks", "network_presets")
_CASE_KEYS = [field.name for field in dataclasses.fields(Case)]
_MOST_RUNS = 1_000_000
_MOST_CASES = 2000


@dataclass(frozen=True)
class SuiteFile:
    """The cases and settings of a suite file, with its presets expanded."""

    cases: list[Case]
    backends: tuple[str, ...] = ("cpu",)
    output_dir: str | None = None
    warmup: int = 2
    runs: int = 5
    seed: int = 42


def parse(text: str, source: str, folder: Path) -> SuiteFile:
    """Parses a suite's text. `source` names it in errors, and `folder` is where the paths of model files start."""
    document = _Document(text, source)
    top = document.mapping(document.root, _TOP_KEYS, "a suite")
    plan = _with_settings(document, top)
    preset_nodes = document.items(top["network_presets"]) if "network_presets" in top else []
    case_nodes = document.items(top["benchmarks"]) if "benchmarks" in top else []
    found = [case for node in preset_nodes[:_MOST_CASES] for case in _preset(document, node)]
    found += [_case(document, node, number, folder) for number, node in enumerate(case_nodes, 1)]
    if not 0 < len(found) <= _MOST_CASES:
        problem = f"a suite needs from one to {_MOST_CASES:,} cases, listed under benchmarks or network_presets"
        raise document.error(document.root, problem)
    names = distinct(case.name for case in found)
    renamed = [dataclasses.replace(case, name=name) for case, name in zip(found, names, strict=True)]
    return dataclasses.replace(plan, cases=renamed)


def _with_settings(document: _Document, top: dict[str, yaml.Node]) -> SuiteFile:
    """Reads the file's top-level settings, and leaves the cases empty."""

    def count(key: str, least: int, default: int) -> int:
        if key not in top:
            return default
        number = document.whole(top[key], key, least)
        if number > _MOST_RUNS:
            raise document.error(top[key], f"{key} can be at most {_MOST_RUNS:,}")
        return number

    warmup = count("warmup", least=0, default=SuiteFile.warmup)
    runs = count("runs", least=1, default=SuiteFile.runs)
    seed = document.whole(top["seed"], "seed", least=0) if "seed" in top else SuiteFile.seed
    output_dir = document.text(top["output_dir"], "output_dir") if "output_dir" in top else ""
    named = top.get("backends", top.get("backend"))
    backends = document.choices(named, BACKENDS, "backend") if named else SuiteFile.backends
    return SuiteFile([], backends, output_dir or None, warmup, runs, seed)


def _preset(document: _Document, node: yaml.Node) -> list[Case]:
    """Expands one entry of `network_presets` into its cases."""
    if isinstance(node, yaml.MappingNode):
        given = document.mapping(node, ("name", "precision_modes"), "a preset")
    else:
        given = {"name": node}
    if "name" not in given:
        raise document.error(node, "a preset needs a name")
    modes = given.get("precision_modes")
    precisions = document.choices(modes, PRECISIONS, "precision") if modes else ("fp32", *SIMULATED)
    names = document.choices(given["name"], presets.PRESETS, "preset")
    return [case for name in names for case in presets.expand(name, precisions)]


def _case(document: _Document, node: yaml.Node, number: int, folder: Path) -> Case:
    """Reads one entry of `benchmarks`, and refuses it if it cannot fit in memory."""
    nodes = document.mapping(node, _CASE_KEYS, "a case")
    given = {key: _value(document, key, value) for key, value in nodes.items()}
    if ("operator" in given) == ("model" in given):
        raise document.error(node, "a case needs either an operator or a model, but not both")
    if "model" in given:
        path = _model_path(document, nodes["model"], folder)
        name = str(given.pop("name", path.stem))
        given["model"] = path
        case = Case(name, "model", **given)
        size = cases.needed_bytes(cases.make("", "identity", input_shape=case.input_shape or (1,)))
    else:
        operator = str(given.pop("operator"))
        name = str(given.pop("name", f"{operator}_{number}"))
        try:
            case = cases.make(name, operator, **given)
        except CaseError as error:
            raise document.error(nodes.get(error.key, node), str(error)) from None
        size = cases.needed_bytes(case)
    if size > (free := psutil.virtual_memory().available):
        needs = f"about {quantity(size, 'B')}" if size < 1e18 else "more than an exabyte"
        problem = f"{case.name} needs {needs} of memory, but only {quantity(free, 'B')} is free"
        raise document.error(node, problem, "Use smaller sizes.")
    return case


def _model_path(document: _Document, node: yaml.Node, folder: Path) -> Path:
    written = document.text(node, "model")
    path = folder / Path(written.replace("\\", "/")).expanduser()
    if path.suffix.lower() != ".onnx":
        hint = "A suite loads no other format, because formats such as PyTorch's can run code. Export it to ONNX."
        raise document.error(node, f"the model {written!r:.80} must be an .onnx file", hint)
    if not path.is_file():
        hint = "A relative path starts from the folder of the suite file."
        raise document.error(node, f"the model {written!r:.80} was not found", hint)
    return path


def _value(document: _Document, key: str, node: yaml.Node) -> Setting:
    """Reads one of a case's settings, as the type that its key calls for."""
    if key in ("name", "model"):
        return document.text(node, key)
    if key == "precision_modes":
        return document.choices(node, PRECISIONS, "precision")
    if key == "operator":
        operators = document.choices(node, cases.FAMILY, key)
        if len(operators) > 1:
            raise document.error(node, "a case can have only one operator", "Write a separate case for each.")
        return operators[0]
    if key in ("input_shape", "target_shape"):
        return document.shape(node, key)
    if key == "kernel_size":
        sizes = document.shape(node, key)
        if len(sizes) > 2:
            raise document.error(node, "kernel_size must be one number, or two for the height and the width")
        return sizes if len(sizes) == 2 else (sizes[0], sizes[0])
    if key == "axis":  # a negative one counts from the end
        return document.whole(node, key, least=None)
    return document.whole(node, key, least=0 if key == "padding" else 1)


class _Document:
    """A YAML file, as a tree of nodes. Its methods read a node as one type, or name its line in an error."""

    def __init__(self, text: str, source: str) -> None:
        self._source = source
        self._uses: Counter[int] = Counter()
        self._sizes: dict[int, float] = {}
        if len(text) > MOST_BYTES:
            raise FileError(f"{source} is over 1 MiB, the limit for a suite file.")
        text = _tidied(text)
        try:
            roots = [root for root in yaml.compose_all(text, yaml.SafeLoader) if not _is_empty(root)]
            size = sum(map(self._size, roots))
        except yaml.YAMLError as error:
            raise self._syntax_error(error, text) from error
        except RecursionError:
            raise FileError(f"{source} is nested too deeply to be a suite.") from None
        if size > _MOST_VALUES:
            raise FileError(
                f"{source} holds more than {_MOST_VALUES:,} values once its YAML aliases are expanded, which is the "
                "limit for a suite file."
            )
        if not roots:
            raise FileError(f"{source} is empty.")
        if len(roots) > 1:
            hint = "Remove the `---` line above it, or split the file in two."
            raise self.error(roots[1], "a second YAML document starts here, but a suite file can hold only one", hint)
        self.root: yaml.Node = roots[0]

    def _size(self, node: yaml.Node) -> float:
        """Counts a node's values with its aliases expanded, and refuses any tag that is not plain data."""
        self._uses[id(node)] += 1
        if id(node) not in self._sizes:
            if node.tag.removeprefix(_TAG_PREFIX) not in _TAGS:
                raise self.error(node, f"the YAML tag {node.tag!r:.70} is not allowed in a suite file")
            self._sizes[id(node)] = float("inf")  # for an alias of something that holds it
            self._sizes[id(node)] = 1 + sum(map(self._size, _children(node)))
        return self._sizes[id(node)]

    def _syntax_error(self, error: yaml.YAMLError, text: str) -> FileError:
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else text.count("\n", 0, getattr(error, "position", 0)) + 1
        problem = getattr(error, "problem", None)
        hint = " Use spaces, not tabs." if problem and "\\t" in problem else ""
        problem = problem or "it contains a control character or another unprintable character"
        return FileError(f"{self._source}, line {line}: this is not valid YAML ({problem}).{hint}")

    def error(self, node: yaml.Node, problem: str, hint: str = "") -> FileError:
        return FileError(f"{self._source}, line {node.start_mark.line + 1}: {problem}. {hint}".strip())

    def mapping(self, node: yaml.Node, keys: Collection[str], what: str) -> dict[str, yaml.Node]:
        """Reads a mapping, without its empty values. Its own keys win, and then those of the earliest merge."""
        if not isinstance(node, yaml.MappingNode):
            raise self.error(node, f"{what} must be a mapping, written as `key: value` pairs")
        own: dict[str, yaml.Node] = {}
        sources = []
        for key, value in node.value:
            name = self.text(key, "a key")
            if name == "<<":
                sources += [self.mapping(source, keys, what) for source in self._merge_sources(value)]
            elif name in own:
                raise self.error(key, f"{name} is given twice")
            elif name in keys:
                own[name] = value
            elif not self._is_for_reuse(node, name, value):
                raise self.error(key, f"{name!r:.60} is not a valid key for {what}", suggestion(name, keys))
        return {name: value for name, value in ChainMap(own, *sources).items() if not _is_empty(value)}

    def _merge_sources(self, value: yaml.Node) -> list[yaml.Node]:
        sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
        for source in sources:
            if not isinstance(source, yaml.MappingNode):
                problem = "the merge key `<<` takes a mapping or a list of mappings, as in `<<: *defaults`"
                raise self.error(source, problem)
        return sources

    def _is_for_reuse(self, parent: yaml.Node, name: str, value: yaml.Node) -> bool:
        """Tells whether an unknown top-level key only holds an anchor for others to use."""
        has_alias = self._uses[id(value)] > 1
        return parent is self.root and (has_alias or name.startswith("x-"))

    def items(self, node: yaml.Node) -> list[yaml.Node]:
        """Reads a list. A single value counts as a list of one."""
        if isinstance(node, yaml.SequenceNode):
            return [item for item in node.value if not _is_empty(item)]
        return [node]

    def text(self, node: yaml.Node, what: str) -> str:
        """Reads a value as it was typed. YAML would turn the names `no` and `1.10` into other things."""
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(node, f"{what} must be a single value, not a list or a mapping")
        return str(node.value).strip()

    def choices(self, node: yaml.Node, known: Collection[str], what: str) -> tuple[str, ...]:
        """Reads one or more of the `known` names, from a list or from text with commas."""
        found = []
        for item in self.items(node):
            for word in filter(None, map(str.strip, self.text(item, what).split(","))):
                if (name := word.strip("“”‘’").lower()) not in known:
                    raise self.error(item, f"there is no {what} {word!r:.60}", suggestion(name, known))
                found.append(name)
        if not found:
            raise self.error(node, f"at least one {what} is needed")
        return tuple(dict.fromkeys(found))

    def whole(self, node: yaml.Node, what: str, least: int | None = 1, text: str | None = None) -> int:
        """Reads a whole number from the node, or from `text` if that is a part of it."""
        text = self.text(node, what) if text is None else text
        number = _whole_number(text)
        if number is None or (least is not None and number < least):
            wanted = "a whole number" if least is None else f"a whole number from {least} up"
            raise self.error(node, f"{what} must be {wanted}, not {text!r:.40}")
        return number

    def shape(self, node: yaml.Node, what: str) -> tuple[int, ...]:
        """Reads a shape, from a list or from text such as 1x3x32x32."""
        words = []
        for item in self.items(node):
            text = self.text(item, what).strip("(), ")
            words += [(item, word) for word in re.split(r"[\s,x×]+", text)]
        if not 0 < len(words) <= 8:
            raise self.error(node, f"{what} must have one to eight sizes")
        return tuple(self.whole(item, f"each size in {what}", text=word) for item, word in words)


def _tidied(text: str) -> str:
    """Replaces the odd spaces that text from a web page brings, and the tabs that some editors indent with."""
    text = re.sub("[\u00a0\u202f]", " ", text).replace("\u200b", "").rstrip("\x1a\0")
    if not re.search(r"^ +\S", text, re.MULTILINE):  # indented by tabs alone, it can be read only one way
        text = re.sub(r"^\t+", lambda tabs: "  " * len(tabs[0]), text, flags=re.MULTILINE)
    return text


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _whole_number(text: str) -> int | None:
    """Parses a whole number, also in forms such as 2.0 and 1e3. The bound stops a huge exponent early."""
    try:
        number = Decimal(text)
        is_whole = number.copy_abs() < 10**30 and number == number.to_integral_value()
    except InvalidOperation:
        return None
    return int(number) if is_whole else None


def _is_empty(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")
