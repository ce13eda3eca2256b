"""A run that is saved while it goes on."""

import signal
import subprocess
import sys
import time

import pytest
import torch

import greenprof as gp
from tests.support.basics import linux_only
from tests.support.simulated_work import Timed, TimedOptimizer, batch

SCRIPT = """
import time, torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4))
while True:
    model(torch.ones(2, 4)).sum().backward()
    time.sleep(0.01)
"""


def saved_once(path, is_enough):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        if path.exists() and is_enough(run := gp.load(path)):
            return run
        time.sleep(0.05)
    raise TimeoutError


def test_a_partial_run_has_the_work_so_far_and_saving_changes_no_figure(tmp_path, monkeypatch, work):
    monkeypatch.setattr("greenprof.profiling.recording.EVERY_S", 0)
    monkeypatch.setattr("greenprof.profiling.recording._LONGEST_S", 0)
    monkeypatch.chdir(tmp_path)
    model, optimizer = torch.nn.Sequential(torch.nn.Linear(4, 4), Timed(work, 1)), TimedOptimizer(work, 4)
    with gp.profile("job", autosave="runs/job.json", memory=True) as run:
        monkeypatch.chdir("runs")
        for _ in range(5):
            model(batch()).sum().backward()
            optimizer.step()
        partial = saved_once(tmp_path / "runs/job.json", lambda run: run.wall_s == 35 and len(run.steps) == 5)
    assert (partial.name, partial.status, partial.backward_s, set(partial.layers.calls)) == ("job", "running", 10, {5})
    assert partial.peak_tensor_bytes and "Saved before the block ended" in repr(partial)
    assert "partial = saved_once" in " ".join(partial.notes)
    assert gp.load("job.json").to_dict() == run.to_dict()
    assert (run.status, list(run.steps.wall_s), run.layers.self_s.sum()) == ("ok", [7] * 5, 5)


def test_a_bad_path_is_refused_before_the_work_and_a_late_failure_is_a_note(tmp_path):
    (tmp_path / "file").touch()
    for path, message in [(tmp_path, "folder"), (tmp_path / "file/run.json", "Cannot write"), ("a.html", "JSON")]:
        with pytest.raises(gp.GreenprofError, match=message), gp.profile(autosave=path):
            pytest.fail("the block ran")
    with gp.profile(autosave=tmp_path / "later") as run:
        (tmp_path / "later").mkdir()
    assert any("was not saved" in note for note in run.notes)


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize(("name", "status", "code"), [("SIGKILL", "running", -9), ("SIGTERM", "interrupted", 143)])
def test_the_command_leaves_a_run_when_it_is_killed(tmp_path, name, status, code):
    (tmp_path / "job.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "greenprof", "run", "--output", tmp_path / "run.json", tmp_path / "job.py"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            saved_once(tmp_path / "run.json", lambda run: len(run.layers))
        finally:
            process.send_signal(getattr(signal, name))
    run = gp.load(tmp_path / "run.json")
    assert (process.returncode, run.status, run.layers.calls.min() > 0) == (code, status, True)


def test_the_command_finds_an_unwritable_output_before_the_script_runs(cli, tmp_path):
    (tmp_path / "job.py").write_text("open('ran', 'w')")
    status, _, errors = cli("run --output job.py/run.html job.py")
    assert (status, "Cannot write" in errors, (tmp_path / "ran").exists()) == (2, True, False)
