"""What resumes."""

import functools
import subprocess
import sys

import pytest

import greenprof as gp
from greenprof import clocks
from tests.support.basics import linux_only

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
