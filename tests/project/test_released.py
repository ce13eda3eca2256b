"""The promises to users of a release: their programs keep working, and what they saved still opens."""

import inspect
import json
import operator
import shutil
import warnings

import nbformat
import pytest
import typer.main
from IPython.core.interactiveshell import InteractiveShell

import greenprof as gp
from greenprof._util.files import Destination
from greenprof.cli.main import app
from greenprof.energy import self_test
from greenprof.reports.notebook_cells import results_in
from greenprof.results import embedding
from greenprof.suites import output_folder
from tests.support.basics import RELEASED, unpacked

INTERFACES = {release: json.loads((RELEASED / f"interface-{release}.json").read_text()) for release in ("0.1", "0.2")}
# Release 0.2 wrote these on a host called example-host, under a meter of 100 W.
SECOND = RELEASED / "0.2"
SAVED = {"0.1": lambda kind: RELEASED / f"{kind}-format-1.json"}
SAVED["0.2"] = lambda kind: SECOND / ("suite-folder/suite.json" if kind == "suite" else f"{kind}.json")


def each(part):
    return [(release, name) for release, interface in INTERFACES.items() for name in interface[part]]


def check_signature(function, released):
    """Each released parameter keeps its kind, its default and its position. A new one has a default."""
    now = inspect.signature(function).parameters
    for position, (name, kind, *default) in enumerate(released):
        assert now[name].kind.name in (kind, "POSITIONAL_OR_KEYWORD" if kind == "KEYWORD_ONLY" else kind)
        assert kind == "KEYWORD_ONLY" or list(now)[position] == name
        assert default in ([], ["<unset>"], [repr(now[name].default)])
    added = now.keys() - {name for name, *_ in released}
    assert all(now[name].default is not inspect.Parameter.empty for name in added)


def test_every_name_is_still_public():
    assert {name for _, name in each("names")} <= set(gp.__all__)
    assert all(hasattr(gp, name) for name in gp.__all__)


@pytest.mark.parametrize(("release", "name"), each("functions"))
def test_a_function_takes_the_same_arguments(release, name):
    check_signature(operator.attrgetter(name)(gp), INTERFACES[release]["functions"][name])


@pytest.mark.parametrize(("release", "kind"), each("results"))
def test_a_result_has_the_same_attributes_methods_and_columns(release, kind):
    released, result = INTERFACES[release]["results"][kind], gp.load(SAVED[release](kind))
    assert type(result) is getattr(gp, released["class"])
    assert [name for name in released["attributes"] if not hasattr(result, name)] == []
    for name, parameters in released["methods"].items():
        check_signature(getattr(result, name), parameters)
    for name, shape in released["frames"].items():
        frame = getattr(result, name)
        assert frame.index.name == shape["index"]
        assert [column for column in frame.columns if column in shape["columns"]] == shape["columns"]


@pytest.mark.parametrize(("release", "command"), each("commands"))
def test_a_command_takes_the_same_options(release, command):
    parameters = typer.main.get_command(app).commands[command].params
    options = {option for parameter in parameters for option in [*parameter.opts, *parameter.secondary_opts]}
    assert set(INTERFACES[release]["commands"][command]) <= options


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


@pytest.mark.parametrize("release", INTERFACES)
def test_the_magics_take_the_same_flags(release, shell, monkeypatch):
    monkeypatch.setattr("greenprof.results.history._history", [])
    flags = INTERFACES[release]["magics"]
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


@pytest.mark.parametrize("release", SAVED)
def test_a_released_checkpoint_resumes_where_it_stopped(release, tmp_path):
    """It was killed during the third of four trials."""
    path, built = shutil.copy(SAVED[release]("checkpoint"), tmp_path), []
    before = gp.load(path)

    def build(n):
        built.append(n)
        return int

    result = gp.sweep(build, {"n": [1, 2, 3, 4]}, objective="peak_rss_bytes", checkpoint=path, iterations=2)
    assert (before.complete, built, gp.load(path).complete) == (False, [3, 4], True)
    assert list(result.table.median_s[:2]) == list(before.table.median_s)


@pytest.mark.parametrize("folder", [RELEASED / "suite-folder-format-1", SECOND / "suite-folder"], ids=list(SAVED))
def test_a_released_suite_folder_is_still_compared(folder):
    assert list(gp.compare([folder, folder]).table.speedup) == [1, 1]


def lost(saved, loaded, place=""):
    """Where a file has a value that the loaded result lacks. The result may have more."""
    if isinstance(saved, dict) and isinstance(loaded, dict):
        keys = saved.keys() - {"greenprof_version"}
        return [one for key in keys for one in lost(saved[key], loaded.get(key, "absent"), f"{place}.{key}")]
    if isinstance(saved, list) and isinstance(loaded, list) and len(saved) == len(loaded):
        return [one for number, item in enumerate(saved) for one in lost(item, loaded[number], f"{place}[{number}]")]
    return [] if saved == loaded else [place]


@pytest.mark.parametrize("kind", [*INTERFACES["0.2"]["results"], "merged-run", "autosaved-run"])
def test_a_result_of_the_second_release_opens_whole_and_is_shown_without_its_names(kind, tmp_path):
    result = gp.load(path := SAVED["0.2"](kind))
    result.save(tmp_path / "again.json")
    assert lost(json.loads(path.read_text()), json.loads((tmp_path / "again.json").read_text())) == []
    assert repr(result).startswith(result.name)
    assert "example-" not in result.to_markdown() + unpacked(embedding.pack(result))


@pytest.mark.slow
def test_a_notebook_of_the_second_release_gives_its_results_and_its_record_of_work(tmp_path):
    """Three cells slept for 0.2 s each: one with a panel, one with --quiet, and one under `%greenprof on`."""
    path = shutil.copy(SECOND / "notebook.ipynb", tmp_path)
    cells = nbformat.read(path, 4).cells
    packed = [o.data[embedding.MIME] for cell in cells for o in cell.outputs if embedding.MIME in o.get("data", {})]
    results = [json.loads(json.dumps(result.to_dict())) for cell in cells for result in results_in(cell)]
    assert len(results) == 2 and lost([json.loads(embedding.unsqueezed(one)) for one in packed], results) == []
    total = gp.total(path)
    assert (list(total.table.cell), total.energy_j) == ([2, 3, 5], pytest.approx(60, rel=0.1))
    page = gp.report(path).read_text()
    assert "in 3 profiles" in page and "example-" not in unpacked(page)


def test_a_sensor_trace_of_the_second_release_opens_whole_and_passes(cli):
    path = SECOND / "sensor-trace.json"
    assert lost(json.loads(path.read_text()), json.loads(self_test.trace_as_json(self_test.read_trace(path)))) == []
    lines = json.loads(cli(f"system-info --format json --replay {path}")[1])
    assert [line["outcome"] for line in lines if line["subject"] == "nvml gpu0"] == ["pass"] * 5


def test_what_a_release_wrote_counts_as_ours_and_may_be_replaced(tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    files = [path for path in tmp_path.rglob("*.*") if path.is_file() and not path.name.startswith("interface")]
    # A suite.json vouches for its summary and its plots, and a notebook is the user's.
    kept = {path.name for path in files if Destination(path).obstacle()}
    assert kept == {"summary.csv", "latency_plot.png", "error_plot.png", "notebook.ipynb", "notebook-format-1.ipynb"}
    for folder in ("suite-folder-format-1", "0.2/suite-folder"):
        output_folder.check(tmp_path / folder)
