"""What a panel costs a real kernel, and what a report costs, beside `import pandas` and greenprof 0.1 in the same run.

Version 0.1 is taken from this clone's history.
"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import psutil
from harness import Targets, interleaved
from jupyter_client.manager import start_new_kernel

ROOT, RELEASE = Path(__file__).resolve().parents[1], "a1b9fac"
ROUNDS, RESULTS = 3, 20

# transformers imports much of what a panel needs, so the small model is the harder test of the first panel.
SET_UPS = {
    "a small CNN": """import torch
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 8, 3))""",
    "ResNet-50": """import torch, transformers
model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()""",
}
WORK = """with torch.inference_mode():
    for _ in range(5):
        model(torch.ones(1, 3, 224, 224))"""
REPORTING = """import sys, time, greenprof as gp
for count in (1, 1, int(sys.argv[2])):
    runs = [gp.load(sys.argv[1]) for _ in range(count)]
    began = time.perf_counter()
    gp.report(runs, "report.html")
    print(time.perf_counter() - began)"""


class Kernel:
    def __init__(self, package, folder):
        environment = os.environ | {"PYTHONPATH": str(package), "OMP_NUM_THREADS": "1"}
        self.manager, self.client = start_new_kernel(env=environment, cwd=folder)
        self.process = psutil.Process(self.manager.provisioner.pid)

    def run(self, code):
        """Gives the cell's outputs and its widgets' messages."""
        messages = []
        reply = self.client.execute_interactive(code, output_hook=messages.append, timeout=600)
        assert reply["content"]["status"] == "ok", reply["content"]
        return messages

    def value(self, expression):
        return json.loads(
            next(m["content"]["text"] for m in self.run(f"print({expression})") if "text" in m["content"])
        )

    def cost(self, code):
        """The CPU time of the cell, and its messages."""
        before = cpu_s(self.process)
        messages = self.run(code)
        return cpu_s(self.process) - before, messages

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


def cpu_s(process):
    return sum(process.cpu_times()[:4])


def pandas_import(folder):
    with contextlib.closing(Kernel(ROOT, folder)) as kernel:
        return {"kernel_s": kernel.cost("import pandas")[0]}


def panels(package, folder, set_up):
    """A panel's cost is the cell's CPU time, less that of the profiled work."""
    with contextlib.closing(Kernel(package, folder)) as kernel:
        kernel.run(f"{set_up}\n{WORK}")
        memory = kernel.process.memory_info().rss
        loading_s = kernel.cost("%load_ext greenprof")[0]
        first_s, messages = kernel.cost(f"%%greenprofile -o run\n{WORK}")
        figures = {"kernel_s": loading_s + first_s - kernel.value("run.cpu_s")}
        figures["kernel_mib"] = (kernel.process.memory_info().rss - memory) / 2**20
        shown = [one for one in messages if one["msg_type"] == "display_data" and one["content"]["data"]]
        ended_at = kernel.value("run.started_at + run.wall_s")
        figures["headline_after_s"], figures["tabs_after_s"] = (
            shown[place]["header"]["date"].timestamp() - ended_at for place in (0, -1)
        )
        worker = None
        if package == ROOT:
            kernel.run("from greenprof.views.charts import drawing")
            worker = psutil.Process(kernel.value("drawing.worker().process.pid"))
            figures |= {"worker_s": cpu_s(worker), "worker_mib": worker.memory_info().rss / 2**20}
        later_s, messages = kernel.cost(f"%%greenprofile -o run\n{WORK}")
        drawn_s = worker and cpu_s(worker)
        kernel.run(WORK)
        figures["later_kernel_s"] = later_s - kernel.value("run.cpu_s")
        if worker:
            figures["later_worker_s"] = drawn_s - figures["worker_s"]
            time.sleep(1)
            figures["drawing_after_the_cell_s"] = cpu_s(worker) - drawn_s
            kept = [one["content"] for one in messages if one["msg_type"] in ("display_data", "comm_open")]
            figures["kb_with_widget_state"] = len(json.dumps(kept, ensure_ascii=False).encode()) / 1000
        else:  # both versions can read this one
            kernel.run("run.save('run.json')")
        return figures


def report(package, folder):
    command = [sys.executable, "-c", REPORTING, "run.json", str(RESULTS)]
    printed = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(package)})
    first_s, one_s, many_s = map(float, printed.split())
    return {"start_s": first_s - one_s, "seconds_per_result": many_s / RESULTS, "whole_s": first_s - one_s + many_s}


def measured(candidates):
    figures = {
        name: {key: statistics.median(one[key] for one in samples) for key in samples[0]}
        for name, samples in interleaved(candidates, ROUNDS).items()
    }
    for name, values in figures.items():
        print(f"  {name}:", ", ".join(f"{key} {value:.3g}" for key, value in values.items()))
    return figures.values()


def check_panels(targets, release, folder, model):
    print(f"Panels of {model}")
    pandas, old, new = measured(
        {
            "import pandas": lambda: pandas_import(folder),
            "0.1": lambda: panels(release, folder, SET_UPS[model]),
            "now": lambda: panels(ROOT, folder, SET_UPS[model]),
        }
    )
    unit_s = pandas["kernel_s"]
    targets.at_most("first panel, kernel's CPU / import pandas", new["kernel_s"] / unit_s, 10)
    targets.at_most("the same with the drawing process", (new["kernel_s"] + new["worker_s"]) / unit_s, 10)
    targets.at_most("first panel, kernel's memory / 0.1", new["kernel_mib"] / old["kernel_mib"], 1)
    targets.at_most("later panel, kernel's CPU / import pandas", new["later_kernel_s"] / unit_s, 3)
    targets.at_most("the same with the drawing process", (new["later_kernel_s"] + new["later_worker_s"]) / unit_s, 3)
    targets.at_most("wait for the headline / wait for the tabs", new["headline_after_s"] / new["tabs_after_s"], 0.5)
    # CPU time comes in ticks of 10 ms.
    targets.at_most("seconds of drawing after the cell has ended", new["drawing_after_the_cell_s"], 0.011)
    targets.at_most("kB added to the notebook", new["kb_with_widget_state"], 150)


def check_report(targets, release, folder):
    print(
        f"A report of {RESULTS} profiles of ResNet-50. A process pays the start once, to import and bundle the charts."
    )
    old, new = measured({"0.1": lambda: report(release, folder), "now": lambda: report(ROOT, folder)})
    targets.at_most("report's time per result / 0.1", new["seconds_per_result"] / old["seconds_per_result"], 0.3)
    targets.at_most("the same with the start", new["whole_s"] / old["whole_s"], 0.3)


if __name__ == "__main__":
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        release = Path(folder, "release")
        archive = subprocess.check_output(["git", "archive", RELEASE, "greenprof"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(release, filter="data")
        for model in SET_UPS:
            check_panels(targets, release, folder, model)
        check_report(targets, release, folder)
    targets.exit()
