"""Bytes as text, and files that must not be replaced."""

import contextlib
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import nbformat
import pytest

import greenprof as gp
from greenprof._util.files import decoded
from tests.support.basics import RELEASED, ROOT, linux_only, sleep_profiled
from tests.support.kernels import notebook_of

# A statistical detector misreads each of these in one encoding or another.
TEXTS = ["latency µs\n1\n", "model;latency_ms\nмодель;1\n", "name,ÀÉÎÕÜ×–€\n", '{"a": "\x1b[31m ███▌"}', "runs: 5\x1a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", TEXTS)
def test_unicode_with_or_without_a_bom(text, encoding):
    assert decoded(text.encode(encoding)) == text


@pytest.mark.parametrize("text", [TEXTS[0], TEXTS[2]])
def test_windows_1252(text):
    assert decoded(text.encode("cp1252")) == text


def test_big_endian_with_a_bom():
    assert decoded("\ufeffµs".encode("utf-16-be")) == "µs"


def test_a_byte_that_windows_1252_leaves_undefined(caplog):
    assert decoded(b"latency \xb5s,\x81") == "latency µs,\x81"
    assert not caplog.records


@pytest.mark.parametrize("method", ["save", "to_csv", "to_markdown"])
def test_a_read_only_file_is_left_alone_even_through_a_link(method, tmp_path):
    (kept := tmp_path / "kept").write_text("mine")
    kept.chmod(0o444)
    (link := tmp_path / "link").symlink_to(kept)
    for path in (kept, link):
        with pytest.raises(gp.GreenprofError, match="read-only"):
            getattr(sleep_profiled(0), method)(path)
    assert (kept.read_text(), sorted(tmp_path.iterdir())) == ("mine", [kept, link])


def test_a_suite_finds_a_read_only_output_before_it_runs(tmp_path):
    (tmp_path / "suite.yaml").write_text("benchmarks: [{operator: relu}]")
    (tmp_path / "suite.json").touch(0o444)
    with pytest.raises(gp.GreenprofError, match="read-only"):
        gp.suite(tmp_path / "suite.yaml", output_dir=tmp_path)
    assert not (tmp_path / "summary.csv").exists()


WRITERS = {
    "save": lambda run, path: run.save(path),
    "to_csv": lambda run, path: run.to_csv(path),
    "timeline": lambda run, path: run.to_csv(path, table="timeline"),
    "to_markdown": lambda run, path: run.to_markdown(path),
    "to_html": lambda run, path: run.to_html(path),
    "to_trace": lambda run, path: run.to_trace(path),
    "report": lambda run, path: gp.report(run, path),
}
OTHERS_FILES = {
    "train.py": "import torch\n",
    "config.json": '{"lr": 0.1, "format": "greenprof"}',
    "trace.json": '{"traceEvents":[{"ph":"X","name":"aten::relu"}]}',
    "index.html": '<!DOCTYPE html>\n<html lang="en"><head><title>On greenprof</title></head></html>',
    "notes.txt": "# Results\n\nname,value\n",
}
SUITE = "runs: 1\nbenchmarks: [{name: a, operator: relu}]\n"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("greenprof.suites.output_folder._png", lambda chart: b"\x89PNG")
    return tmp_path


@pytest.fixture
def run(clock):
    return sleep_profiled(0.1)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", OTHERS_FILES)
@pytest.mark.parametrize("writer", WRITERS)
def test_another_programs_file_is_never_replaced(here, run, writer, name):
    Path(name).write_text(OTHERS_FILES[name])
    with pytest.raises(gp.GreenprofError, match="did not write"):
        WRITERS[writer](run, name)
    assert contents(here) == {name: OTHERS_FILES[name].encode()}


@pytest.mark.parametrize("writer", WRITERS)
def test_an_empty_file_and_our_own_are_replaced_whatever_their_name(here, run, writer):
    Path("out").touch()
    for _ in range(2):
        before = os.stat("out").st_ino
        WRITERS[writer](run, "out")
        assert os.stat("out").st_ino != before and os.listdir() == ["out"]


@pytest.mark.parametrize("name", ["a.csv", "a.md", "A.CSV"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_named_csv_or_markdown_file_gives_way_only_to_its_own_format(here, run, writer, name):
    Path(name).write_text("mine")
    with contextlib.suppress(gp.GreenprofError):
        WRITERS[writer](run, name)
    replacers = ["to_markdown"] if name == "a.md" else ["to_csv", "timeline"]
    assert (Path(name).read_text() != "mine") == (writer in replacers)


def test_a_link_does_not_make_a_script_a_csv(here, run):
    Path("train.py").write_text("pass")
    Path("out.csv").symlink_to("train.py")
    with pytest.raises(gp.GreenprofError, match="did not write"):
        run.to_csv("out.csv")


def test_measurements_are_not_replaced_by_their_own_summary_but_a_result_can_be_saved_again(here, run):
    Path("phone.csv").write_text("latency_ms\n1.5\n")
    with pytest.raises(gp.GreenprofError, match="an input"):
        gp.load("phone.csv").to_csv("phone.csv")
    run.save("run.json")
    (loaded := gp.load("run.json")).name = "renamed"
    loaded.save("run.json")
    assert gp.load("run.json").name == "renamed"


@pytest.mark.parametrize(
    "line",
    [
        "compare a.csv b.csv -o b.csv",
        "compare a.csv b.csv -o link.csv",
        "compare run.json run.json -o run.json",
        "compare old new -o new/summary.csv",
        "report run.json --html run.json",
        "run -o a.csv job.py a.csv",
        "run -o a.csv job.py --data=a.csv",
        "run -o job.py job.py",
        "inspect m.onnx -o m.onnx",
        "benchmark m.onnx -o m.onnx",
        "optimize job:build --weights run.json -o run.json",
        "system-info --replay trace.json -o trace.json",
    ],
)
def test_a_command_refuses_to_replace_its_input_before_it_starts(cli, here, run, line):
    for name in ("a.csv", "b.csv", "m.onnx"):
        Path(name).write_text("latency_ms\n1.5\n")
    os.link("a.csv", "link.csv")
    Path("job.py").write_text("open('ran', 'w')")
    run.save("run.json")
    shutil.copy(ROOT / "tests/data/sensor-trace-format-1.json", "trace.json")
    for folder in ("old", "new"):
        shutil.copytree(RELEASED / "suite-folder-format-1", folder)
    before = contents(here)
    status, out, errors = cli(line)
    assert (status, out, "it is an input" in errors, contents(here)) == (2, "", True, before)


def test_long_work_does_not_start_if_its_file_is_taken(cli, here, monkeypatch):
    Path("config.json").write_text('{"lr": 0.1}')
    nbformat.write(notebook_of("open('ran', 'w')"), "work.ipynb")
    with pytest.raises(gp.GreenprofError, match="did not write"), gp.profile(autosave="config.json"):
        pytest.fail("the block ran")
    with pytest.raises(gp.GreenprofError, match="left as it is"):
        gp.sweep(lambda n: pytest.fail("a trial ran"), {"n": [1]}, checkpoint="config.json")
    with pytest.raises(gp.GreenprofError, match="did not write"):
        gp.report("work.ipynb", "config.json", execute=True)
    monkeypatch.setattr("greenprof.cli.system_info._record", lambda: pytest.fail("the check ran"))
    assert cli("system-info --check -o config.json")[0] == 2
    assert sorted(os.listdir()) == ["config.json", "work.ipynb"]


def test_a_report_that_nobody_named_takes_a_free_name_and_keeps_it(here, run):
    nbformat.write(notebook_of("1"), "work.ipynb")
    for name in ("report.html", "work.html"):
        Path(name).write_text("<p>mine</p>")
    assert [gp.report(source).name for source in (run, run, "work.ipynb")] == ["report-2.html"] * 2 + ["work-2.html"]
    assert Path("report.html").read_text() == Path("work.html").read_text() == "<p>mine</p>"


@pytest.mark.parametrize("name", ["report.md", "summary.csv", "suite.json", "latency_plot.png"])
def test_a_suite_keeps_out_of_a_folder_with_anothers_files(here, name):
    Path("results").mkdir()
    Path("results", name).write_text("mine")
    Path("suite.yaml").write_text(SUITE)
    with pytest.raises(gp.GreenprofError, match=f"{name}.*Give another output_dir"):
        gp.suite("suite.yaml", output_dir="results")
    assert [gp.suite("suite.yaml", energy=False).output_dir for _ in range(2)] == ["results-2"] * 2
    assert contents(here / "results") == {name: b"mine"}


def test_a_suite_does_not_vouch_for_what_a_link_in_its_folder_leads_to(here):
    shutil.copytree(RELEASED / "suite-folder-format-1", "results")
    Path("thesis.md").write_text("mine")
    Path("results/report.md").unlink(missing_ok=True)
    Path("results/report.md").symlink_to(here / "thesis.md")
    Path("suite.yaml").write_text(SUITE)
    with pytest.raises(gp.GreenprofError, match="did not write"):
        gp.suite("suite.yaml", output_dir="results", energy=False)
    assert Path("thesis.md").read_text() == "mine"


def test_a_comparison_of_folders_takes_free_names(cli, here):
    shutil.copytree(RELEASED / "suite-folder-format-1", "new")
    Path("new/comparison.md").write_text("my notes")
    for _ in range(2):
        assert "Wrote comparison-2.csv and comparison-2.md in new" in cli("compare new new")[2]
    assert Path("new/comparison.md").read_text() == "my notes"


def test_a_pipe_is_written_to_and_stays(here, run):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    text = run.to_csv("pipe")
    assert (os.read(reader, 1 << 16).decode(), Path("pipe").is_fifo()) == (text, True)
    os.close(reader)


@linux_only
def test_output_that_a_shell_appends_to_a_log_is_appended(here, run):
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        text = run.to_markdown(f"/dev/fd/{log.fileno()}")
    assert Path("log").read_text() == "earlier\n" + text


KILLED = """
    import os, psutil, sys
    from greenprof._util.files import write_atomically
    sys.platform = {platform!r}
    os.fsync = lambda _: os.kill(os.getpid(), 9)
    write_atomically("run.json", "half")
"""


@linux_only
@pytest.mark.slow
def test_a_process_that_is_killed_while_it_writes_leaves_nothing(here):
    try:
        os.close(os.open(here, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("This file system has no files without a name.")
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(KILLED.format(platform="linux"))])
    assert (done.returncode, os.listdir()) == (-9, [])


@linux_only
@pytest.mark.slow
def test_elsewhere_the_next_write_removes_what_it_left_but_no_draft_in_use(here, run):
    code = textwrap.dedent(KILLED.format(platform="darwin"))
    with subprocess.Popen([sys.executable, "-c", code]) as killed:
        pass
    (left,) = os.listdir()
    in_use = left.replace(f"-{killed.pid}-", f"-{os.getpid()}-")
    recent, old = (f".greenprof-{digit * 12}.tmp" for digit in "ab")  # as release 0.2 named them
    for name in (in_use, recent, old):
        Path(name).touch()
    os.utime(old, (0, 0))
    run.save("run.json")
    assert set(os.listdir()) == {in_use, recent, "run.json"}
