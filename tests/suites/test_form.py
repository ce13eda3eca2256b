"""The suite form in a browser, as `greenprof web` serves it."""

import contextlib
import dataclasses
import re
import subprocess
import sys
import time
import zipfile

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.basics import HOSTILE, RELEASED
from tests.support.browsing import overflow, press, upload

pytestmark = pytest.mark.browser

MINE = "benchmarks: [{name: mine, operator: relu}]"


@dataclasses.dataclass
class Server:
    process: psutil.Process
    address: str

    def listening(self):
        connections = (one for child in self.process.children() for one in child.net_connections())
        return {one.laddr.ip for one in connections if one.status == "LISTEN"}

    def kernels(self):
        found = set()
        for child in self.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):  # it may be ending
                if "ipykernel_launcher" in child.cmdline():
                    found.add(child)
        return found


def wait_until(condition):
    deadline = time.monotonic() + 90  # shorter than the server's own patience with an abandoned kernel
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture
def server(tab, tmp_path):
    expect.set_options(timeout=90_000)
    command = [sys.executable, "-m", "greenprof", "web", "--port", "0", "--no-browser"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            server = Server(psutil.Process(process.pid), re.search(r"http\S+", process.stdout.readline())[0])
            wait_until(server.listening)
            yield server
        finally:
            process.terminate()
    assert tab.outside_requests == []


@pytest.fixture
def form(tab, server):
    tab.goto(server.address)
    expect(tab.get_by_role("button", name="Run", exact=True)).to_be_visible()
    return tab.locator(".gp-form")


def kept_files(tmp_path):
    return [path.read_text() for path in sorted(tmp_path.glob("results/runs/*/suite.yaml"))]


def test_the_server_is_private_and_a_kernel_ends_with_its_page(tab, server):
    assert server.listening() == {"127.0.0.1"}
    assert "Run a suite" not in tab.goto(server.address.partition("?")[0]).text() and "login" in tab.url
    tab.goto(server.address)
    heading = tab.get_by_role("heading", name="Run a suite")
    expect(heading).to_be_visible()
    assert tab.title() == "Run a suite · greenprof"
    (first,) = server.kernels()

    tab.reload()
    expect(heading).to_be_visible()
    wait_until(lambda: first not in server.kernels())
    (second,) = server.kernels()

    server.process.terminate()
    wait_until(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE)


def test_choices_are_run_once_compared_and_downloaded(tab, form, tmp_path):
    text, run = form.get_by_label("Suite file"), form.get_by_role("button", name="Run", exact=True)
    form.get_by_label("One more operator").select_option("matmul")
    expect(text).to_have_value(re.compile("matrix_m: 128"))
    form.get_by_label("Sizes").fill("4 4")
    press(form, "Run")
    expect(form).to_contain_text("Give the sizes of matmul")
    assert kept_files(tmp_path) == []

    form.get_by_label("Sizes").fill("4 8 2")
    run.dblclick()
    expect(form).to_contain_text("Bottlenecks")
    form.get_by_label("bf16").check()
    expect(text).to_have_value(re.compile("bf16"))  # so the kernel has answered every click before it
    (first,) = kept_files(tmp_path)
    assert "matrix_k: 8" in first and "bf16" not in first
    expect(form.get_by_text("Download ZIP")).to_be_visible()

    press(form, "Run")
    expect(form.get_by_role("button", name="Compare")).to_be_visible()
    press(form, "Compare")
    expect(form).to_contain_text("Largest changes")
    with tab.expect_download() as download:
        form.get_by_text("Download ZIP").click()
    archive = zipfile.ZipFile(download.value.path())
    assert {"summary.csv", "comparison.md", "latency_plot.png"} <= set(archive.namelist())
    assert b"bf16" in archive.read("suite.yaml")

    tab.set_viewport_size({"width": 390, "height": 800})
    assert overflow(form) == []


def test_the_users_own_file_stays_until_it_is_discarded(tab, form, tmp_path):
    text, preset = form.get_by_label("Suite file"), form.get_by_label("mlp_edge")
    upload(form, "Upload YAML", {"<b>wrong.yaml": "runz: 1"})
    expect(form).to_contain_text(re.compile("<b>wrong.yaml, line 1: .* Did you mean 'runs'"))
    upload(form, "Upload YAML", {"mine.yaml": MINE})
    expect(text).to_have_value(MINE)
    expect(preset).to_be_disabled()
    expect(form.get_by_label("Timed runs")).to_be_disabled()

    press(form, "Discard it and use the choices")
    preset.check()
    expect(text).to_have_value(re.compile("mlp_edge"))
    upload(form, "Upload YAML", {"mine.yaml": MINE})
    expect(text).to_have_value(MINE)
    press(form, "Discard it and use the choices")

    # The edit reaches the kernel as the mouse goes down on Run, and the form answers before it comes up.
    text.fill(edited := MINE.replace("mine", repr(HOSTILE)))
    form.get_by_role("button", name="Run", exact=True).hover()
    tab.mouse.down()
    expect(form).to_contain_text("You have edited this file")
    tab.mouse.up()
    expect(form.locator(".gp-answer")).to_contain_text(HOSTILE)
    assert kept_files(tmp_path) == [edited]


def test_a_run_survives_a_reload_and_can_be_stopped(tab, form, tmp_path):
    form.get_by_label("Suite file").fill(long := f"runs: 1000000\n{MINE}")
    press(form, "Run")
    expect(form.get_by_role("button", name="Stop")).to_be_visible()
    tab.reload()
    expect(form.get_by_label("Suite file")).to_have_value(long)
    form.get_by_role("button", name="Stop").click()
    expect(form).to_contain_text("The suite was stopped")
    assert kept_files(tmp_path) == []

    upload(form, "Upload YAML", {"wrong.yaml": "runz: 1"})
    expect(form).to_contain_text("Did you mean")
    expect(form.get_by_label("Suite file")).to_have_value(long)
    upload(form, "Open a saved result", {"old.json": (RELEASED / "run-format-1.json").read_text()})
    expect(form.get_by_role("tab", name="Layers")).to_be_visible()
