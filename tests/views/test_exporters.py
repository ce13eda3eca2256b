"""CSV, Markdown, text and traces."""

import csv
import io
import json
import pickle
import threading

import pytest
import torch
from torch import nn

import greenprof as gp
from tests.fakes.layers import Sleep
from tests.support.basics import HOSTILE


def test_the_trace_has_nested_layers_threads_and_counters(powercap):
    model = nn.Sequential(Sleep(0.1), nn.ReLU())
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 50}), gp.profile() as run:
        model(torch.ones(1))
        thread = threading.Thread(target=model[1], args=[torch.ones(1)])
        thread.start()
        thread.join()
    sent = pickle.loads(pickle.dumps(run))  # as between ranks, and before its spans have been read
    assert sent.to_trace() == run.to_trace()
    events = json.loads(run.to_trace())["traceEvents"]
    _, outer, sleep, _, threaded = (event for event in events if event["ph"] == "X")
    assert (
        outer["ts"] <= sleep["ts"] <= sleep["ts"] + 100_000 <= sleep["ts"] + sleep["dur"] <= outer["ts"] + outer["dur"]
    )
    assert threaded["tid"] != outer["tid"]
    assert {event["name"] for event in events if event["ph"] == "C"} >= {"package-0 Power (W)", "Memory (RSS) (B)"}


@pytest.fixture(scope="module")
def run():
    model = torch.nn.Sequential()
    model.add_module("=SUM(A1)", torch.nn.Linear(2, 2))
    model.add_module(HOSTILE, torch.nn.ReLU())
    with gp.profile(f"{HOSTILE}\n\x1b[2Jé", items=2) as run:
        model(torch.ones(2))
    return run


def test_csv_holds_plain_values_and_no_formula(run):
    summary = {row["metric"]: row for row in csv.DictReader(io.StringIO(run.to_csv()))}
    assert float(summary["wall_s"]["value"]) == run.wall_s
    assert (summary["energy_j"]["value"], summary["energy_j"]["source"]) == ("", "unknown")
    assert summary["wall_s"]["name"] == run.name
    rows = list(csv.DictReader(io.StringIO(run.to_csv(table="layers"))))
    assert [(row["layer"], row["calls"]) for row in rows] == [("", "1"), ("'=SUM(A1)", "1"), (HOSTILE, "1")]
    with pytest.raises(gp.GreenprofError, match="Did you mean 'layers'"):
        run.to_csv(table="layer")


def test_names_stay_text_in_markdown(run):
    from markdown_it import MarkdownIt

    rendered = MarkdownIt("commonmark").enable("table").render(run.to_markdown())
    assert ">&lt;/script&gt;&lt;b&gt;x&lt;/b&gt; | $a$ *y* `z`</td>" in rendered
    assert "<b>" not in rendered


def test_names_cannot_drive_a_terminal(run):
    assert "\x1b" not in repr(run) + repr(gp.runs())


def test_a_terminal_is_told_why_energy_is_unknown_and_a_panels_headline_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("GREENPROF_POWERCAP_ROOT", str(tmp_path))
    with gp.profile() as run:
        pass
    if run.energy_status != "unavailable":
        pytest.skip("This machine has another sensor.")
    assert "Energy was not measured" in str(run)
    assert "Energy was not measured" not in run.to_html()


def test_an_imported_file_without_energy_is_not_said_to_lack_a_sensor(tmp_path):
    (tmp_path / "phone.csv").write_text("latency_ms\n12\n13\n")
    text = str(gp.load(tmp_path / "phone.csv"))
    assert ("The file has no energy" in text, "sensor" in text) == (True, False)
