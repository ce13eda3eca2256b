"""How often does a relative budget fail on noise, and how often on a true slowdown?"""

import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from harness import Targets
from onnx import helper, numpy_helper
from typer.testing import CliRunner

import greenprof as gp
from greenprof.cli.main import app

TRIALS = 100
WIDTH, ROWS = 256, 64
BENCHMARK = "import sys, greenprof as gp; gp.benchmark(sys.argv[1], layers=False).save(sys.argv[2])"


def write_model(path, depth):
    """Its layers are alike, so its time follows its depth."""
    weights = numpy_helper.from_array(np.eye(WIDTH, dtype="float32"), "w")
    nodes = [helper.make_node("MatMul", [f"x{n}", "w"], [f"x{n + 1}"]) for n in range(depth)]
    first, last = (helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [ROWS, WIDTH]) for n in (0, depth))
    graph = helper.make_graph(nodes, "chain", [first], [last], [weights])
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def fresh(model, output):
    subprocess.run([sys.executable, "-c", BENCHMARK, model, output], check=True, stderr=subprocess.DEVNULL)
    return output


def failures(pairs, *flags):
    runs = (["compare", str(before), str(after), "--budget", "median_s < +5%", *flags] for before, after in pairs)
    statuses = [CliRunner().invoke(app, arguments).exit_code for arguments in runs]
    assert set(statuses) <= {0, 1}
    return sum(statuses)


def training_run(path, depth):
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(depth)))
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=0), torch.ones(ROWS, WIDTH)
    with gp.profile() as run:
        for _ in range(40):
            model(rows).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    run.save(path)
    return path


def gate_on_runs(folder, targets):
    same, slow = [training_run(folder / "run.json", 20)], []
    for trial in range(TRIALS):
        slow.append(training_run(folder / f"slow-run-{trial}.json", 26))
        same.append(training_run(folder / f"same-run-{trial}.json", 20))
    targets.at_most("one training loop failing against itself", failures(itertools.pairwise(same)), 0.02 * TRIALS)
    targets.at_least("a loop with 30% more layers failing", failures(zip(same, slow, strict=False)), 0.9 * TRIALS)


def main(folder):
    targets = Targets()
    gate_on_runs(folder, targets)
    model, slower = write_model(folder / "model.onnx", 20), write_model(folder / "slower.onnx", 28)
    same, slow = [fresh(model, folder / "first.json")], []
    for trial in range(TRIALS):
        slow.append(fresh(slower, folder / f"slow-{trial}.json"))
        same.append(fresh(model, folder / f"same-{trial}.json"))
    alike, unlike = list(itertools.pairwise(same)), list(zip(same, slow, strict=False))
    slowdown = statistics.median(gp.load(after).median_s / gp.load(before).median_s for before, after in unlike)
    print(f"The slower model took {slowdown - 1:.0%} longer.")
    print(f"With --strict, {failures(alike, '--strict')} like pairs failed.")
    targets.at_most("one model failing against itself", failures(alike), 0.02 * TRIALS)
    targets.at_least("a 40% slowdown failing", failures(unlike), 0.95 * TRIALS)
    targets.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
