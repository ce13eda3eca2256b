import gc
import os
import signal
import sys

import pytest
from hypothesis import settings

from greenprof._util import clocks
from greenprof.energy import carbon, domain_meter, update_periods
from tests.fakes.clock import SimulatedClock
from tests.fakes.nvml import NEWER_THAN_2020, FakeNvml, build
from tests.fakes.powercap import Powercap
from tests.support.basics import program
from tests.support.simulated_work import WorkClock

# On busy cores, OpenMP threads that spin make every torch operator last a scheduler's slice, however small it is.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Without cached bytecode, each of the hundreds of processes that the tests start would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# A shell starts a background job with SIGINT ignored, and the tests of interrupts would never get one.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files start first, or one worker would finish them alone."""
    items.sort(key=lambda item: item.path.name not in ("test_tutorials.py", "test_operators.py", "test_docs.py"))


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Hides the imported libraries' objects from the collector. Each full collection would take half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def clock(monkeypatch):
    """Meters, timers and fake sensors all run on this clock, so a busy machine cannot change what they read."""
    monkeypatch.setattr(clocks, "current", simulated := SimulatedClock())
    return simulated


@pytest.fixture
def work(monkeypatch):
    """A clock that only the test's own work moves, so that layer times and phases are exact."""
    monkeypatch.setattr(clocks, "current", simulated := WorkClock())
    return simulated


def clock_if_used(request):
    return request.getfixturevalue("clock") if "clock" in request.fixturenames else None


@pytest.fixture(autouse=True)
def powercap(request, tmp_path_factory, monkeypatch):
    """An empty powercap folder, and no GPU: a test sees only the sensors that it sets up."""
    tree = Powercap(tmp_path_factory.mktemp("powercap"), clock_if_used(request))
    monkeypatch.setenv("GREENPROF_POWERCAP_ROOT", str(tree.root))
    monkeypatch.setattr("greenprof.energy.sensors.emi._is_windows", lambda: False)
    for learned in (domain_meter.known_periods_s, update_periods.fitted_schedules):
        learned.clear()
    if "starved" not in request.node.name:  # the machine that runs the tests may really be busy
        monkeypatch.setattr("greenprof.system.cpu_time.STARVED_SHARE", 2)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr("greenprof.torch_utils.devices.cuda_uuids", list)
    return tree


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    """What one test gives to `configure` does not reach the next."""
    monkeypatch.setattr(carbon, "_configured", carbon.Settings())
    monkeypatch.setattr("greenprof.energy.settings._cpu_watts", None)


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return build(program("cc", "gcc"), tmp_path_factory.mktemp("nvml"))


@pytest.fixture(scope="session")
def nvml_library_2020(tmp_path_factory):
    return build(program("cc", "gcc"), tmp_path_factory.mktemp("nvml"), without=NEWER_THAN_2020)


def under_pynvml(library, request, monkeypatch):
    fake = FakeNvml(library, clock_if_used(request))
    monkeypatch.setattr("pynvml.nvmlLib", fake.library)
    monkeypatch.setattr("pynvml._nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr("greenprof.system.nvidia._initialised_in", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return fake


@pytest.fixture
def nvml(request, nvml_library, powercap, monkeypatch):
    return under_pynvml(nvml_library, request, monkeypatch)


@pytest.fixture
def nvml_2020(request, nvml_library_2020, powercap, monkeypatch):
    """Like `nvml`, with only the functions of a driver from 2020."""
    return under_pynvml(nvml_library_2020, request, monkeypatch)


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs a command line in this process, and gives its status, its output and its errors."""
    from greenprof.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, *more):
        monkeypatch.setattr(sys, "argv", ["greenprof", *line.split(), *more])
        with pytest.raises(SystemExit) as ending:
            main.main()
        return ending.value.code or 0, *capfd.readouterr()

    return run


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def tab(browser):
    """A browser tab that reaches only this machine, and records what it was refused and what went wrong."""
    page = browser.new_context(viewport={"width": 1200, "height": 1600}).new_page()
    page.set_default_timeout(90_000)
    page.outside_requests, page.errors = [], []

    def refuse(route):
        page.outside_requests.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(("http://127.0.0.1", "file:", "data:", "blob:")), refuse)
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
    yield page
    page.context.close()
