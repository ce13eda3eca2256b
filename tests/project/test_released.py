"""The promises to users of a release: their programs keep working, and what they saved still opens."""

import inspect
import json
import shutil
import warnings

import nbformat
import pytest
import typer.main
from IPython.core.interactiveshell import InteractiveShell

import greenprof as gp
from greenprof.cli.main import app
from greenprof.notebook.report_html import results_in
from tests.support.basics import RELEASED

INTERFACE = json.loads((RELEASED / "interface-0.1.json").read_text())


def check_signature(function, released):
    """Each released parameter keeps its kind, its default and its position. A new one has a default."""
    now = inspect.signature(function).parameters
    for position, (name, kind, *default) in enumerate(released):
        assert now[name].kind.name == kind
        assert kind == "KEYWORD_ONLY" or list(now)[position] == name
        assert default in ([], ["<unset>"], [repr(now[name].default)])
    added = now.keys() - {name for name, *_ in released}
    assert all(now[name].default is not inspect.Parameter.empty for name in added)


def test_every_name_is_still_public():
    assert set(INTERFACE["names"]) <= set(gp.__all__)
    assert all(hasattr(gp, name) for name in gp.__all__)


@pytest.mark.parametrize("name", INTERFACE["functions"])
def test_a_function_takes_the_same_arguments(name):
    check_signature(getattr(gp, name), INTERFACE["functions"][name])


@pytest.mark.parametrize("kind", INTERFACE["results"])
def test_a_result_has_the_same_attributes_methods_and_columns(kind):
    released, result = INTERFACE["results"][kind], gp.load(RELEASED / f"{kind}-format-1.json")
    assert type(result) is getattr(gp, released["class"])
    assert [name for name in released["attributes"] if not hasattr(result, name)] == []
    for name, parameters in released["methods"].items():
        check_signature(getattr(result, name), parameters)
    for name, shape in released["frames"].items():
        frame = getattr(result, name)
        assert frame.index.name == shape["index"]
        assert [column for column in frame.columns if column in shape["columns"]] == shape["columns"]


@pytest.mark.parametrize("command", INTERFACE["commands"])
def test_a_command_takes_the_same_options(command):
    parameters = typer.main.get_command(app).commands[command].params
    options = {option for parameter in parameters for option in [*parameter.opts, *parameter.secondary_opts]}
    assert set(INTERFACE["commands"][command]) <= options


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    nbformat.write(nbformat.v4.new_notebook(), "saved.ipynb")
    shell = InteractiveShell.instance()
    shell.run_cell("%load_ext greenprof")
    yield shell
    shell.run_cell("%unload_ext greenprof")
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


def test_the_magics_take_the_same_flags(shell, monkeypatch):
    monkeypatch.setattr("greenprof.results.history._history", [])
    flags = INTERFACE["magics"]
    cells = [f"%greenreport {flag}" for flag in flags["greenreport"]]
    cells += [f"%%greenprofile name {flag}\npass" for flag in flags["greenprofile"]]
    cells += [f"%greenprofile {flag} pass" for flag in flags["greenprofile"]]
    cells += [f"%greenprof {word}" for word in flags["greenprof"]]
    with warnings.catch_warnings(action="ignore"):
        assert [cell for cell in cells if not shell.run_cell(cell).success] == []


@pytest.mark.slow
def test_a_released_notebook_still_gives_its_results_and_a_report(tmp_path):
    path = shutil.copy(RELEASED / "notebook-format-1.ipynb", tmp_path)
    results = [result for cell in nbformat.read(path, 4).cells for result in results_in(cell)]
    assert [type(result).__name__ for result in results] == ["Run", "Benchmark", "Comparison", "Analysis", "Run"]
    assert list(results[0].layers.calls) == [3] * 4
    assert results[3].macs == 4 * (8 * 16 + 16 * 2)
    page = gp.report(path).read_text()
    # Two runs, a benchmark, and the two candidates of a comparison.
    assert "in 5 profiles" in page and "Tabs in a running notebook" not in page


def test_a_released_checkpoint_resumes_where_it_stopped(tmp_path):
    """Release 0.1 was killed during the third of four trials."""
    path, built = shutil.copy(RELEASED / "checkpoint-format-1.json", tmp_path), []
    before = gp.load(path)

    def build(n):
        built.append(n)
        return int

    result = gp.sweep(build, {"n": [1, 2, 3, 4]}, objective="peak_rss_bytes", checkpoint=path, iterations=2)
    assert (before.complete, built, gp.load(path).complete) == (False, [3, 4], True)
    assert list(result.table.median_s[:2]) == list(before.table.median_s)


def test_a_released_suite_folder_is_still_compared():
    folder = RELEASED / "suite-folder-format-1"
    assert list(gp.compare([folder, folder]).table.speedup) == [1, 1]
