"""What profiling costs, as ratios to peers measured in the same run.

Name parts, and workloads, to run only those. A number is the minutes to spend on each workload's slowdown: the interval
narrows with its square root.
"""

import contextlib
import importlib.util
import statistics
import subprocess
import sys
import threading

import peers
import psutil
import torch
import workloads
from harness import Targets, interleaved, medians, seconds
from torch import nn

import greenprof as gp
from greenprof.benchmarking.statistics import median_interval

LOOPS = 1000
MINUTES = next((int(word) for word in sys.argv[1:] if word.isdecimal()), 5)
SLOWDOWN_TARGETS = {"resnet": 0.02, "resnet8": 0.02, "training": 0.02, "generation": 0.02, "mlp": 0.05, "python": 0.02}


@contextlib.contextmanager
def empty_hooks():
    hooks = nn.modules.module
    with hooks.register_module_forward_pre_hook(lambda *_: None), hooks.register_module_forward_hook(lambda *_: None):
        yield


def is_installed(peer):
    if importlib.util.find_spec(peer) is None:
        print(f"{peer} is left out: it is not installed.")
        return False
    return True


def per_call(targets):
    """Each tool from its start to its finished table, on layers so small that only the tool's cost shows."""
    model = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(8, 8), nn.ReLU())))
    batch = torch.ones(1, 8)

    def loop(tool):
        with torch.inference_mode(), tool():
            for _ in range(LOOPS):
                model(batch)

    def added_us(tools, rounds):
        timers = {name: lambda t=tool: seconds(lambda: loop(t)) for name, tool in tools.items()}
        samples = interleaved(timers | {"bare": lambda: seconds(lambda: loop(contextlib.nullcontext))}, rounds)
        bare = samples.pop("bare")
        extra = {name: [a - b for a, b in zip(times, bare, strict=True)] for name, times in samples.items()}
        return {name: time / (LOOPS * 11) * 1e6 for name, time in medians(extra).items()}

    ours = {"greenprof": gp.profile, "exact": lambda: gp.profile(layers="exact")}
    added = added_us({"empty hooks": empty_hooks} | ours, 61)
    added |= added_us({"torch.profiler": peers.torch_profiler}, 3)  # last: its garbage would disturb the others
    print("Added per module call:", ", ".join(f"{name} {cost:.2f} µs" for name, cost in added.items()))
    for name in ours:
        targets.at_most(f"{name}, per call / empty global hooks", added[name] / added["empty hooks"], 3)
        targets.at_most(f"{name}, per call / torch.profiler", added[name] / added["torch.profiler"], 0.1)


def start_and_stop(targets):
    if not is_installed("codecarbon"):
        return

    def ours():
        with gp.profile():
            pass

    def codecarbon():
        tracker = peers.codecarbon_tracker()
        return seconds(lambda: (tracker.start(), tracker.stop()))

    times = medians(interleaved({"greenprof": lambda: seconds(ours), "CodeCarbon": codecarbon}, 41))
    print("Start and stop:", ", ".join(f"{name} {time * 1e3:.2f} ms" for name, time in times.items()))
    targets.at_most("start and stop / CodeCarbon", times["greenprof"] / times["CodeCarbon"], 1 / 3)


def importing(targets):
    def import_s(name):
        script = f"import time; began = time.perf_counter(); import {name}; print(time.perf_counter() - began)"
        return float(subprocess.check_output([sys.executable, "-c", script]))

    times = medians(interleaved({name: lambda n=name: import_s(n) for name in ("greenprof", "pandas")}, 7))
    print("Import:", ", ".join(f"{name} {time * 1e3:.1f} ms" for name, time in times.items()))
    targets.at_most("import / pandas", times["greenprof"] / times["pandas"], 0.25)


def slowdown(tool, bare, rounds):
    """The median of the rounds' ratios, less one; and the same in words, with its 95% interval where it has one."""
    samples = interleaved({"tool": tool, "bare": bare}, rounds)
    extra = [a / b - 1 for a, b in zip(samples["tool"], samples["bare"], strict=True)]
    interval = median_interval(extra)
    median = statistics.median(extra)
    return median, f"{median:+.1%}" + (f" ({interval[0]:+.1%} to {interval[1]:+.1%})" if interval else "")


def under(make_tool, work):
    """Times the work from the tool's start to its end. Making the tool is not counted."""

    def timed():
        tool = make_tool()

        def block():
            with tool:
                work()

        return seconds(block)

    return timed


def chosen_workloads():
    return [pair for pair in workloads.WORKLOADS.items() if pair[0] in sys.argv] or workloads.WORKLOADS.items()


def slowdowns(targets):
    for name, make in chosen_workloads():
        work = make().work
        under(gp.profile, work)()
        bare_s = seconds(work)
        rounds = max(11, round(MINUTES * 60 / (2 * bare_s)))
        median, words = slowdown(under(gp.profile, work), under(contextlib.nullcontext, work), rounds)
        print(f"{name}, greenprof: {words}, in {rounds} rounds of about {bare_s:.2g} s", flush=True)
        if name in SLOWDOWN_TARGETS:
            targets.at_most(f"slowdown of {name}", median, SLOWDOWN_TARGETS[name])


def peer_slowdowns(targets):
    """On a tenth of the MLP's calls, and for torch.profiler a fiftieth: it keeps every event in memory."""
    for name, make in chosen_workloads():
        work, model = workloads.mlp(10_000) if name == "mlp" else make()
        work()
        tools = {"codecarbon": peers.codecarbon_tracker, "pyinstrument": peers.pyinstrument}
        tools |= {"greenai": lambda model=model: peers.greenai(model)} if model else {}
        for peer in filter(is_installed, tools):
            print(f"{name}, {peer}:", slowdown(under(tools[peer], work), under(contextlib.nullcontext, work), 11)[1])
        part = workloads.mlp(2000).work if name == "mlp" else work
        _, words = slowdown(under(peers.torch_profiler, part), under(contextlib.nullcontext, part), 3)
        print(f"{name}, torch.profiler: {words}")


def scalene_slowdowns(targets):
    for name, _ in chosen_workloads() if is_installed("scalene") else ():
        with peers.worker(name, under_scalene=True) as tool, peers.worker(name, under_scalene=False) as bare:
            tool(), bare()
            print(f"{name}, Scalene:", slowdown(tool, bare, 3)[1], flush=True)


def points_apart(ours, theirs):
    return 100 * (ours / ours.sum()).sub(theirs / theirs.sum(), fill_value=0).abs().max()


def shares(targets):
    def self_times(work, by, **options):
        with gp.profile(**options) as run:
            work()
        return run.layers.groupby(by).self_s.sum(), run

    for name in ("mlp", "resnet", "generation"):
        work = workloads.WORKLOADS[name]().work
        (sampled, run), (exact, _) = (self_times(work, "layer", layers=mode) for mode in (True, "exact"))
        print(f"{name}: {run.traced_share:.2%} of calls traced")
        targets.at_most(f"{name}, sampled against exact shares, in points", points_apart(sampled, exact), 5)

    work, model = workloads.resnet(batch=8, calls=5)
    work()
    ours = []  # both watch the same calls: page faults move a type's share by several points from call to call
    theirs = peers.self_times_by_type(model, lambda: ours.append(self_times(work, "type")[0]))
    targets.at_most("ResNet-50's shares against torch.profiler's, in points", points_apart(ours[0], theirs), 3)


def leaks(targets):
    import ipywidgets
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output

    process, work = psutil.Process(), workloads.mlp(1_000_000 // 6 + 1).work
    before = process.memory_info().rss
    with gp.profile(layers="exact"):
        work()
    targets.at_most("MB added by a million module calls", (process.memory_info().rss - before) / 1e6, 20)

    shell = InteractiveShell.instance()
    shell.kernel = object()  # so that each cell makes its widgets, as in a notebook
    shell.run_cell("%load_ext greenprof\nimport torch")

    def held_after(cells):
        with capture_output():
            for _ in range(cells):
                shell.run_cell("%%greenprofile\ntorch.nn.ReLU()(torch.ones(1))").raise_error()
        hooks, widgets = nn.modules.module._global_forward_hooks, ipywidgets.widgets.widget._instances
        assert widgets
        counts = threading.active_count(), len(hooks), process.num_fds(), len(widgets)
        return dict(zip(("threads", "hooks", "file descriptors", "widgets"), counts, strict=True))

    first, last = held_after(110), held_after(1000)  # the last 100 panels are kept on purpose
    for kind in first:
        targets.at_most(f"{kind} added by a thousand cells", last[kind] - first[kind], 0)


if __name__ == "__main__":
    targets = Targets()
    parts = (slowdowns, start_and_stop, importing, shares, per_call, peer_slowdowns, scalene_slowdowns, leaks)
    for part in parts:
        if part.__name__ in sys.argv or not any(other.__name__ in sys.argv for other in parts):
            part(targets)
    targets.exit()
