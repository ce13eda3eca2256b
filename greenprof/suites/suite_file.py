"""A suite file as a plan, checked in full before anything runs."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from greenprof.names import distinct
from greenprof.results.units import quantity
from greenprof.suites import cases, presets
from greenprof.suites.backends import BACKENDS
from greenprof.suites.cases import PRECISIONS, SIMULATED, Case
from greenprof.suites.yaml_nodes import Document

_TOP_KEYS = ("output_dir", "warmup", "runs", "seed", "backend", "backends", "benchmarks", "network_presets")
_CASE_KEYS = [field.name for field in dataclasses.fields(Case)]
_MOST_RUNS, _MOST_CASES = 1_000_000, 2000


@dataclass(frozen=True)
class Plan:
    cases: list[Case]
    backends: tuple[str, ...] = ("cpu",)
    output_dir: str = "results"
    warmup: int = 2
    runs: int = 5
    seed: int = 42


def parse(text: str, source: str, folder: Path) -> Plan:
    """`folder` is where the paths of model files start."""
    document = Document(text, source)
    top = document.mapping(document.root, _TOP_KEYS, "a suite")
    settings: dict[str, Any] = {}
    for key in top.keys() & {"warmup", "runs", "seed"}:
        settings[key] = document.whole(top[key], key, least=int(key == "runs"))
        if key != "seed" and settings[key] > _MOST_RUNS:
            raise document.error(top[key], f"{key} can be at most {_MOST_RUNS:,}")
    if "output_dir" in top:
        settings["output_dir"] = document.text(top["output_dir"], "output_dir") or "results"
    if named := top.get("backends", top.get("backend")):
        settings["backends"] = document.choices(named, BACKENDS, "backend")
    listed = {key: document.items(top[key]) if key in top else [] for key in ("network_presets", "benchmarks")}
    found = [case for node in listed["network_presets"][:_MOST_CASES] for case in _preset(document, node)]
    found += [_case(document, node, number, folder) for number, node in enumerate(listed["benchmarks"], 1)]
    if not 0 < len(found) <= _MOST_CASES:
        raise document.error(
            document.root, f"a suite needs from one to {_MOST_CASES:,} cases, in benchmarks or network_presets"
        )
    names = distinct(case.name for case in found)
    return Plan([dataclasses.replace(case, name=name) for case, name in zip(found, names, strict=True)], **settings)


def _preset(document: Document, node: Any) -> list[Case]:
    given = (
        document.mapping(node, ("name", "precision_modes"), "a preset")
        if isinstance(node, yaml.MappingNode)
        else {"name": node}
    )
    if "name" not in given:
        raise document.error(node, "a preset needs a name")
    modes = given.get("precision_modes")
    precisions = document.choices(modes, PRECISIONS, "precision") if modes else ("fp32", *SIMULATED)
    names = document.choices(given["name"], presets.PRESETS, "preset")
    return [case for name in names for case in presets.expand(name, precisions)]


def _case(document: Document, node: Any, number: int, folder: Path) -> Case:
    nodes = document.mapping(node, _CASE_KEYS, "a case")
    given = {key: _value(document, key, value) for key, value in nodes.items()}
    if ("operator" in given) == ("model" in given):
        raise document.error(node, "a case needs either an operator or a model")
    if "model" in given:
        path = folder / Path(given["model"].replace("\\", "/")).expanduser()
        if path.suffix.lower() != ".onnx" or not path.is_file():
            problem = (
                "must be an .onnx file, which cannot run code" if path.suffix.lower() != ".onnx" else "was not found"
            )
            raise document.error(nodes["model"], f"the model {given['model']!r:.80} {problem}")
        given |= {"name": given.get("name", path.stem), "operator": "model", "model": path}
        case = Case(**given)
        size = cases.needed_bytes(cases.make("", "identity", input_shape=case.input_shape or (1,)))
    else:
        try:
            case = cases.make(**{"name": f"{given['operator']}_{number}"} | given)
        except ValueError as error:
            raise document.error(nodes.get(error.args[0], node), error.args[1]) from None
        size = cases.needed_bytes(case)
    if size > (free := psutil.virtual_memory().available):
        needs = quantity(size, "B") if size < 1e18 else "exabytes"
        raise document.error(node, f"{case.name} needs about {needs} of memory, and {quantity(free, 'B')} are free")
    return case


def _value(document: Document, key: str, node: Any) -> Any:
    if key in ("name", "model"):
        return document.text(node, key)
    if key == "precision_modes":
        return document.choices(node, PRECISIONS, "precision")
    if key == "operator":
        if len(operators := document.choices(node, cases.FAMILY, key)) > 1:
            raise document.error(node, "a case has one operator")
        return operators[0]
    if key in ("input_shape", "target_shape"):
        return document.shape(node, key)
    if key == "kernel_size":
        if len(sizes := document.shape(node, key)) > 2:
            raise document.error(node, "kernel_size is one number or two")
        return (sizes * 2)[:2]
    return document.whole(node, key, least={"padding": 0, "axis": None}.get(key, 1))
