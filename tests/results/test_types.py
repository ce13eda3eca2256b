"""A type checker sees the public names, and the results that they give."""

import subprocess
import sys

import pytest

import greenprof as gp
from tests.support.basics import ROOT

PROGRAM = """
from pathlib import Path
from typing import assert_type

import greenprof as gp

AnyResult = (
    gp.Run | gp.Benchmark | gp.Comparison | gp.Analysis | gp.Sweep | gp.Suite | gp.MemoryPlan | gp.MemoryInUse
    | gp.ServerBenchmark
    | gp.Total
)
assert_type(gp.load("run.json"), AnyResult)
assert_type(gp.runs("cell 1"), AnyResult)
assert_type(gp.runs()[-1], AnyResult)
assert_type(gp.compare({"a": min, "b": max}, [1, 2], seconds=1), gp.Comparison)
assert_type(gp.compare([gp.benchmark(int), gp.benchmark(str)]), gp.Comparison)
assert_type(gp.compare([Path("before"), Path("after")]), gp.Comparison | gp.Suite)
assert_type(gp.compare().comparison, gp.Comparison | None)

# Each of these must be an error, or mypy reports that its comment is unused.
gp.profiel  # type: ignore[attr-defined]
gp.compare({"a": min, "b": max}, secunds=1)  # type: ignore[call-overload]
"""


@pytest.mark.slow
def test_mypy_knows_every_public_name_and_what_the_functions_give(tmp_path):
    pytest.importorskip("mypy")
    (path := tmp_path / "program.py").write_text(PROGRAM + "".join(f"gp.{name}\n" for name in gp.__all__))
    command = [sys.executable, "-m", "mypy", path]  # with no options, it shares the cache of `make check`
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_errors_can_be_caught_by_their_public_names(tmp_path):
    with pytest.raises(gp.ArgumentError):
        gp.runs("no run has this name")
    with pytest.raises(gp.FileError):
        gp.load(tmp_path / "missing.json")
    with pytest.raises(gp.NotApplicableError):
        gp.total([]).statement()
    assert issubclass(gp.MissingDependencyError, gp.GreenprofError)
