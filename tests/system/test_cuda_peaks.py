"""torch's peak of GPU memory is right both for the user and in the run."""

import pytest
import torch
from torch import nn

import greenprof as gp
from tests.fakes.cuda import FakeGpu, TensorsOnGpu
from tests.support.basics import MIB


@pytest.fixture
def gpu(work, monkeypatch):
    fake = FakeGpu(work, monkeypatch, count=1)
    fake.weight()  # CUDA is now in use
    return fake


def spike(gpu, size):
    gpu.allocators[0].take(size)
    gpu.allocators[0].give_back(size)


def peak_of(run):
    return tuple(run.gpus.loc[0, ["peak_allocated_bytes", "is_peak_sampled"]])


def test_a_profile_leaves_the_users_peak_alone(gpu):
    spike(gpu, 900 * MIB)
    with gp.profile() as run:
        gpu.allocators[0].take(100 * MIB)
    assert torch.cuda.max_memory_allocated() == 900 * MIB
    assert peak_of(run) == (100 * MIB, True)
    assert "sampled" in next(line for line in repr(run).splitlines() if "Peak on" in line)


def test_a_new_record_is_exact(gpu):
    spike(gpu, 100 * MIB)
    with gp.profile() as run:
        spike(gpu, 300 * MIB)
    assert peak_of(run) == (300 * MIB, False)


def test_the_users_reset_does_not_lower_our_peak(gpu):
    reset = torch.cuda.reset_peak_memory_stats
    with gp.profile() as run:
        spike(gpu, 300 * MIB)
        torch.cuda.reset_peak_memory_stats()
        spike(gpu, 50 * MIB)
    assert peak_of(run) == (300 * MIB, False)
    assert torch.cuda.max_memory_allocated() == 50 * MIB and torch.cuda.reset_peak_memory_stats is reset


def test_following_tensors_resets_the_mark_without_lowering_an_outer_peak(gpu):
    with gp.profile() as outer:
        spike(gpu, 900 * MIB)
        with gp.profile(memory=True) as inner:
            spike(gpu, 50 * MIB)
    assert (peak_of(outer), peak_of(inner)) == ((900 * MIB, False), (50 * MIB, False))


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize(
    ("rows", "width", "classes"),
    [(2, 512, 8), (512, 32, 8), (256, 16, 2048)],
    ids=["in the optimizer", "in the layers", "in the loss"],
)
def test_below_an_earlier_record_a_training_steps_peak_is_within_a_tenth(gpu, rows, width, classes, foreach):
    allocator = gpu.allocators[0]
    with TensorsOnGpu(allocator):
        model = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, classes))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
        model.on_gpu = gpu.weight().requires_grad_(False)

        def train():
            for share in (4, 4, 4, 4, 1, 4):  # the largest batch comes late
                batch = torch.randn(-(-rows // share), width)
                nn.functional.cross_entropy(model(batch), torch.zeros(len(batch), dtype=torch.long)).backward()
                optimizer.step()
                optimizer.zero_grad()

        train()
        truth = allocator.peak
        spike(gpu, 10 * truth)
        with gp.profile() as run:
            train()
    assert peak_of(run) == (pytest.approx(truth, rel=0.1), True)


def test_below_an_earlier_record_a_loss_inside_the_model_is_seen(gpu):
    class Scored(nn.Sequential):
        def forward(self, batch):
            return nn.functional.cross_entropy(super().forward(batch), torch.zeros(len(batch), dtype=torch.long))

    with TensorsOnGpu(gpu.allocators[0]), torch.no_grad():
        model = Scored(nn.Linear(16, 2048))
        model.on_gpu = gpu.weight()
        model(torch.ones(256, 16))
        truth = gpu.allocators[0].peak
        spike(gpu, 10 * truth)
        with gp.profile() as run:
            model(torch.ones(256, 16))
    assert peak_of(run) == (pytest.approx(truth, rel=0.1), True)
