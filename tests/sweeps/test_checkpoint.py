"""What resumes."""

import contextlib
import functools
import pickle
import re
import subprocess
import sys

import pytest

import greenprof as gp
from greenprof._util import clocks
from tests.support.basics import linux_only
from tests.support.kernels import Kernel

sweep = functools.partial(gp.sweep, iterations=6, warmup=1)


def sleeper(ms, tag=None):
    return lambda: clocks.current.sleep(ms / 1e3)


SCRIPT = """
import os, signal, sys, greenprof as gp
def build(n):
    with open("log", "a") as log:
        log.write(str(n))
    if n == 2 and sys.argv[1] != "live":
        os.kill(os.getpid(), getattr(signal, sys.argv[1]))
    return int
signal.signal(signal.SIGINT, signal.default_int_handler)
gp.sweep(build, {"n": [1, 2, 3]}, objective="peak_rss_bytes", checkpoint="sweep.json", iterations=2)
"""


@linux_only
@pytest.mark.parametrize(
    ("lives", "log", "status"),
    [
        (["SIGKILL", "live", "live"], "1223", "ok"),
        (["SIGKILL"] * 3, "1223", "failed"),
        (["SIGINT", "SIGINT", "live"], "12223", "ok"),
    ],
)
@pytest.mark.slow
def test_the_same_call_resumes(lives, log, status, tmp_path):
    for life in lives:
        subprocess.run([sys.executable, "-c", SCRIPT, life], cwd=tmp_path, capture_output=True)
    result = gp.load(tmp_path / "sweep.json")
    assert ((tmp_path / "log").read_text(), list(result.table.status), result.complete) == (
        log,
        ["ok", status, "ok"],
        True,
    )


def test_another_sweeps_checkpoint_or_another_file_is_left_alone(tmp_path):
    sweep(sleeper, {"ms": [1]}, checkpoint=(path := tmp_path / "sweep.json"))
    (notes := tmp_path / "notes.txt").write_text("mine")
    before = path.read_text()
    for build, space, options in [
        (sleeper, [2], {}),
        (lambda ms: int, [1], {}),
        (sleeper, [1], {"objective": "p95_s"}),
    ]:
        with pytest.raises(gp.GreenprofError, match="another sweep"):
            sweep(build, {"ms": space}, checkpoint=path, **options)
    with pytest.raises(gp.GreenprofError, match="left as it is"):
        sweep(sleeper, {"ms": [1]}, checkpoint=notes)
    assert (path.read_text(), notes.read_text()) == (before, "mine")


def test_a_finished_checkpoint_may_be_read_only(tmp_path):
    first = sweep(sleeper, {"ms": [1]}, checkpoint=(path := tmp_path / "sweep.json"))
    path.chmod(0o444)
    assert sweep(sleeper, {"ms": [1]}, checkpoint=path).table.equals(first.table)


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_an_interrupt_says_how_to_resume_and_that_works(has_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    built = []

    def build(n):
        built.append(n)
        if built == [1, 2, 3]:
            raise KeyboardInterrupt
        return int

    call = functools.partial(sweep, build, {"n": [1, 2, 3]}, objective="peak_rss_bytes", name="sizes")
    with pytest.raises(KeyboardInterrupt) as caught:
        call(checkpoint="sweep.json" if has_checkpoint else None)
    (advice,) = pickle.loads(pickle.dumps(caught.value)).__notes__
    assert "after 2 trials" in advice
    if has_checkpoint:
        assert "from sweep.json, run the same call again" in advice
    else:
        eval(re.search(r"greenprof\.\S+", advice)[0], {"greenprof": gp})
    assert (call(checkpoint="sweep.json").complete, built) == (True, [1, 2, 3, 3])


@pytest.mark.slow
def test_stop_in_a_notebook_gives_advice_in_place_of_a_traceback(tmp_path):
    with contextlib.closing(Kernel()) as kernel:
        reply = kernel.run(
            "import signal, greenprof as gp\n"
            "def build(n):\n"
            "    return int if n == 1 else signal.raise_signal(signal.SIGINT)\n"
            f"gp.sweep(build, {{'n': [1, 2]}}, iterations=2, checkpoint={str(tmp_path / 'sweep.json')!r})"
        )
    (error,) = reply.contents("error")
    assert (reply.status, error["ename"]) == ("error", "KeyboardInterrupt")
    assert error["traceback"] == [
        "The sweep was interrupted after 1 trial.",
        f"To resume it from {tmp_path / 'sweep.json'}, run the same call again.",
    ]
