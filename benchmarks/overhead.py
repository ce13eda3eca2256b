"""What profiling costs, beside torch.profiler and pyinstrument in the same run.

Name parts, and workloads, to run only those. A number is the seconds to spend on each slowdown, 40 by default.
"""

import contextlib
import gc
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
from greenprof.analysis.statistics import median_interval

SECONDS = next((int(word) for word in sys.argv[1:] if word.isdecimal()), 40)
SLOWDOWN_TARGETS = {"resnet": 0.02, "training": 0.02, "generation": 0.02, "mlp": 0.2, "python": 0.02, "calls": 0.02}
PEER_PAIRS = 7


def is_installed(peer):
    if importlib.util.find_spec(peer) is None:
        print(f"{peer} is left out: it is not installed.")
        return False
    return True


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


def slowdown(timed, tool, pairs=None):
    """Pairs `timed(tool)` with a bare run. Gives the median of the ratios less one, and that in words."""
    sides = {"tool": lambda: timed(tool), "bare": lambda: timed(contextlib.nullcontext)}
    pair_s = seconds(lambda: interleaved(sides, 1))
    samples = interleaved(sides, pairs or max(11, round(SECONDS / pair_s)))
    added = [a / b - 1 for a, b in zip(samples["tool"], samples["bare"], strict=True)]
    median, interval = statistics.median(added), median_interval(added)
    words = f"{median:+.1%}" + (f" ({interval[0]:+.1%} to {interval[1]:+.1%})" if interval else "")
    return median, f"{words} in {len(added)} pairs of {statistics.median(samples['bare']) * 1e3:.0f} ms"


def while_running(workload):
    """Times the work inside a tool that is already running. The tool's start, stop and report are not counted."""

    def timed(tool):
        with tool():
            if workload.warm_up:
                workload.warm_up()
            return seconds(workload.work)

    return timed


def from_start_to_result(workload):
    def block(tool):
        with tool():
            workload.work()

    return lambda tool: seconds(lambda: block(tool))


def chosen_workloads():
    chosen = [name for name in workloads.WORKLOADS if name in sys.argv] or workloads.WORKLOADS
    return ((name, workloads.WORKLOADS[name]()) for name in chosen)


def print_peers(name, timed):
    tools = {"pyinstrument": peers.pyinstrument} if is_installed("pyinstrument") else {}
    for peer, tool in (tools | {"torch.profiler": peers.torch_profiler}).items():
        print(f"{name}, {peer}:", slowdown(timed, tool, PEER_PAIRS)[1], flush=True)
    gc.collect()  # their garbage would disturb the next measurement


def slowdowns(targets, when=""):
    for name, workload in chosen_workloads():
        workload.work()
        median, words = slowdown(while_running(workload), gp.profile)
        print(f"{name}{when}, greenprof: {words}")
        targets.at_most(f"slowdown of {name}{when}", median, SLOWDOWN_TARGETS[name])
        if not when:
            print_peers(name, while_running(workload))


def after_compile(targets):
    torch.compile(nn.Linear(2, 2), backend="eager")(torch.ones(2))
    slowdowns(targets, " after torch.compile")


@contextlib.contextmanager
def with_table():
    """A run makes its rows when they are first read. The peers' figures include their tables."""
    with gp.profile() as run:
        yield
    len(run.layers)


def one_call(targets):
    """A whole profile of one call shows the fixed cost: starting, meeting each module, and stopping."""
    timed = from_start_to_result(workloads.resnet())
    median, words = slowdown(timed, gp.profile)
    print(f"One ResNet-50 call, greenprof: {words}")
    targets.at_most("slowdown of one ResNet-50 call, start and stop included", median, 0.08)
    print(f"One ResNet-50 call, greenprof with its layer table: {slowdown(timed, with_table)[1]}")
    print_peers("One ResNet-50 call", timed)
    torch.set_num_threads(2)
    print(f"One ResNet-50 call on two threads, greenprof: {slowdown(timed, gp.profile)[1]}")
    torch.set_num_threads(1)


def host_bound(targets):
    """The first token meets each module for the first time, and later ones pay only for being counted."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    llama = workloads.narrow_llama(device)
    llama.work()
    first_token = while_running(workloads.Workload(llama.warm_up))
    for name, timed, limit in [("first token", first_token, 0.15), ("later tokens", while_running(llama), 0.08)]:
        median, words = slowdown(timed, gp.profile)
        print(f"A narrow Llama's {name} on {device}, greenprof: {words}")
        targets.at_most(f"slowdown of the {name}", median, limit)
        print_peers(f"A narrow Llama's {name}", timed)


def compiled_step(targets):
    """A compiled step's time, and its compile time, against a clock of our own."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))).to(device)
    compiled, rows = torch.compile(model), torch.ones(4096 if device == "cuda" else 64, 1024, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def train():
        for _ in range(50):
            (loss := compiled(rows).mean()).backward()
            optimizer.step()
            loss.item()

    with gp.profile() as run:
        train()
    step_s = seconds(train) / 50
    targets.at_most("error of a compiled step's time", abs(run.step_s / step_s - 1), 0.1)
    targets.at_most("error of the compile time", abs(run.compile_s / (run.wall_s - 50 * step_s) - 1), 0.15)


def points_apart(ours, theirs):
    return 100 * (ours / ours.sum()).sub(theirs / theirs.sum(), fill_value=0).abs().max()


def shares(targets):
    def self_times(work):
        with gp.profile() as run:
            work()
        return run.layers.groupby("type").self_s.sum()

    work, model, _ = workloads.resnet(batch=8, calls=2)
    work()
    ours = []  # both watch the same calls: page faults move a type's share by several points from call to call
    theirs = peers.self_times_by_type(model, lambda: ours.append(self_times(work)))
    targets.at_most("ResNet-50's shares against torch.profiler's, in points", points_apart(ours[0], theirs), 3)


def on_gpu(targets):
    """Sampled CUDA events against events on every call, on training with uneven batches and then evaluation."""
    if not torch.cuda.is_available():
        print("The GPU figures are left out: there is no CUDA device.")
        return
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False).cuda()
    batches = [torch.randn(size, 128, 512, device="cuda") for size in [256] * 5 + [2, 8, 32] * 100]

    def work(batches=batches):
        for number, batch in enumerate(batches):
            with torch.set_grad_enabled(number < 200):
                loss = model(batch).sum()
            if loss.requires_grad:
                loss.backward()
        torch.cuda.synchronize()

    work()
    sampled, exact = (gp.profile(layers=mode)(work)() or gp.runs()[-1] for mode in (True, "exact"))
    for column in ("self_s", "backward_s"):
        apart = points_apart(*(run.layers.groupby("type")[column].sum() for run in (sampled, exact)))
        targets.at_most(f"GPU, {column} with {sampled.traced_share:.0%} sampled against exact, in points", apart, 3)
    timed = while_running(workloads.Workload(lambda: work(batches[5:35]), model, lambda: work(batches[5:35])))
    for mode in (True, "exact"):
        print(f"GPU training, layers={mode!r}:", slowdown(timed, lambda mode=mode: gp.profile(layers=mode))[1])


def leaks(targets):
    import ipywidgets
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output

    process, work = psutil.Process(), workloads.mlp(1_000_000 // 6 + 1).work
    before = process.memory_info().rss
    with gp.profile():
        work()
    targets.at_most("MB added by a million module calls", (process.memory_info().rss - before) / 1e6, 20)

    shell = InteractiveShell.instance()
    shell.kernel = object()  # so that each cell makes its widgets, as in a notebook
    shell.run_cell("%load_ext greenprof\nimport torch")

    def held_after(cells):
        with capture_output():
            for _ in range(cells):
                shell.run_cell("%%greenprofile\ntorch.nn.ReLU()(torch.ones(1))").raise_error()
        widgets = ipywidgets.widgets.widget._instances
        assert widgets
        counts = threading.active_count(), process.num_fds(), len(widgets)
        return dict(zip(("threads", "file descriptors", "widgets"), counts, strict=True))

    first, last = held_after(30), held_after(1000)  # the last 20 panels are kept on purpose
    for kind in first:
        targets.at_most(f"{kind} added by a thousand cells", last[kind] - first[kind], 0)


if __name__ == "__main__":
    targets = Targets()
    torch.set_num_threads(1)
    parts = (
        slowdowns,
        one_call,
        host_bound,
        compiled_step,
        after_compile,
        start_and_stop,
        importing,
        shares,
        on_gpu,
        leaks,
    )
    for part in parts:
        if part.__name__ in sys.argv or not any(other.__name__ in sys.argv for other in parts):
            part(targets)
    targets.exit()
