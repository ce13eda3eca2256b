"""What a run says when its block runs out of memory."""

import gc

import numpy as np
import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.results.records.memory import bytes_by_kind

MIB = 1 << 20


class Greedy(nn.Module):
    def forward(self, x):
        return torch.empty(1 << 60, dtype=torch.uint8)


class Refusing(nn.Module):
    """Fails as torch's allocator does when little is asked for and nothing is left."""

    def __init__(self, in_backward=False):
        super().__init__()
        self.in_backward = in_backward

    def refuse(self, *_):
        raise torch.OutOfMemoryError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1048576 bytes.")

    def forward(self, x):
        if not self.in_backward:
            self.refuse()
        y = x.exp()
        y.grad_fn.register_hook(self.refuse)
        return y


def failed(work, **options):
    gc.collect()  # an earlier failure's tensors would be listed too
    with pytest.raises((RuntimeError, MemoryError)), gp.profile(**options) as run:
        work()
    return run


def said(run):
    return " ".join(repr(run).split())


@pytest.mark.parametrize("memory", [False, True])
def test_it_names_the_layer_the_line_the_request_and_what_was_alive(memory, tmp_path):
    model = nn.Sequential(nn.Linear(256, 1024), *(nn.Tanh() for _ in range(8)), Greedy())
    run = failed(lambda: model(torch.ones(8192, 256)), memory=memory)
    assert "in the forward pass of `9`" in said(run) and "return torch.empty(1 << 60" in said(run)
    assert run.records.out_of_memory.asked_bytes == 1 << 60
    if memory or torch.__version__ >= (2, 8):  # older versions hide what the graph keeps
        assert bytes_by_kind(run.records.out_of_memory.alive, "cpu")["activations"] >= 8 * 32 * MIB
    assert run.advice.finding[0] == "Make this allocation smaller"
    run.save(tmp_path / "run.json")
    assert gp.load(tmp_path / "run.json").advice.equals(run.advice)


def test_remedies_come_in_the_order_of_their_savings():
    deep = nn.Sequential(nn.Linear(1, 1024), *(nn.Tanh() for _ in range(16)), Refusing())
    advice = failed(lambda: deep(torch.ones(8192, 1)), memory=True).advice
    assert list(advice.finding[:2]) == ["Use gradient checkpointing", "Use a smaller batch"]
    assert advice.saving_bytes.is_monotonic_decreasing and "batches of 4,096" in advice.action[1]
    assert failed(lambda: deep.eval()(torch.ones(8192, 1)), memory=True).advice.finding[0] == "Turn autograd off"

    wide = nn.Sequential(nn.Linear(8192, 4096, bias=False), Refusing())
    optimizer = torch.optim.Adam(wide.parameters())
    wide[0](torch.ones(8192)).sum().backward()
    optimizer.step()
    savings = failed(lambda: wide(torch.ones(2, 8192))).advice.set_index("finding").saving_bytes
    assert list(savings.index[:2]) == ["Train fewer weights", "Use a lighter optimizer"]
    assert savings["Use a lighter optimizer"] == 2 * 128 * MIB + 4


def test_a_failure_in_the_backward_pass_names_its_layer():
    model = nn.Sequential(nn.Linear(2, 2), Refusing(in_backward=True), nn.Linear(2, 2))
    assert "in the backward pass of `1`" in said(failed(lambda: model(torch.ones(2)).sum().backward()))


def test_cudas_and_numpys_messages_and_a_bare_error():
    def on_cuda():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 1 has a total capacity of")

    def bare():
        raise MemoryError

    assert "Memory ran out on cuda:1" in said(run := failed(on_cuda)) and "asked for 1.50 GiB" in said(run)
    assert failed(lambda: np.empty(1 << 60, np.uint8), layers=False).records.out_of_memory.asked_bytes == 1 << 60
    assert "the error does not say" in said(failed(bare))
    assert failed(lambda: torch.ones(2) @ torch.ones(3)).records.out_of_memory is None
