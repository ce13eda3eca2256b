"""Each kind of input has a size. Past it, or as another kind, a file is refused without being read."""

import json
import os
import random
import threading

import nbformat
import pytest
import torch

import greenprof as gp
from greenprof.results import embedding
from greenprof.totals import receipts
from tests.support.basics import RELEASED, ROOT, linux_only, run_python
from tests.support.onnx_models import onnx_model, weight

RUN = json.loads((RELEASED / "run-format-1.json").read_text())
NOTEBOOK = ROOT / "tests/data/receipt-format-1.ipynb"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sparse(name, start, size=3 << 30):
    with open(name, "wb") as file:
        file.write(start)
        file.truncate(size)


def bytes_read():
    with open("/proc/self/io") as counts:
        return int(counts.readline().split()[1])


@linux_only
@pytest.mark.parametrize(
    ("line", "name", "start", "message"),
    [
        ("report {}", "model.pt", b"PK\x03\x04", "is not a greenprof result"),
        ("report {}", "coco.json", b'{"images": [', "is not a greenprof result"),
        ("report {}", "data.csv", b"pixel1,pixel2\n", "is not a greenprof result"),
        ("report {}", "run.json", b'{"format": "greenprof",', "over 500 MB"),
        ("report {}", "theirs.json", b'{"schema_version": "1.0",', "over 100 MB"),
        ("report {}", "phone.csv", "latency µs\n1\n".encode("utf-16"), "over 100 MB"),
        ("report {}", "a.ipynb", b"PK\x03\x04", "is not a notebook"),
        ("report {}", "a.ipynb", b'{"cells": [', "over 500 MB"),
        ("compare . .", "summary.csv", b"name,operator,precision,backend,latency_ms\n", "over 100 MB"),
        ("suite {}", "suite.yaml", b"runs: 1\n", "over 1 MiB"),
        ("system-info --replay {}", "trace.json", b'{"format": "greenprof sensor trace",', "over 20 MB"),
        ("run {}", "model.pt", b"PK\x03\x04", "not a Python source file"),
        ("run {}", "data.csv", b"1,2\n" * 999, "over 100 MB"),
        ("inspect {}", "m.onnx", b"a" * 99, "not an ONNX or Core ML model"),
        ("inspect {}", "m.onnx", b"\x08\x07", "over 2,147 MB"),
        ("inspect {}", "m.mlmodel", b"\x08\x07", "over 2,147 MB"),
    ],
)
def test_a_large_file_is_refused_by_its_start_and_its_size(cli, line, name, start, message):
    sparse(name, start)
    cli(line.format(name))  # this imports what the command needs
    before = bytes_read()
    status, _, errors = cli(line.format(name))
    assert (status, message in errors, bytes_read() - before < 10e6) == (2, True, True)


@linux_only
def test_a_state_dict_is_refused_without_reading_its_weights(cli):
    torch.save({"weight": torch.zeros(10_000_000)}, "w.pt")
    cli("inspect w.pt")
    before = bytes_read()
    assert "weights and no model" in cli("inspect w.pt")[2]
    assert bytes_read() - before < 10e6


def test_a_large_file_within_its_limit_is_read_whole_even_from_a_pipe(tmp_path):
    text = json.dumps(RUN | {"notes": ["é" * 600_000]}, sort_keys=True, ensure_ascii=False)
    os.mkfifo("pipe")
    writer = threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[text.encode()], daemon=True)
    writer.start()
    assert gp.load("pipe").notes == ["é" * 600_000]


@pytest.mark.parametrize(
    ("rows", "message"),
    [("1\n" * 1_100_001, "1,100,000 lines"), ("".join(f"1,m{n}\n" for n in range(10_001)), "10,000 models")],
    ids=["lines", "names"],
)
def test_a_csv_has_a_limit_on_its_lines_and_its_names(tmp_path, rows, message):
    (tmp_path / "a.csv").write_text(f"latency_ms,name\n{rows}")
    with pytest.raises(gp.GreenprofError, match=message):
        gp.load("a.csv")


@pytest.mark.parametrize("value", ["NaN", "-Infinity", "1e999", "[" * 400 + "]" * 400], ids=lambda value: value[:9])
@pytest.mark.parametrize("part", ["progress", "system", "space"])
def test_what_could_not_be_saved_again_does_not_load(tmp_path, part, value):
    sweep = json.loads((RELEASED / "sweep-format-1.json").read_text())
    sweep[part][next(iter(sweep[part]))] = ["HERE", 1, 2, 3]
    (tmp_path / "a.json").write_text(json.dumps(sweep).replace('"HERE"', value))
    with pytest.raises(gp.GreenprofError, match=f"{part} holds NaN or infinity, or is nested"):
        gp.load("a.json")


def notebook_with(path, mime, text):
    output = nbformat.v4.new_output("display_data", {mime: embedding.squeezed(text)})
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=[output])]), path)


@linux_only
@pytest.mark.slow
def test_data_in_a_notebook_cannot_expand_past_two_gigabytes():
    def run_with(table, rows):
        return embedding.MIME, f'{json.dumps(RUN)[:-1]}, "{table}": [{rows}]}}'

    cases = [
        (*run_with("layers", " " * 100_000_000), "expands to over"),
        (*run_with("layers", "[]," * 30_000_000 + "[]"), "expands to over"),
        (*run_with("layers", "{}," * 1_000_000 + "{}"), "expands to over"),
        (*run_with("layers", "0," * 4_900_000 + "0"), "layers[0] cannot be 0"),
        (*run_with("timeline", ",".join(f'{{"time_s": 0, "a{n}": 1}}' for n in range(9000))), "too many columns"),
        (receipts.MIME, '{"format_version": 1, "spent": [' + "0," * 4_900_000 + "0]}", "is damaged"),
    ]
    for number, (mime, text, _) in enumerate(cases):
        notebook_with(f"{number}.ipynb", mime, text)
    script = f"""
        import resource, greenprof as gp
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        for number in range({len(cases)}):
            print(gp.total(f"{{number}}.ipynb").notes[-1])
    """
    for note, (*_, message) in zip(run_python(script).splitlines(), cases, strict=True):
        assert message in note


def test_a_file_that_does_not_fit_in_memory_is_named(monkeypatch):
    def too_much(*_, **__):
        raise MemoryError

    monkeypatch.setattr(json, "loads", too_much)
    for path in (RELEASED / "run-format-1.json", NOTEBOOK):
        with pytest.raises(gp.GreenprofError, match=f"not enough free memory to read .*{path.name}"):
            gp.total(path)


def test_a_notebook_whose_whole_numbers_have_a_point(tmp_path):
    (tmp_path / "a.ipynb").write_text(json.dumps(json.loads(NOTEBOOK.read_text(), parse_int=float)))
    assert gp.total("a.ipynb").table.equals(gp.total(NOTEBOOK).table)


@pytest.mark.parametrize("version", ["4", None, 4.5, 9])
def test_a_notebook_without_a_known_version(tmp_path, version):
    (tmp_path / "a.ipynb").write_text(json.dumps(json.loads(NOTEBOOK.read_text()) | {"nbformat": version}))
    with pytest.raises(gp.GreenprofError, match="no known nbformat version"):
        gp.total("a.ipynb")


def test_metadata_that_the_notebook_format_leaves_open_may_be_anything(tmp_path):
    notebook = json.loads(NOTEBOOK.read_text())
    notebook["metadata"]["widgets"] = ["x"]
    notebook["cells"][-1]["outputs"][0]["metadata"] = {embedding.MIME: 3}
    (tmp_path / "a.ipynb").write_text(json.dumps(notebook))
    assert "in 1 profile" in gp.report("a.ipynb").read_text()


def test_a_corrupt_onnx_file_is_counted_or_refused(tmp_path):
    nodes = "k = Constant<value_float=2.0>() m = MatMul(x, w) s = Mul(m, k) y = LeakyRelu<alpha=0.5>(s)"
    sound = onnx_model("float[batch,2] x, float[n] z", nodes, outputs="float[batch,1] y", w=weight(2, 1))
    content, generator, outcomes = sound.SerializeToString(), random.Random(0), set()
    for place in range(len(content)):
        for byte in (0xFF, generator.randrange(16)):
            (tmp_path / "m.onnx").write_bytes(content[:place] + bytes([byte]) + content[place + 1 :])
            try:
                outcomes.add(json.loads(json.dumps(gp.analyze("m.onnx").to_dict()))["kind"])
            except gp.GreenprofError:
                outcomes.add("refused")
    assert outcomes == {"analysis", "refused"}
