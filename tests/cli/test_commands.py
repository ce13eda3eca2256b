"""The command line, as a subprocess where its streams and status matter."""

import csv
import io
import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import greenprof as gp
from tests.support.basics import run_python
from tests.support.onnx_models import onnx_model, saved, weight

FACTORY = "import torch\nprint('noise')\ndef build():\n    return torch.nn.Linear(8, 3)\n"


@pytest.fixture(autouse=True)
def model_files(tmp_path):
    model = onnx_model("float[batch,8] x", "y = MatMul(x, w)", outputs="float[batch,3] y", w=weight(8, 3))
    saved(model, tmp_path / "m.onnx")
    (tmp_path / "factory.py").write_text(FACTORY)


def test_help_and_version_import_nothing_heavy():
    script = """
        import contextlib, sys
        from greenprof.cli.main import main
        for sys.argv in (["greenprof", "--help"], ["greenprof", "--version"]):
            with contextlib.suppress(SystemExit):
                main()
        print({"torch", "pandas", "numpy", "IPython", "altair", "psutil"} & set(sys.modules))
    """
    assert run_python(script).endswith(f"greenprof {gp.__version__}\nset()")


@pytest.mark.parametrize("command", ["inspect", "profile --iterations 2"])
@pytest.mark.parametrize(
    "model", ["m.onnx", "factory.py:build --input-shape 8", "factory:build --input-shape input=8:float32"]
)
def test_standard_output_holds_only_the_data(cli, command, model):
    status, out, _ = cli(f"{command} {model} --batch-size 5 --format json")
    assert (status, json.loads(out)["macs"]) == (0, 5 * 24)


def test_tables_and_files(cli):
    _, out, _ = cli("layer-profile factory:build --input-shape 2x8 --iterations 2 --format csv")
    assert [row["macs"] for row in csv.DictReader(io.StringIO(out))] == ["48"]
    assert "Time per call" in cli("benchmark m.onnx --iterations 2 --no-energy --output b.json")[1]
    assert gp.load("b.json").energy_status == "off"
    assert "Median" in cli("report b.json")[1]
    assert cli("report b.json b.json --html r.html")[:2] == (0, "Wrote r.html\n")
    assert "int8" in cli("optimize m.onnx --iterations 6 --recipe int8")[1]


def test_system_info_gives_each_sensors_fix(cli, nvml):
    nvml.add(watts=120)
    sensors = {row["sensor"]: row for row in json.loads(cli("system-info --format json")[1])["sensors"]}
    assert (sensors["nvml"]["status"], "modprobe" in sensors["rapl"]["fix"]) == ("measured", True)
    assert "CPUExecutionProvider" in cli("system-info")[1]


@pytest.mark.parametrize("kind", ["pickle", "script", "export"])
def test_files_that_can_run_code_need_the_flag(cli, kind):
    model, name = torch.nn.Linear(8, 3), "m.pt2" if kind == "export" else "m.pt"
    if kind == "export":
        torch.export.save(torch.export.export(model, (torch.ones(1, 8),)), name)
    else:
        torch.save(model, name) if kind == "pickle" else torch.jit.script(model).save(name)
    status, _, errors = cli(f"inspect {name} --input-shape 8")
    assert (status, "--allow-pickle" in errors, "safe way" in errors) == (2, True, True)
    assert (
        json.loads(cli(f"profile {name} --input-shape 8 --allow-pickle --iterations 2 --format json")[1])["macs"] == 24
    )


def test_weights(cli):
    state = torch.nn.Linear(8, 3).state_dict()
    safetensors.torch.save_file(state, "w.safetensors")
    torch.save({"state_dict": state}, "w.pt")
    torch.save({"weight": state["weight"]}, "part.pt")
    statuses = [
        cli(f"inspect factory:build --input-shape 8 --weights {w}")[0] for w in ("w.safetensors", "w.pt", "part.pt")
    ]
    assert statuses == [0, 0, 2]
    assert "weights and no model" in cli("inspect w.pt")[2]


@pytest.mark.pretrained
def test_a_model_from_the_hub(cli):
    assert json.loads(cli("inspect hf:distilbert/distilgpt2 --format json")[1])["macs"] == 10_527_277_056


def test_a_folder_with_code_of_its_own_is_refused(cli, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}')
    assert "code of its own" in cli("inspect .")[2]


@pytest.mark.parametrize(
    "line",
    [
        "inspect missing.onnx",
        "inspect m.onnx --input-shape three",
        "benchmark m.onnx --iterations 0",
        "benchmark m.onnx --input-shape 9",
        "benchmark factory:build --input-shape 9",
        "benchmark factory:biuld",
        "benchmark m.mlpackage",
        "compare a.json b.json --budget speed",
        "frobnicate",
    ],
)
def test_a_users_error_is_one_line_and_status_2(cli, line):
    status, out, errors = cli(line)
    assert (status, out.replace("noise\n", ""), errors.count("\n")) == (2, "", 1)


@pytest.mark.parametrize(
    ("budget", "status"),
    [
        ("median_s < +15%", 0),
        ("median_s < +5%", 1),
        ("p95_s <= 12 ms", 0),
        ("peak_rss_bytes < 2 GB", 1),
        ("peak_rss_bytes < 2GiB", 0),
        ("items_per_s > -10%", 0),
        ("energy_per_call_j < 5 J", 1),
        ("energy_estimate_j < 5 J", 2),
        ("median_s < 2 GB", 2),
    ],
)
def test_budgets(cli, tmp_path, budget, status):
    (tmp_path / "a.csv").write_text("latency_ms,memory_mb\n10,1000\n")
    (tmp_path / "b.csv").write_text("latency_ms,memory_mb\n11,2100\n")
    assert cli("compare a.csv b.csv --strict --budget", budget)[0] == status


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(7)", 7), ("1 / 0", 1)])
@pytest.mark.slow
def test_run_keeps_a_scripts_arguments_and_status(tmp_path, ending, status):
    (tmp_path / "s.py").write_text(f"import sys, time\nprint(__name__, sys.argv[1:])\ntime.sleep(0.2)\n{ending}")
    command = [sys.executable, "-m", "greenprof", "run", "--format", "json", "s.py", "--help", "-o"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "__main__ ['--help', '-o']" in done.stderr) == (status, True)
    assert max(json.loads(done.stdout)["lines"], key=lambda row: row["wall_s"] or 0)["line"] == 3


THREADED = """
import atexit, concurrent.futures, os, pickle, sys, threading, time
class Settings: pass
def later():
    threading.main_thread().join()
    time.sleep(0.5)
    with open("thread.txt", "wb") as file:
        pickle.dump(Settings(), file)
os.mkdir("work"); os.chdir("work")
threading.Thread(target=later).start()
threading.Thread(target=time.sleep, args=[600], daemon=True).start()
pool = concurrent.futures.ThreadPoolExecutor()
pool.submit(int)
atexit.register(lambda: open("exit.txt", "w").close())
"""


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(7)", 7), ("1 / 0", 1)])
@pytest.mark.slow
def test_run_waits_for_a_scripts_threads_in_the_scripts_folder(tmp_path, ending, status):
    (tmp_path / "s.py").write_text(THREADED + ending)
    command = [sys.executable, "-m", "greenprof", "run", "--output", "run.json", "s.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stderr.count("Traceback")) == (status, int(status == 1))
    assert (tmp_path / "work/thread.txt").stat().st_size and (tmp_path / "work/exit.txt").exists()
    assert gp.load(tmp_path / "run.json").wall_s >= 0.5


@pytest.mark.parametrize("is_in_script", [True, False])
@pytest.mark.slow
def test_sigterm_ends_a_script_whose_thread_would_go_on(tmp_path, is_in_script):
    (tmp_path / "s.py").write_text(
        "import os, threading, time\n"
        "def work():\n"
        f"    {is_in_script} or threading.main_thread().join()\n"
        "    time.sleep(0.1); os.kill(os.getpid(), 15); time.sleep(600)\n"
        f"threading.Thread(target=work).start(); time.sleep(600 * {is_in_script})"
    )
    command = [sys.executable, "-m", "greenprof", "run", "--output", "run.json", "s.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=240)
    assert (done.returncode, gp.load(tmp_path / "run.json").status) == (143, "interrupted")


@pytest.mark.parametrize(("encoding", "name"), [("cp1252", "µ \\u6a21"), ("ascii", "u \\u6a21"), ("utf-16", "µ 模")])
def test_a_result_prints_in_whatever_encoding_the_output_has(clock, monkeypatch, encoding, name):
    with gp.profile("µ 模") as run:
        clock.sleep(1)
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding))
    print(run, gp.runs(), flush=True)
    printed = stream.buffer.getvalue().decode(encoding)
    assert printed.startswith(name) and "~ " in printed
