"""No fault in a chart library can harm the user's process."""

import base64
import functools
import gzip
import json
import os
import signal
import threading
import time

import psutil
import pytest

import greenprof as gp
from greenprof.views.charts import drawing
from greenprof.views.page import Chart, Page, Paragraph, Tab
from greenprof.views.pages.registry import page_of
from greenprof.views.renderers import viewer
from tests.support.basics import linux_only, run_python


@pytest.fixture
def worker():
    yield (own := drawing.Worker())
    own.stop()


def has_ended(process):
    deadline = time.monotonic() + 30
    try:
        while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.02)
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def blocks_of(tabs):
    return [
        block
        for tab in json.loads(gzip.decompress(base64.b64decode(viewer.pack(Page(title="", tabs=tabs)))))["tabs"]
        for block in tab["blocks"]
    ]


def test_an_abort_costs_one_chart_and_nothing_else(saved_run):
    good = page_of(saved_run).charts()[0]
    tab = Tab("Charts", lambda: [Chart("Bad", functools.partial(os.abort)), good, Paragraph("The end.")])
    left_out, drawn, last = blocks_of([tab])
    assert "“Bad” is left out" in left_out["html"] and "crashed" in left_out["html"]
    assert drawn["svg"].startswith("<svg")
    assert "The end." in last["html"]


def test_a_hang_is_ended_and_the_next_call_works(worker, monkeypatch):
    first = worker.call(os.getpid)
    with monkeypatch.context() as patch, pytest.raises(drawing.DrawingError, match=r"more than 0\.2 s"):
        patch.setattr(drawing, "TIMEOUT_S", 0.2)
        worker.call(time.sleep, 600)
    assert worker.call(os.getpid) not in (first, os.getpid())


@linux_only
def test_an_interrupt_stops_the_drawing(worker):
    process = psutil.Process(worker.call(os.getpid))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
        worker.call(time.sleep, 600)
    assert has_ended(process)
    assert worker.call(abs, -3) == 3


def test_what_a_library_prints_does_not_spoil_the_answer(worker):
    assert worker.call(os.write, 1, b"noise") == 5


def test_a_profile_does_not_count_the_worker_as_a_child(worker):
    worker.call(os.getpid)
    assert worker.process not in psutil.Process().children(recursive=True)


@linux_only
def test_a_fork_has_its_own_worker_and_none_outlives_its_process():
    printed = run_python("""
        import os
        from greenprof.views.charts import drawing
        first = drawing.worker().call(os.getpid)
        if not os.fork():
            print(drawing.worker().call(os.getpid), flush=True)
            os._exit(0)
        os.wait()
        print(first, drawing.worker().call(os.getpid), flush=True)
        os._exit(0)
    """)
    forked, before, after = map(int, printed.split())
    assert forked != before == after
    assert all(not psutil.pid_exists(pid) or has_ended(psutil.Process(pid)) for pid in (forked, before))


def test_a_missing_library_is_named_and_the_tables_remain(saved_run, tmp_path, monkeypatch):
    (tmp_path / "altair.py").write_text("raise ModuleNotFoundError(name='altair')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(drawing, "_workers", {})
    blocks = blocks_of(page_of(saved_run).tabs)
    drawing.worker().stop()
    assert any("pip install altair" in block.get("html", "") for block in blocks)
    assert "explorer" in [block["kind"] for block in blocks]


def test_a_fault_in_one_tab_leaves_the_others():
    broken, sound = blocks_of([Tab("Broken", lambda: 1 / 0), Tab("Sound", lambda: [Paragraph("Here.")])])
    assert "ZeroDivisionError" in broken["html"] and "Here." in sound["html"]


def test_nothing_is_drawn_while_a_later_block_is_measured(saved_run):
    saved_run.to_html()
    process = drawing.worker().process
    before = sum(process.cpu_times()[:2])
    with gp.profile():
        time.sleep(1)
    assert sum(process.cpu_times()[:2]) - before < 0.2
