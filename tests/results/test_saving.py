"""save, load and the text formats."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import greenprof as gp
from greenprof.results.loading import from_dict
from tests.support.basics import HOSTILE, RELEASED

SAVED = sorted(RELEASED.glob("*-format-*.json"))


@pytest.fixture(scope="module")
def run():
    model = torch.nn.Sequential()
    model.add_module("=SUM(A1)", torch.nn.Linear(2, 2))
    model.add_module(HOSTILE, torch.nn.ReLU())
    with gp.profile(f"{HOSTILE}\n\x1b[2Jé", items=2) as run:
        model(torch.ones(2))
    return run


def test_a_loaded_run_equals_the_saved_one(run, tmp_path):
    run.save(tmp_path / "new folder/run.json")
    for copy in (gp.load(tmp_path / "new folder/run.json"), pickle.loads(pickle.dumps(run))):
        assert copy.to_dict() == run.to_dict()
        for table in ("summary", "layers", "energy", "timeline"):
            pd.testing.assert_frame_equal(getattr(copy, table), getattr(run, table))
        assert repr(copy) == repr(run)


def holds(loaded, saved):
    if isinstance(saved, dict):
        return all(holds(loaded[key], value) for key, value in saved.items() if not key.endswith("_version"))
    if isinstance(saved, list):
        return all(holds(mine, theirs) for mine, theirs in zip(loaded, saved, strict=True))
    return loaded == saved


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
@pytest.mark.slow
def test_every_released_format_opens_whole(path):
    result = gp.load(path)
    assert holds(result.to_dict(), json.loads(path.read_text()))
    assert result.name in result.to_html()
    assert result.name in result.to_markdown()


def test_changing_a_frame_does_not_change_the_result(run):
    frame = run.layers
    frame["calls"] = 0
    assert set(run.layers.calls) == {1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 2], "damaged or cut short"),
        (lambda text: "", "empty"),
        (lambda text: "a,b\n1,2", "not a greenprof result"),
        (lambda text: "[]", "not a greenprof result"),
        (lambda text: "[" * 100_000, "not a greenprof result"),
        (lambda text: "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 99'), "newer version"),
        (lambda text: text.replace('"wall_s"', '"wall"'), "wall_s is missing"),
        (lambda text: text.replace('"layers"', '"lairs"'), "layers is missing"),
        (lambda text: text.replace('"created"', '"made"'), "created is missing"),
        (lambda text: text.replace('"calls": 1', '"calls": "1"'), r"layers\[0\].calls"),
    ],
)
def test_a_bad_file_says_what_is_wrong(run, tmp_path, change, message):
    path = tmp_path / "run.json"
    run.save(path)
    path.write_text(change(path.read_text()))
    with pytest.raises(gp.GreenprofError, match=message):
        gp.load(path)


def test_an_optional_table_may_be_null(run):
    assert from_dict(run.to_dict() | {"ops": None, "lines": None}, "the file").ops.empty


def test_attributes_that_a_user_sets_do_not_spoil_the_file(run, tmp_path):
    changed = pickle.loads(pickle.dumps(run))
    changed.kind, changed.grid = "train", run.grid | {"pue": 2.0}
    changed.save(tmp_path / "run.json")
    assert gp.load(tmp_path / "run.json").grid["pue"] == 2


def test_counts_given_as_numpy_integers_can_be_saved(tmp_path):
    gp.benchmark(lambda: None, warmup=np.int64(4), iterations=np.int64(5), energy=False).save(tmp_path / "saved.json")
    assert gp.load(tmp_path / "saved.json").warmup_calls == 4


def test_the_counts_of_an_analysis_stay_whole_numbers_in_csv():
    assert ",72," in gp.analyze(torch.nn.Linear(8, 8), torch.ones(1, 8)).to_csv()


def test_a_bad_path_says_what_is_wrong(run, tmp_path):
    for action, message in [
        (lambda: gp.load(tmp_path), "folder"),
        (lambda: gp.load(tmp_path / "none.json"), "No such file"),
        (lambda: gp.load(None), "file path"),
        (lambda: run.save(tmp_path), "Cannot write"),
    ]:
        with pytest.raises(gp.GreenprofError, match=message):
            action()


def test_a_failed_save_keeps_the_old_file(run, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "run.json"
    path.write_text(old := (RELEASED / "run-format-1.json").read_text())
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(gp.GreenprofError, match="No space"):
        run.save(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == (old, [path])


@given(st.data())
def test_a_changed_value_is_refused_or_still_shows(data):
    saved = json.loads(data.draw(st.sampled_from(SAVED)).read_text())
    holder = saved
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[key], dict | list) and holder[key] and data.draw(st.booleans())):
            break
        holder = holder[key]
    holder[key] = data.draw(st.sampled_from([None, 0, -1, 1e308, float("nan"), "", "x", [], {}, [[]], True]))
    try:
        result = from_dict(saved, "the file")
    except gp.GreenprofError as error:
        assert "the file" in str(error)
    else:
        assert repr(result) and result.to_markdown() and result.to_csv()
