"""Are `compare`'s verdicts right on a busy machine, and do `optimize`'s claims hold in a fresh process?"""

import contextlib
import statistics
import subprocess
import sys
import timeit

from harness import Targets, seconds

import greenprof as gp

TRIALS = 100
LOAD = """
import random, time
while True:
    end = time.perf_counter() + random.uniform(0.05, 0.6)
    while time.perf_counter() < end:
        bytes(8 << 20).count(1)
    time.sleep(random.uniform(0.05, 0.6))
"""
MODELS = {
    "ResNet-50": """model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}""",
    "DistilBERT": """name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
inputs = dict(transformers.AutoTokenizer.from_pretrained(name)("A quiet, fine film. " * 12, return_tensors="pt"))""",
}
SEARCH = """result = gp.optimize(model, inputs)
print(result, file=sys.stderr)
print(result.best, result.table.speedup[result.best])"""
# Timed without greenprof, in blocks that alternate, since the machine's speed drifts.
CHECK = """changed = gp.transform(model, {recipe!r}, inputs)
def block(candidate):
    return statistics.median(timeit.repeat(lambda: candidate(**inputs), number=1, repeat=9))
with torch.inference_mode():
    print(statistics.median(block(model) / block(changed) for _ in range(15)))"""


def work(steps):
    def loop():
        total = 0
        for step in range(steps):
            total ^= step
        return total

    return loop


@contextlib.contextmanager
def busy_neighbour():
    process = subprocess.Popen([sys.executable, "-c", LOAD])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def by_intervals(first, second):
    """The usual reading of two separate timings: they differ if their 95% intervals do not overlap."""
    means = [statistics.fmean(times) for times in (first, second)]
    margin = sum(1.96 * statistics.stdev(times) / len(times) ** 0.5 for times in (first, second))
    return "unclear" if abs(means[0] - means[1]) <= margin else "slower" if means[1] > means[0] else "faster"


def verdicts(targets):
    from torch.utils.benchmark import Timer

    tools = {
        "greenprof": lambda a, b: gp.compare({"a": a, "b": b}).table.verdict["b"],
        "timeit": lambda *pair: by_intervals(*(timeit.repeat(f, number=50, repeat=20) for f in pair)),
        "torch.utils.benchmark": lambda *pair: by_intervals(
            *(Timer("f()", globals={"f": f}).blocked_autorange(min_run_time=0.2).times for f in pair)
        ),
    }
    found = {(name, steps): [] for name in tools for steps in (10_000, 10_300)}
    durations = []
    with busy_neighbour():
        for _ in range(TRIALS):
            for (name, steps), answers in found.items():
                elapsed = seconds(lambda a=answers, n=name, s=steps: a.append(tools[n](work(10_000), work(s))))
                durations += [elapsed] * (name == "greenprof")
    for name in tools:
        false = sum(verdict in ("faster", "slower") for verdict in found[name, 10_000])
        true = found[name, 10_300].count("slower")
        print(f"{name}: {false} of {TRIALS} false differences, {true} of {TRIALS} true ones found")
        if name == "greenprof":
            targets.at_most("a function called different from itself", false, 0.05 * TRIALS)
            targets.at_least("a 3% difference found", true, 0.9 * TRIALS)
    print(f"greenprof's median trial: {statistics.median(durations):.2f} s")
    targets.at_most("longest trial, in seconds", max(durations), 2)


def claims(targets):
    def fresh(set_up, source):
        head = "import statistics, sys, timeit, torch, transformers, greenprof as gp\ntorch.manual_seed(0)\n"
        return subprocess.check_output([sys.executable, "-c", f"{head}{set_up}\n{source}"], text=True).split()

    for name, set_up in MODELS.items():
        recipe, claimed = fresh(set_up, SEARCH)[-2:]
        again = float(fresh(set_up, CHECK.format(recipe=recipe))[-1])
        print(f"{name}: {recipe} claimed {float(claimed):.2f}×, measured again {again:.2f}×")
        targets.at_most(f"{name}: difference from the claim", abs(again / float(claimed) - 1), 0.1)


if __name__ == "__main__":
    targets = Targets()
    for part in (claims, verdicts):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part(targets)
    targets.exit()
