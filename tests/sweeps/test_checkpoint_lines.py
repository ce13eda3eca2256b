"""The checkpoint of a running sweep, which grows by a line at a time."""

import errno
import os
import shutil

import numpy as np
import pytest
from torch import nn

import greenprof as gp
from tests.support.basics import ROOT

QUICK = {"objective": "median_s", "warmup": 0, "iterations": 1, "energy": False}


def test_it_only_grows_opens_with_a_torn_line_and_ends_as_a_saved_sweep(tmp_path, clock):
    path, seen = tmp_path / "sweep.json", []

    def build(seconds):
        seen.append(path.read_text())
        return lambda: clock.sleep(seconds)

    gp.sweep(build, {"seconds": [3, 1, 2, 4]}, checkpoint=path, **QUICK)
    assert seen[3].startswith(seen[2]) and len(seen[3].splitlines()) == 1 + 2 * 3 + 1
    assert gp.load(path).complete and gp.load(path).to_dict()["format_version"] == 1
    path.write_text(seen[3] + '{"trial": {"posi')
    running = gp.load(path)
    assert (running.complete, running.best, list(running.table.median_s)) == (
        False,
        {"seconds": 1},
        pytest.approx([3, 1, 2]),
    )
    assert len(gp.sweep(build, {"seconds": [3, 1, 2, 4]}, checkpoint=path, **QUICK).table) == 4
    path.write_text(seen[3].replace('{"begun"', '{"beg', 1))
    with pytest.raises(gp.GreenprofError, match="damaged"):
        gp.load(path)


def test_the_kept_file_of_format_2_opens(tmp_path):
    sweep = gp.load(shutil.copy(ROOT / "tests/data/format-2-checkpoint.json", tmp_path))
    assert (list(sweep.table.seconds), sweep.best) == ([3, 1], {"seconds": 1})


def test_a_full_disk_does_not_count_against_the_trial(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def build(size):
        if is_filling:
            monkeypatch.setattr(os, "fsync", full)
        return int

    for is_filling in (True, True):  # noqa: B007
        with pytest.raises(gp.GreenprofError, match="No space"):
            gp.sweep(build, {"size": [1]}, checkpoint=tmp_path / "c", **QUICK)
        monkeypatch.undo()
    is_filling = False
    assert list(gp.sweep(build, {"size": [1]}, checkpoint=tmp_path / "c", **QUICK).table.status) == ["ok"]


@pytest.mark.parametrize(
    "builds",
    [
        [(np.sum, np.ones((1, 2))), (np.sum, np.ones((1, 2000)))],
        [(lambda x: x + 1, np.ones((1, 2))), (lambda x: x * 3, np.ones((1, 2)))],
        [(nn.Linear(2, 2), (1, 2)), (nn.Linear(2, 200), (1, 2))],
        [(lambda model: lambda: (model, (1, 2)))(nn.Linear(2, width)) for width in (2, 200)],
    ],
)
def test_another_models_checkpoint_is_not_resumed(tmp_path, builds):
    first, second = builds
    for _ in range(2):
        gp.sweep(first, {"batch_size": [1]}, checkpoint=tmp_path / "c", **QUICK)
    with pytest.raises(gp.GreenprofError, match="model or input differs"):
        gp.sweep(second, {"batch_size": [1]}, checkpoint=tmp_path / "c", **QUICK)
