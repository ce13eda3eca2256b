"""Each finding appears when its fault is there, and a healthy run has none."""

import time

import pytest
import torch
from torch import nn

import greenprof as gp
from tests.fakes.layers import Sleep
from tests.support.basics import MIB, fresh_pages, linux_only

BATCH = torch.ones(4, 8)


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def network(*delays):
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), *map(Sleep, delays or (0.05, 0.05, 0.05)))


def findings(work):
    with gp.profile() as run:
        work()
    return run.advice.set_index("finding")


@torch.no_grad()
def infer(model=None):
    (model or network().eval())(BATCH)


def test_healthy_inference_and_training_get_none():
    assert findings(infer).empty
    assert findings(lambda: network()(BATCH).sum().backward()).empty


def test_a_bottleneck():
    row = findings(lambda: infer(network(0.01, 0.3, 0.01).eval())).loc["One layer is a bottleneck"]
    assert row.evidence.startswith("3 (Sleep)")
    assert row.saving_s >= 0.3


def test_autograd_and_train_mode():
    assert list(findings(lambda: network().eval()(BATCH)).index) == ["Autograd is on, with no backward pass"]
    assert list(findings(lambda: infer(network())).index) == ["The model is in train mode, with no backward pass"]


def test_time_outside_the_model():
    assert findings(lambda: (infer(), time.sleep(0.5))).cost_s["Most time is outside the model"] >= 0.5


def test_an_unused_gpu(nvml):
    nvml.add(watts=50)
    assert list(findings(infer).index) == ["A GPU is unused"]


def test_too_many_threads():
    torch.set_num_threads(1024)
    with gp.profile() as run:
        Sleep(0.05)(BATCH)
    assert list(run.advice.finding) == ["Too many threads"]


@linux_only
@pytest.mark.parametrize("leaks", [True, False])
def test_growing_memory(leaks):
    kept = []

    def work():
        for step in range(20):
            if leaks or step == 1:
                kept.append(fresh_pages(5 * MIB if leaks else 100 * MIB))
            time.sleep(0.03)

    assert ("Memory keeps growing" in findings(work).index) == leaks


def test_fp32_weights():
    model = nn.Linear(4096, 4096, bias=False, device="meta")
    assert list(gp.analyze(model, (1, 4096)).advice.saving_bytes) == [3 * 4096**2]
    assert gp.analyze(model.half(), (1, 4096)).advice.empty
