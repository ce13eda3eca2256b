"""A suite file as a plan, checked in full before anything runs."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from greenprof._util.names import distinct
from greenprof.results.units import quantity
from greenprof.suites import cases, presets
from greenprof.suites.backends import BACKENDS
from greenprof.suites.cases import PRECISIONS, SIMULATED, Case, CaseError, Setting
from greenprof.suites.yaml_nodes import Document

_TOP_KEYS = ("output_dir", "warmup", "runs", "seed", "backend", "backends", "benchmarks", "network_presets")
_CASE_KEYS = [field.name for field in dataclasses.fields(Case)]
_MOST_RUNS = 1_000_000
_MOST_CASES = 2000


@dataclass(frozen=True)
class Plan:
    cases: list[Case]
    backends: tuple[str, ...] = ("cpu",)
    output_dir: str | None = None
    warmup: int = 2
    runs: int = 5
    seed: int = 42


def parse(text: str, source: str, folder: Path) -> Plan:
    """`folder` is where the paths of model files start."""
    document = Document(text, source)
    top = document.mapping(document.root, _TOP_KEYS, "a suite")
    plan = _with_settings(document, top)
    preset_nodes = document.items(top["network_presets"]) if "network_presets" in top else []
    case_nodes = document.items(top["benchmarks"]) if "benchmarks" in top else []
    found = [case for node in preset_nodes[:_MOST_CASES] for case in _preset(document, node)]
    found += [_case(document, node, number, folder) for number, node in enumerate(case_nodes, 1)]
    if not 0 < len(found) <= _MOST_CASES:
        raise document.error(
            document.root,
            f"a suite needs from one to {_MOST_CASES:,} cases, listed under benchmarks or network_presets",
        )
    names = distinct(case.name for case in found)
    renamed = [dataclasses.replace(case, name=name) for case, name in zip(found, names, strict=True)]
    return dataclasses.replace(plan, cases=renamed)


def _with_settings(document: Document, top: dict[str, yaml.Node]) -> Plan:
    """A plan with the file's top-level settings, and no cases yet."""

    def count(key: str, least: int, default: int) -> int:
        if key not in top:
            return default
        number = document.whole(top[key], key, least)
        if number > _MOST_RUNS:
            raise document.error(top[key], f"{key} can be at most {_MOST_RUNS:,}")
        return number

    warmup = count("warmup", least=0, default=Plan.warmup)
    runs = count("runs", least=1, default=Plan.runs)
    seed = document.whole(top["seed"], "seed", least=0) if "seed" in top else Plan.seed
    output_dir = document.text(top["output_dir"], "output_dir") if "output_dir" in top else ""
    named = top.get("backends", top.get("backend"))
    backends = document.choices(named, BACKENDS, "backend") if named else Plan.backends
    return Plan([], backends, output_dir or None, warmup, runs, seed)


def _preset(document: Document, node: yaml.Node) -> list[Case]:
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


def _case(document: Document, node: yaml.Node, number: int, folder: Path) -> Case:
    nodes = document.mapping(node, _CASE_KEYS, "a case")
    given = {key: _value(document, key, value) for key, value in nodes.items()}
    if ("operator" in given) == ("model" in given):
        raise document.error(node, "a case needs either an operator or a model, but not both")
    if "model" in given:
        path = _model_path(document, nodes["model"], folder)
        name = str(given.pop("name", path.stem))
        case = cases.unchecked(name, "model", given | {"model": path})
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


def _model_path(document: Document, node: yaml.Node, folder: Path) -> Path:
    written = document.text(node, "model")
    path = folder / Path(written.replace("\\", "/")).expanduser()
    if path.suffix.lower() != ".onnx":
        hint = "A suite loads no other format, because formats such as PyTorch's can run code. Export it to ONNX."
        raise document.error(node, f"the model {written!r:.80} must be an .onnx file", hint)
    if not path.is_file():
        hint = "A relative path starts from the folder of the suite file."
        raise document.error(node, f"the model {written!r:.80} was not found", hint)
    return path


def _value(document: Document, key: str, node: yaml.Node) -> Setting:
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
