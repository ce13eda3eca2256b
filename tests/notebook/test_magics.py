"""%%greenprofile in a real kernel: the body runs exactly as a plain cell's would."""

import re
import subprocess
import sys
import time

import nbclient
import nbformat
import pytest
import vl_convert
from IPython.core.error import UsageError

import greenprof as gp
from greenprof.notebook import flags
from greenprof.results.embedding import MIME
from tests.fakes.cgroups import limit_memory
from tests.support.kernels import WIDGET, Kernel, notebook_of


@pytest.fixture(scope="module")
def kernel():
    kernel = Kernel()
    kernel.run("%load_ext greenprof\nimport asyncio, threading, time\nimport greenprof as gp")
    yield kernel
    kernel.close()


def panels(reply):
    summaries = [html for html in reply.shown("text/html") if "Wall time" in html]
    assert len(summaries) == len(reply.shown(WIDGET))
    return len(summaries)


def traceback_of(reply):
    (error,) = reply.contents("error")
    return re.sub(r"\x1b\[[\d;]*m|In\[\d+\]", "", "\n".join(error["traceback"]))


@pytest.mark.parametrize("failure", ["1 / 0", "undefined_name"])
@pytest.mark.slow
def test_an_error_fails_the_cell_with_the_editors_line_numbers(kernel, failure):
    reply = kernel.run(f"%%greenprofile failing\nx = 1\n\n{failure}")
    assert (reply.status, panels(reply)) == ("error", 1)
    assert f"----> 4 {failure}" in traceback_of(reply)
    assert "File " not in traceback_of(reply)
    assert "_greenprof" not in traceback_of(reply)
    assert kernel.value("gp.runs('failing').status") == "error"


@pytest.mark.slow
def test_formatting_the_traceback_or_the_value_is_not_timed(kernel):
    kernel.run("class Slow(Exception):\n    def __str__(self): time.sleep(1); return ''\n    __repr__ = __str__")
    for body in ("Slow()", "raise Slow()"):
        kernel.run(f"%%greenprofile slow --quiet\n{body}")
        assert kernel.value("gp.runs('slow').wall_s") < 1


@pytest.mark.slow
def test_an_interrupt_cancels_queued_cells_and_keeps_the_run(kernel):
    sleeping = kernel.client.execute("%%greenprofile stopped\nprint('asleep', flush=True)\ntime.sleep(30)")
    queued = kernel.client.execute("queued_cell_ran = True")
    while kernel.client.get_iopub_msg(timeout=60)["msg_type"] != "stream":
        pass
    time.sleep(0.3)
    kernel.manager.interrupt_kernel()
    assert (kernel.collect(sleeping).status, kernel.collect(queued).status) == ("error", "aborted")
    assert kernel.value("[gp.runs('stopped').status, 'queued_cell_ran' in dir()]") == ["interrupted", False]
    assert kernel.value("[t.name for t in gp._util.threads.running]") == []


def test_variables_persist_and_the_value_shows_once(kernel):
    reply = kernel.run("%%greenprofile\nx = 2\nprint('hi')\nx")
    count = reply.contents("execute_result")[0]["execution_count"]
    assert (reply.values, reply.printed, panels(reply)) == (["2"], "hi\n", 1)
    assert kernel.value(f"[x, _, Out[{count}], gp.runs()[-1].name]") == [2, 2, 2, f"cell {count}"]


@pytest.mark.parametrize(
    "body",
    [
        "",
        "# a comment",
        "3;",
        "!echo shell",
        "%pwd",
        "    y = 4\n    y",
        "%%capture\nprint('hidden')",
        "\n%%capture\nprint('hidden')",
        "from __future__ import annotations\ndef f(a: missing): pass\n5",
        "for i in range(2):\n    i",
        "'{x} $x'",
        "get_ipython().run_cell('6').result",
        "%load_ext greenprof",
    ],
)
@pytest.mark.slow
def test_a_body_behaves_as_a_plain_cell(kernel, body):
    plain, profiled = kernel.run(body), kernel.run(f"%%greenprofile\n{body}")
    assert (profiled.status, profiled.values, profiled.printed) == (plain.status, plain.values, plain.printed)
    assert (plain.status, panels(profiled)) == ("ok", 1)


def test_await_runs(kernel):
    assert kernel.run("%%greenprofile -o awaited --quiet\nawait asyncio.sleep(0.1)").shown("text/html") == []
    assert kernel.value("awaited.wall_s") >= 0.099


def test_it_may_stand_under_another_magic(kernel):
    reply = kernel.run("%%capture captured\n%%greenprofile under\nprint('hidden')")
    assert (reply.printed, kernel.value("[captured.stdout, gp.runs('under').status]")) == ("", ["hidden\n", "ok"])


@pytest.mark.parametrize("again", ["%load_ext greenprof", "%reload_ext greenprof"])
def test_loading_again_gives_one_panel(kernel, again):
    kernel.run(again)
    assert panels(kernel.run("%%greenprofile\npass")) == 1


def test_flags_and_names(kernel):
    kernel.run('%%greenprofile it\'s {x} "a  b" --no-layers -o out --no-energy --quiet\npass')
    assert kernel.value("[out.name, out.outside_s, out.energy_status]") == ["it's {x} a  b", None, "off"]


@pytest.mark.parametrize(
    "header", ["%%greenprofile --nope\n", "%%greenprofile -o 1x\n", "%%greenprofile -o\n", "%greenprofile --nope "]
)
def test_a_wrong_flag_gives_usage_and_runs_nothing(kernel, header):
    reply = kernel.run(f"{header}print('ran')")
    assert reply.status == "error"
    assert "usage: %%greenprofile" in reply.printed
    assert "ran\n" not in reply.printed


def test_a_syntax_error_records_no_run(kernel):
    reply = kernel.run("%%greenprofile broken\nx = (")
    assert (reply.status, panels(reply)) == ("error", 0)


def test_the_line_magic_gives_the_value_and_sees_locals(kernel):
    reply = kernel.run("%greenprofile -o line {'a': -x}['a']")
    assert (reply.values, panels(reply), kernel.value("line.status")) == (["-2"], 1, "ok")
    assert kernel.run("def f(n):\n    v = %greenprofile --quiet n + 1\n    return v\nf(1)").values == ["2"]
    assert kernel.run("get_ipython().run_cell_magic('greenprofile', '--quiet', 'z = 7\\nz')").values == ["7"]


@pytest.mark.slow
def test_the_progress_line_comes_back_after_clear_output(kernel):
    cell = (
        "%%greenprofile\nimport IPython\nIPython.display.clear_output(wait=True)\nprint(1, flush=True)\ntime.sleep(3)"
    )
    assert any("Profiling" in one["data"].get("text/plain", "") for one in kernel.run(cell).contents("display_data"))


@pytest.mark.slow
def test_a_long_cell_shows_its_progress_and_then_clears_it(kernel):
    reply = kernel.run("%%greenprofile\nprint('\\r1/2', end='', flush=True)\ntime.sleep(3.2)\nprint('\\r2/2')")
    updates = [content["data"] for content in reply.contents("update_display_data")]
    assert re.match(r"Profiling: [\d.]+ s · memory [\d.]+ MiB", updates[0]["text/plain"])
    assert "Now at line 3 (time.sleep(3.2))" in updates[0]["text/plain"]
    assert updates[-2] == {}  # the last is that of the tabs
    outputs = [message["msg_type"] for message in reply.messages if message["msg_type"] in ("stream", "display_data")]
    assert outputs[:3] == ["display_data", "stream", "stream"]  # nothing comes between the two drafts of the line


@pytest.mark.slow
@pytest.mark.parametrize(
    "header", ["%%greenprofile -o drawn\n", "%%capture\n%%greenprofile -o drawn\n", "%greenprofile -o drawn "]
)
@pytest.mark.parametrize("step", ["display.page_of", "charts.drawing.Worker._exchange"])
def test_stop_while_the_run_is_drawn_keeps_it_and_stops_the_queue(kernel, header, step, tmp_path):
    kernel.run(f"""from unittest import mock
def stalled(*arguments):
    open({str(tmp_path / "drawing")!r}, "w").close()
    while True: time.sleep(0.05)
stall = mock.patch("greenprof.views.{step}", stalled)
stall.start()
drawn = None""")
    drawing, queued = kernel.client.execute(f"{header}time.sleep(0.3)"), kernel.client.execute("1")
    deadline = time.monotonic() + 120
    while not (tmp_path / "drawing").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    kernel.manager.interrupt_kernel()
    reply, after = kernel.collect(drawing), kernel.collect(queued)
    kernel.run("stall.stop()")
    assert (reply.status, after.status, reply.printed) == ("error", "aborted", "")
    assert [error["ename"] for error in reply.contents("error")] == ["KeyboardInterrupt"]
    assert kernel.value("[drawn.status, drawn is gp.runs()[-1]]") == ["ok", True]
    assert panels(kernel.run("%%greenprofile\npass")) == 1


@pytest.mark.slow
def test_a_notebook_carries_no_chart_library():
    notebook = nbclient.execute(notebook_of("%load_ext greenprof", *["%%greenprofile\nsum(range(10**6))"] * 3))
    saved = nbformat.writes(notebook)
    assert saved.count(f'"{MIME}": "') == 3
    assert len(saved) < len(vl_convert.javascript_bundle()) / 2


def test_a_terminal_gets_text(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    typed = "%load_ext greenprof\n%%greenprofile typed\nx = 6\nx * 7\n\n\n"
    command = [sys.executable, "-m", "IPython", "--simple-prompt", "--no-banner", "--colors=nocolor"]
    shown = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=120).stdout
    assert re.search(r"Out\[2\]: 42\s+typed .*\n\s+Wall time", shown, re.DOTALL)
    assert "Tabs" not in shown


def test_exact_is_a_flag_and_no_part_of_the_name():
    given = flags.parse("first try --exact")
    assert (given.name, given.options.layers) == ("first try", "exact")
    with pytest.raises(UsageError, match="--no-layers"):
        flags.parse("--exact --no-layers")


def test_items_and_roofline_are_flags_of_both_forms():
    header, statement = flags.split_statement("--items 32 --roofline model(batch)")
    options = flags.parse(header).options
    assert (options.items, options.roofline, statement) == (32, True, "model(batch)")
    for line, problem in [
        ("--items 0", "above zero"),
        ("--items many", "many"),
        ("--roofline --no-layers", "cannot go"),
    ]:
        with pytest.raises(UsageError, match=problem):
            flags.parse(line)


@pytest.mark.slow
def test_near_the_containers_limit_the_last_output_explains_a_death(kernel, tmp_path):
    root, own = limit_memory(tmp_path, 1 << 30, used=990 << 20)
    kernel.run(f"""import torch
from pathlib import Path
from unittest import mock
limited = mock.patch.multiple("greenprof.system.memory_limit", CGROUP_ROOT=Path("{root}"), OWN_CGROUPS=Path("{own}"))
limited.start()
class Filling(torch.nn.Module):
    def forward(self):
        kept = torch.ones(1 << 25)
        time.sleep(1.5)
net = torch.nn.ModuleDict({{"filling": Filling()}})""")
    reply = kernel.run(f"%%greenprofile --memory --autosave '{tmp_path}/a run.json'\nnet.filling()")
    kernel.run("limited.stop()")
    last = [content["data"] for content in reply.contents("update_display_data")][-3]["text/plain"]
    assert "990 MiB of the container's 1.00 GiB" in last and "Memory is at 97%" in last
    assert "forward pass of filling" in last and "line 2 (net.filling())" in last
    assert gp.load(tmp_path / "a run.json").peak_tensor_bytes == 1 << 27


def test_an_interrupt_just_before_a_cell_stops_that_cell(kernel):
    kernel.run("""
import signal
journal, has_run = get_ipython()._greenprof._journal, False
def interrupted(info):
    del journal.cell_began
    signal.raise_signal(signal.SIGINT)
    journal.cell_began(info)
journal.cell_began = interrupted
""")
    assert "KeyboardInterrupt" in traceback_of(kernel.run("has_run = True"))
    assert kernel.value("has_run") is False
