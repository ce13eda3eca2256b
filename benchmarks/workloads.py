"""The work that overhead is measured on. Run with a workload's name, it times that work once per line of input."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from harness import seconds
from torch import nn


class Workload(NamedTuple):
    work: Callable[[], object]
    model: nn.Module | None = None


def pretrained(kind, name):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name)


def resnet(batch=1, calls=20):
    model = pretrained("AutoModelForImageClassification", "microsoft/resnet-50").eval()
    images = torch.randn(batch, 3, 224, 224)
    return Workload(torch.inference_mode()(lambda: [model(images) for _ in range(calls)]), model)


def training_step():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = pretrained("AutoModelForSequenceClassification", name).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-7)
    tokens, labels = torch.randint(1000, 9000, (8, 128)), torch.tensor([0, 1] * 4)

    def step():
        model(tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return Workload(step, model)


def generation():
    model, prompt = pretrained("AutoModelForCausalLM", "distilbert/distilgpt2").eval(), torch.arange(100, 108)[None]
    options = {"min_new_tokens": 64, "max_new_tokens": 64, "do_sample": False, "pad_token_id": 0}
    return Workload(lambda: model.generate(prompt, **options), model)


def mlp(calls=100_000):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    batch = torch.randn(1, 64)

    @torch.inference_mode()
    def loop():
        for _ in range(calls):
            model(batch)

    return Workload(loop, model)


def python_loop():
    def loop():
        total = 0
        for number in range(10_000_000):
            total += number % 7

    return Workload(loop)


WORKLOADS = {
    "resnet": resnet,
    "resnet8": lambda: resnet(batch=8, calls=5),
    "resnet1": lambda: resnet(calls=1),  # shows the fixed cost, which a longer run spreads out
    "training": training_step,
    "generation": generation,
    "mlp": mlp,
    "python": python_loop,
}

if __name__ == "__main__":
    work = (mlp(2000) if sys.argv[1] == "mlp" else WORKLOADS[sys.argv[1]]()).work  # Scalene runs torch.profiler too
    for _ in sys.stdin:
        print("seconds", seconds(work), flush=True)
