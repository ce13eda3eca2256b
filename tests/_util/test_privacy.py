"""What goes into a notebook or a page names no host, no user and no absolute path, and totals still add up."""

import dataclasses
import getpass
import json
import re
from pathlib import Path

import nbclient
import nbformat
import pytest

import greenprof as gp
from greenprof._util import privacy
from greenprof.results import embedding
from greenprof.results.publishing import published
from greenprof.results.records.notes import warning
from greenprof.results.total import NOT_PROFILED
from greenprof.totals.total import total_of
from tests.support.basics import sleep_profiled, unpacked
from tests.support.kernels import notebook_of
from tests.support.onnx_models import onnx_model, saved, weight

HOST, USER = "quokka-7", "wombat"


@pytest.fixture
def someone(monkeypatch):
    monkeypatch.setattr("platform.node", lambda: f"{HOST}.lab.example")
    monkeypatch.setattr(getpass, "getuser", lambda: USER)
    monkeypatch.setenv("HOME", f"/home/{USER}")
    monkeypatch.setattr("os.getcwd", lambda: f"/home/{USER}/my thesis")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cannot write /home/wombat/my thesis/runs/a.json.", "Cannot write runs/a.json."),
        ("in /home/wombat/my thesis", "in ."),
        ("/home/wombat/my thesis/.venv/lib/python3.11/site-packages/torch/nn/init.py", "torch/nn/init.py"),
        ("/usr/lib/python3.12/json/decoder.py, line 3", "json/decoder.py, line 3"),
        ("/tmp/ipykernel_412/99.py", "<ipython-input-99>"),
        ("No such file: '/scratch/our data/set 2/x.npy'", "No such file: '.../x.npy'"),
        ("/content/drive/My Drive/secret project.pt", ".../secret project.pt"),
        (r"C:\Users\Numbat Smith\data\x.csv is empty", ".../x.csv is empty"),
        (r"No such file: 'C:\\Users\\numbat\\x.csv'", "No such file: '.../x.csv'"),
        (r"\\fileserver\share\x.csv", ".../x.csv"),
        ("/home/numbat, /Users/numbat and /home/wombat", "~, ~ and ~"),
        ("/scratch/wombat", ".../<user>"),
        ("file:///srv/a/b.txt and nfs:/srv/c", "file://.../b.txt and nfs:.../c"),
        (
            "/a/v1/m.onnx, /a/v2/m.onnx, /b/v2/m.onnx, /a/v1/m.onnx",
            ".../m.onnx, .../v2/m.onnx, ...3/m.onnx, .../m.onnx",
        ),
        ("No quota for wombat (wombat_gpu)", "No quota for <user> (<user>_gpu)"),
    ],
)
def test_paths_and_the_users_name(someone, text, expected):
    assert privacy.masked(text) == privacy.masked(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "12 MB/s, and/or a / b, x /n, runs/a.json, ../a/b, ~/a/b, 2026/01/02, wombats",
        "https://example.org/a/b, f'{root}/a/b', f(x)/a/b, </b></i>, 'a:\\n'",
        "sudo chmod a+r /sys/class/powercap/*/energy_uj | sudo tee /etc/udev/rules.d/99-rapl.rules",
    ],
)
def test_other_text_stays(someone, text):
    assert privacy.masked(text) == text


def test_a_working_folder_above_the_home_folder_does_not_spell_it_out(someone, monkeypatch):
    for folder in ("/", "/home"):
        monkeypatch.setattr("os.getcwd", lambda folder=folder: folder)
        assert privacy.masked("/home/wombat/a/b.py") == ".../b.py"


def test_a_hosts_name_becomes_its_id_whether_whole_or_short(someone):
    identity = privacy.machine_id(f"{HOST}.lab.example")
    assert privacy.masked(f"{HOST}.lab.example, {HOST}:29500, {HOST}0") == f"{identity}, {identity}:29500, {HOST}0"


def test_an_id_cannot_be_made_from_the_name_alone(tmp_path, monkeypatch):
    keys = []
    for secret in ("a" * 32, "b" * 32, "a" * 32):
        (tmp_path / "id").write_text(secret)
        monkeypatch.setattr(privacy, "_SECRETS", ("/missing", tmp_path / "id"))
        keys.append(privacy.host_key.__wrapped__())
    first, second, again = (privacy.machine_id(HOST, key) for key in keys)
    assert first == again != second


def on(run, host, key="k"):
    """The same run on another machine. Without a key, it is as release 0.2 saved it."""
    system = {name: value for name, value in run.system.items() if name != "host_key"}
    return dataclasses.replace(run, system=system | {"host": host} | ({"host_key": key} if key else {}))


def through_a_notebook(result):
    return embedding.unpack(embedding.pack(result))


@pytest.fixture
def run(clock, nvml):
    """10 s of a GPU at 100 W."""
    nvml.add(watts=100)
    return sleep_profiled(10)


def test_a_name_that_is_one_of_our_words_garbles_nothing(run, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "measured")
    shown = through_a_notebook(gp.merge([on(run, "gpu0"), on(run, "cpu")]))
    first, second = (privacy.machine_id(host, "k") for host in ("gpu0", "cpu"))
    assert list(shown.ranks.host) == [first, second]
    assert list(shown.energy.status[shown.energy.domain.str.endswith(": gpu0")]) == ["measured"] * 2
    assert privacy.Mask({"gpu0": "k"}).text("gpu0: gpu0") == f"{first}: gpu0"
    notes = through_a_notebook(gp.compare([on(run, "gpu0"), on(run, "cpu")])).notes
    assert not re.search(r"host: gpu0|against cpu", " ".join(notes)) and "measured on different" in " ".join(notes)


def test_a_merged_run_names_its_hosts_only_in_its_file_and_in_a_terminal(run, tmp_path):
    hosts = ["numbat-1", "numbat-2"]
    merged = gp.merge([on(run, host) for host in hosts])
    merged.save(tmp_path / "merged.json")
    assert list(gp.load(tmp_path / "merged.json").ranks.host) == hosts and hosts[1] in repr(merged)
    results = [merged, gp.compare([on(run, host) for host in hosts]), gp.total(merged)]
    page = unpacked(gp.report(results, tmp_path / "report.html").read_text() + merged.to_html() + merged.to_markdown())
    assert ("numbat" in page, '"host_key":"' in page, privacy.machine_id(hosts[1], "k") in page) == (False, False, True)


@pytest.mark.parametrize("published_key", ["k", None])
@pytest.mark.parametrize("saved_key", ["k", None])
def test_one_machine_counts_once_under_its_name_and_under_its_id(run, published_key, saved_key):
    other_process = dataclasses.replace(run, system=run.system | {"process_id": 1})
    same = [
        through_a_notebook(on(run, HOST, published_key)),
        on(other_process, HOST, saved_key),
        on(run, HOST, published_key),
    ]
    assert gp.total(same).energy_j == pytest.approx(1000, rel=0.02)
    assert "machines" not in gp.total(same).statement()
    assert gp.total([*same, through_a_notebook(on(run, "another"))]).energy_j == pytest.approx(2000, rel=0.02)


def test_a_notebook_and_an_old_file_of_this_machine_count_once(run):
    old = on(run, run.system["host"], None)
    assert gp.total([through_a_notebook(run), old]).energy_j == pytest.approx(1000, rel=0.02)


def test_an_onnx_nodes_name_is_no_path(tmp_path):
    model = onnx_model("float[1,8] x", "y = MatMul(x, w)", outputs="float[1,3] y", w=weight(8, 3))
    model.graph.node[0].name = "/encoder/dense/MatMul"
    analysis = gp.analyze(saved(model, tmp_path / "m.onnx"), name=str(tmp_path / "m.onnx"))
    analysis.notes.append("See /encoder/dense/MatMul.")
    shown = through_a_notebook(analysis)
    assert (shown.name, list(shown.layers.layer), shown.notes) == (
        ".../m.onnx",
        ["/encoder/dense/MatMul"],
        analysis.notes,
    )
    assert embedding.fingerprint(shown) == embedding.fingerprint(analysis)


def test_publishing_leaves_the_result_as_it_was(run):
    before = run.to_dict()
    assert published(run).system["host"] != before["system"]["host"]
    assert run.to_dict() == before


def test_code_that_an_old_total_quotes_goes_no_further(tmp_path):
    old = total_of([], "old", [warning(NOT_PROFILED, "Their work is missing: cell 1 `KEY = 'k-123'`, cell 2 `a`.")])
    old.save(path := tmp_path / "old.json")
    for result in (gp.load(path), gp.total(path), through_a_notebook(old)):
        assert "Their work is missing: cell 1, cell 2." in result.notes


CELLS = [
    "KEY = 'made-up-key'",
    f"""import os, platform, time
platform.node = lambda: {HOST[::-1]!r}[::-1]
os.environ["LOGNAME"] = {USER[::-1]!r}[::-1]
os.environ["GREENPROF_POWERCAP_ROOT"] = os.path.abspath("../missing/powercap")
import greenprof as gp, helper
%load_ext greenprof
def fail(*_, **__):
    raise OSError(f"{{os.environ['LOGNAME']}}@{{platform.node()}} cannot read {{os.path.abspath('../x.npy')}}")""",
    "%%greenprofile\nhelper.wait()",
    "TOKEN = KEY + 'made-up-token'\nwith gp.profile(os.path.abspath('job')) as run: helper.wait()",
    "try:\n    with gp.profile() as failed: fail()\nexcept OSError: print(failed)\nfailed",
    "gp.sweep(lambda path: fail(), {'path': [os.path.abspath('a'), os.path.abspath('../b')]})",
    "gp.compare({'ok': int, os.path.abspath('bad'): fail}, iterations=3)",
    "gp.suite(os.path.abspath('suite.yaml'), output_dir=os.path.abspath('../out'), energy=False)",
    "gp.compare([os.path.abspath('../out')] * 2)",
    "form = gp.suite(output_dir=os.path.abspath('../out'), energy=False)\n"
    "form._text.value = open('suite.yaml').read()\nform._run()\nassert form.result\nform",
    "gp.runs()",
    "%greenprof",
    "gp.total()",
    "%greenreport",
]


@pytest.mark.slow
def test_nothing_in_a_notebooks_outputs_or_its_reports(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "helper.py").write_text("import time\ndef wait(): time.sleep(0.3)")
    (folder / "suite.yaml").write_text("runs: 1\nbenchmarks: [{operator: relu}]")
    notebook = nbclient.execute(notebook_of(*CELLS), cwd=str(folder))
    nbformat.write(notebook, folder / "work.ipynb")
    outputs = unpacked(json.dumps([[cell.outputs for cell in notebook.cells], notebook.metadata.widgets]))
    pages = [unpacked(path.read_text()) for path in (folder / "report.html", gp.report(folder / "work.ipynb"))]
    private = [
        HOST,
        USER,
        privacy.host_key(),
        tmp_path.name,
        str(Path(gp.__file__).parent),
        "site-packages",
        "ipykernel_",
    ]
    for text in (outputs, *pages):
        assert [one for one in private if one in text] == []
        assert '"file":"helper.py"' in text and "<user>@machine-" in text
    assert "made-up" not in outputs + pages[0]
