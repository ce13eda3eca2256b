"""Runs everything that needs a real NVIDIA GPU, in under ten minutes, and writes the figures for the docs.

docs/hardware.md lists what it needs. That is neither IPython, Altair, an installed greenprof nor a network.
"""

import datetime
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUDGET_S = 570


def steps(folder):
    """Each step's title, its arguments to Python, and the most seconds that it may take."""
    check = ["-m", "greenprof", "system-info", "--check", "--output", str(folder / "gpu-trace.json")]
    return [
        ("Sensors", check, 60),
        (
            "Tests",
            ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/test_gpu.py"],
            200,
        ),
        ("Energy", ["benchmarks/energy.py", "real"], 170),
        ("Tracing", ["benchmarks/overhead.py", "on_gpu"], 120),
        ("A host-bound Llama", ["benchmarks/overhead.py", "host_bound", "8"], 80),
        ("A compiled step", ["benchmarks/overhead.py", "compiled_step"], 90),
        ("Memory", ["benchmarks/memory.py", "offline"], 120),
    ]


def run(arguments, limit_s):
    """Whether it passed, and what it printed."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    options = {"cwd": ROOT, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run([sys.executable, *arguments], timeout=limit_s, **options)
    except subprocess.TimeoutExpired as late:
        return False, f"{(late.output or b'').decode(errors='replace')}\nIt was stopped after {limit_s:.0f} s."
    return done.returncode == 0, done.stdout.decode(errors="replace")


def describe_gpu():
    code = "import torch; print(f'{torch.cuda.get_device_name()} with torch {torch.__version__}')"
    has_gpu, printed = run(["-c", code], 60)
    return printed.strip().splitlines()[-1] if has_gpu else None


def main(folder, gpu, planned, ends_at):
    page = folder / "gpu-results.md"
    sections = [f"# Results on a GPU\n\n`make gpu` measured these on {datetime.date.today()}, on this GPU: {gpu}.\n"]
    failed = []
    for title, arguments, limit_s in planned:
        print(f"== {title}", flush=True)
        has_passed, printed = run(arguments, max(1, min(limit_s, ends_at - time.monotonic())))
        print(printed, flush=True)
        failed += [] if has_passed else [title]
        text = printed.strip().replace(f"{folder}{os.sep}", "").replace(f"{ROOT}{os.sep}", "")
        sections.append(f"## {title}: {'passed' if has_passed else 'failed'}\n\n```text\n{text}\n```\n")
        page.write_text("\n".join(sections), encoding="utf-8")  # so that a machine that is taken away leaves some
    print(f"Wrote {page}")
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    ends_at, folder = time.monotonic() + BUDGET_S, Path(sys.argv[1]).resolve()
    if (gpu := describe_gpu()) is None:
        sys.exit("torch sees no CUDA device here, so nothing was run. Choose another Python with PYTHON=.")
    folder.mkdir(parents=True, exist_ok=True)
    sys.exit(main(folder, gpu, steps(folder), ends_at))
