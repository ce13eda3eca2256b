"""The work that overhead is measured on. Each piece is short, so that many pairs of it fit in a minute."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn


class Workload(NamedTuple):
    work: Callable[[], object]
    model: nn.Module | None = None
    warm_up: Callable[[], object] | None = None  # a short call that meets the same layers


def pretrained(kind, name):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name)


def resnet(batch=1, calls=1):
    model = pretrained("AutoModelForImageClassification", "microsoft/resnet-50").eval()
    images = torch.randn(batch, 3, 224, 224)
    work = torch.inference_mode()(lambda: [model(images) for _ in range(calls)])
    return Workload(work, model, torch.inference_mode()(lambda: model(images)))


def training_step():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = pretrained("AutoModelForSequenceClassification", name).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-7)
    tokens, labels = torch.randint(1000, 9000, (2, 64)), torch.tensor([0, 1])

    def step():
        model(tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return Workload(step, model)


def generation():
    model, prompt = pretrained("AutoModelForCausalLM", "distilbert/distilgpt2").eval(), torch.arange(100, 108)[None]

    def generate(tokens):
        return model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, pad_token_id=0)

    return Workload(lambda: generate(4), model, lambda: generate(1))


def narrow_llama(device="cpu"):
    """Its 32 layers are so narrow that the host is the limit, as it is for a real LLM on a GPU."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 100}
    config = transformers.LlamaConfig(num_hidden_layers=32, eos_token_id=None, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).to(device).eval(), torch.ones(1, 4, device=device).long()

    def generate(tokens):
        return model.generate(prompt, max_new_tokens=tokens, do_sample=False, pad_token_id=0).tolist()

    return Workload(lambda: generate(8), model, lambda: generate(1))


def mlp(calls=1000):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    batch = torch.randn(1, 64)

    @torch.inference_mode()
    def loop():
        for _ in range(calls):
            model(batch)

    return Workload(loop, model, loop)


def python_loop():
    def loop():
        total = 0
        for number in range(1_000_000):
            total += number % 7

    return Workload(loop, None, loop)


def python_calls():
    """Its stack keeps changing, so it is sampled at the highest rate."""

    def remainder(number):
        return number % 7

    def loop():
        total = 0
        for number in range(700_000):
            total += remainder(number)

    return Workload(loop, None, loop)


WORKLOADS = {
    "resnet": resnet,
    "training": training_step,
    "generation": generation,
    "mlp": mlp,
    "python": python_loop,
    "calls": python_calls,
}
