"""How right the time by function and the forecast are, against clocks of the work's own.

Name `functions` or `forecast` to run only that part.
"""

import itertools
import random
import statistics
import sys
import tempfile
import time

import torch
import workloads
from harness import Targets, seconds

import greenprof as gp

MATRIX = torch.ones(200, 200)


def in_python(time_s):
    end = time.perf_counter() + time_s
    while time.perf_counter() < end:
        pass


def in_torch(time_s):
    end = time.perf_counter() + time_s
    while time.perf_counter() < end:
        MATRIX @ MATRIX


def asleep(time_s):
    time.sleep(time_s)


def mixed_work(call_s, generator):
    """Two seconds of three functions in turn. Gives the time of each."""
    truth = dict.fromkeys([in_python, in_torch, asleep], 0.0)
    while sum(truth.values()) < 2:
        for function, share in zip(truth, (0.5, 0.3, 0.2), strict=True):
            began = time.perf_counter()
            function(3 * call_s * share * generator.uniform(0.5, 1.5))
            truth[function] += time.perf_counter() - began
    return {function.__name__: time_s for function, time_s in truth.items()}


def functions(targets):
    generator = random.Random(0)
    for threads, call_s in itertools.product((1, torch.get_num_threads()), (0.1, 0.01, 0.002)):
        torch.set_num_threads(threads)
        points, covered = [], []
        for _ in range(10):
            with gp.profile() as run:
                truth = mixed_work(call_s, generator)
            rows = run.functions.set_index("function").loc[list(truth)]
            errors_s = (rows.total_s - list(truth.values())).abs()
            points.append(100 * errors_s.max() / run.wall_s)
            covered += list(errors_s <= rows.error_s)
        label = f"calls of {call_s * 1e3:g} ms and {threads} of torch's threads"
        print(
            f"{label}: {statistics.median(points):.1f} points at the median. "
            f"The stated error held {sum(covered)} of {len(covered)} times."
        )
        targets.at_most(f"worst share in ten runs of 2 s with {label}, in points", max(points), 5)


def trainer(steps):
    """DistilBERT on sentences of uneven length, with an evaluation after every 10 steps."""
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = (
        workloads.pretrained("AutoModelForSequenceClassification", name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    generator = random.Random(0)
    rows = [dict(tokenizer("A quiet, fine film. " * generator.randint(1, 6)), labels=n % 2) for n in range(1000)]
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(),
        max_steps=steps,
        per_device_train_batch_size=4,
        eval_strategy="steps",
        eval_steps=10,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    made = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows[:16], processing_class=tokenizer
    )
    made.remove_callback(transformers.PrinterCallback)
    return made


def forecast(targets):
    for _ in range(3):
        short, full = trainer(20), trainer(200)
        with gp.profile() as run:
            short.train()
        wall, true_s = run.forecast(steps=200).loc["wall_s"], seconds(full.train)
        print(
            f"Forecast {wall.value:.1f} s ({wall.low:.1f} to {wall.high:.1f}), true {true_s:.1f} s. "
            f"Ten times the short run would be {10 * run.wall_s / true_s - 1:+.1%} out."
        )
        targets.at_most("error of the forecast of 200 steps from 20", abs(wall.value / true_s - 1), 0.1)


if __name__ == "__main__":
    targets = Targets()
    parts = (functions, forecast)
    for part in parts:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part(targets)
    targets.exit()
