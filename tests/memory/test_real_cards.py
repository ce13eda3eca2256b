"""What a plan adds for a real card: the caching allocator, the context, and bitsandbytes."""

import contextlib
import sys

import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.memory.planning.allocator import reserved_bytes
from tests.support.allocator import allocator_peak, by_kind
from tests.support.basics import MIB

ADAMW = torch.optim.AdamW


@pytest.mark.parametrize(
    ("trace", "capacity_mib", "expected_mib"),
    [
        ([1] * 4096, 99, 2),  # 512 B each, in one small segment
        ([1] * 4097, 99, 4),
        ([MIB + 1, 9 * MIB, 9 * MIB], 99, 20),  # they share a segment of 20 MiB
        ([10 * MIB + 1], 99, 12),
        ([30 * MIB, ~0, 12 * MIB, 18 * MIB], 99, 30),  # a cached block is split
        ([30 * MIB, ~0, 12 * MIB, 18 * MIB, ~1, ~2, 30 * MIB], 99, 30),  # and joined again
        ([30 * MIB, ~0, 40 * MIB], 99, 70),
        ([30 * MIB, ~0, 40 * MIB], 50, 40),  # under pressure, a free segment goes back to the driver
        ([30 * MIB, ~0, 12 * MIB, 40 * MIB], 60, 70),  # but not one that is partly in use
        ([12 * MIB, ~0, 11 * MIB, MIB + 1], 99, 32),  # a rest of 1 MiB is not split off
    ],
)
def test_the_allocator_follows_torchs_rules(trace, capacity_mib, expected_mib):
    assert reserved_bytes(trace, capacity_mib * MIB) == expected_mib * MIB


def wide(layers=4, width=4096):
    with torch.device("meta"):
        return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))


def test_a_named_card_has_its_context_and_the_largest_batch_is_the_last_that_fits():
    def planned(rows):
        return gp.plan_memory(wide(), (rows, 512, 4096), optimizer=ADAMW, limit="Tesla T4")

    plan = planned(8)
    assert (plan.device, plan.card, plan.fits) == ("cuda:0", "T4", True) and "It fits on a T4" in str(plan)
    assert plan.needed_bytes >= plan.peak_tensor_bytes + 200 * MIB and 14 * 2**30 < plan.limit_bytes < 16e9
    assert [planned(plan.max_batch_size + more).fits for more in (0, 1)] == [True, False]
    with pytest.raises(gp.ArgumentError, match="one of these cards: T4"):
        gp.plan_memory(wide(), (1, 4096), limit="T5")


@pytest.mark.parametrize("keep_output", [True, False])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_the_planned_loop_is_the_real_one(keep_output, accumulation):
    def make():
        return nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 2048))

    def real():
        optimizer, rows = torch.optim.SGD((model := make()).parameters()), torch.ones(1024, 512)
        for number in range(1, 2 * accumulation + 1):
            output = model(rows)
            loss = output.mean()
            output = output if keep_output else None
            loss.backward()
            if number % accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()

    loop = {"keep_output": keep_output, "accumulation": accumulation}
    plan = gp.plan_memory(make(), (1024, 512), optimizer=torch.optim.SGD, loss=torch.mean, **loop)
    assert plan.peak_tensor_bytes == pytest.approx(allocator_peak(real), rel=0.02)


@pytest.mark.parametrize(("quantize", "bytes_per_weight"), [("nf4", 0.5 + 4 / 64), ("int8", 1 + 4 / 4096)])
def test_quantised_weights_by_formula(quantize, bytes_per_weight):
    plan = gp.plan_memory(model := wide(), (1, 4096), quantize=quantize, limit="T4")
    assert by_kind(plan)["weights"] == 4 * 4096**2 * bytes_per_weight
    assert model[0].weight.shape == (4096, 4096) and "forward" not in vars(model[0]) and not list(model.buffers())


@pytest.mark.slow
def test_bitsandbytes_own_layers_and_optimizers():
    bnb = pytest.importorskip("bitsandbytes")
    packed = bnb.nn.Linear4bit(1024, 1024, bias=False, quant_type="nf4", compress_statistics=False).to("cpu")
    model, weights = nn.Sequential(nn.Linear(1024, 1024, bias=False), packed), 1024**2
    kinds = by_kind(gp.plan_memory(model, (4, 1024), optimizer=bnb.optim.AdamW8bit, device="cuda"))
    assert kinds["weights"] == 4 * weights + packed.weight.nbytes + packed.weight.quant_state.absmax.nbytes
    assert kinds["optimizer"] == 2 * (weights + 4 * weights // 256)
    paged = bnb.optim.PagedAdamW8bit(model[0].parameters())
    assert "optimizer" not in by_kind(gp.plan_memory(model, (4, 1024), optimizer=paged, device="cuda"))


def test_options_all_save_memory_and_the_smaller_batch_fits():
    model = nn.Sequential(nn.Linear(2048, 2048), nn.Tanh(), nn.Linear(2048, 2048)).half()
    options = gp.plan_memory(model, (9000, 2048), optimizer=torch.optim.SGD, limit=120 * MIB).options.set_index(
        "option"
    )
    assert list(options.index) == ["smaller batch with accumulation"] and options.fits.all()


def test_lbfgs_is_refused_by_name():
    with pytest.raises(gp.NotApplicableError, match="LBFGS"):
        gp.plan_memory(nn.Linear(4, 4), (2, 4), optimizer=torch.optim.LBFGS)


class Fails(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1024, 1024)

    def forward(this, rows):
        hidden = this.linear(rows).tanh()
        return hidden, torch.empty(1 << 46, dtype=torch.uint8)


def test_a_second_try_tells_its_tensors_from_the_first_ones(monkeypatch):
    model, rows = Fails(), torch.ones(4096, 1024)
    with pytest.raises(RuntimeError) as first:
        model(rows)
    monkeypatch.setattr(sys, "last_value", first.value, raising=False)
    monkeypatch.setattr(sys, "last_traceback", first.tb, raising=False)
    with contextlib.suppress(RuntimeError), gp.profile() as run:
        model(rows)
    failure = run.records.out_of_memory
    assert failure.place.phase == "forward"
    assert sum(row.bytes for row in failure.alive if row.kind == "activations") == 16 * MIB
    assert run.advice.set_index("finding").saving_bytes["Free the earlier error's tensors"] == 16 * MIB


def test_the_printed_line_frees_an_object_in_a_cycle_and_garbage_is_collected_first():
    class Experiment:
        def __init__(self):
            self.itself, self.data = self, torch.ones(8 * MIB, dtype=torch.uint8)

    experiment = Experiment()
    Experiment()
    in_use = gp.memory_in_use()
    assert in_use.table.set_index("holder").to_free["experiment"] == "del experiment; import gc; gc.collect()"
    assert "garbage collector was run first" in " ".join(in_use.notes) and experiment


@pytest.mark.parametrize("steps", [1, 2])
def test_one_step_says_that_the_optimizers_state_came_late(steps):
    optimizer = ADAMW((model := nn.Linear(8, 8)).parameters())
    with gp.profile(memory=True) as run:
        for _ in range(steps):
            model(torch.ones(2, 8)).sum().backward()
            optimizer.step()
    assert ("Profile two steps" in " ".join(run.notes)) == (steps == 1)
