"""Each rule has a sick workload, and the same one with the advice followed, which must be healthy and cheaper.

Time is simulated, from a stated cost model. Where the saving is in arithmetic or memory, torch itself counts it.
"""

import time

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import greenprof as gp
from tests.fakes.cuda import FakeGpu, Kernel
from tests.support.language_models import bert, charge, gpt2, prompt
from tests.support.simulated_work import Timed, TimedOptimizer, batch, marked_run


def profiled(work):
    with gp.profile() as run:
        work()
    return run


def has(result, finding):
    return any(name.startswith(finding) for name in result.advice.finding)


def check(finding, sick, cured):
    """The cure is quicker, by no more than the advice said that it could be."""
    assert has(sick, finding) and not has(cured, finding)
    (saving_s,) = sick.advice[sick.advice.finding.str.startswith(finding)].saving_s
    assert 0.3 * sick.wall_s < sick.wall_s - cured.wall_s
    assert saving_s == pytest.approx(sick.wall_s - cured.wall_s, rel=0.25)


def flops(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def test_single_rows(work):
    model, rows = nn.Linear(4, 4), torch.ones(64, 4)
    charge(work, model, lambda x: 1 + 0.1 * x.numel() / 4)  # a cost for each call, and one for each row

    def predict(size):
        return profiled(torch.no_grad()(lambda: [model(part) for part in rows.split(size)]))

    check("The model is called on one row", predict(1), predict(32))
    assert not has(predict(2), "The model is called on one row")
    assert has(profiled(lambda: [model(row) for row in rows]), "The model is called on one row")


def test_prompts_one_at_a_time(work):
    model = gpt2()
    charge(work, model.lm_head, 1)

    def answer(size):
        return profiled(lambda: [model.generate(part, max_new_tokens=2) for part in prompt(16).split(size)])

    check("The model is called on one row", answer(1), answer(16))


def test_tokens_of_one_sequence_cannot_be_batched(work):
    model = gpt2()
    charge(work, model.lm_head, 1)

    @torch.no_grad()
    def by_hand():
        cache = None
        for _ in range(20):
            cache = model(prompt(length=1), past_key_values=cache).past_key_values

    for generate in (by_hand, lambda: model.generate(prompt(), max_new_tokens=20)):
        assert not has(profiled(generate), "The model is called on one row")


@pytest.mark.parametrize("by_position", [False, True])
def test_padding(work, by_position):
    model = bert().eval()
    charge(work, model.encoder.layer[0].intermediate, lambda hidden: hidden.shape[1])

    def encode(length):
        mask = (torch.arange(length) < torch.tensor([[6], [8]])).long()
        return torch.no_grad()(lambda: model(mask, mask) if by_position else model(mask, attention_mask=mask))

    sick = profiled(encode(40))
    check("The input is mostly padding", sick, profiled(encode(8)))
    assert "82.5% of 80 positions" in " ".join(sick.advice.evidence)
    assert flops(encode(8)) < flops(encode(40)) / 4
    assert has(gp.benchmark(encode(40), warmup=1, iterations=1), "The input is mostly padding")


def test_generation_without_a_cache(work):
    model = gpt2()
    charge(work, model.transformer.ln_f, lambda hidden: hidden.shape[1])

    def generate(use_cache):
        return lambda: model.generate(prompt(), max_new_tokens=12, use_cache=use_cache)

    check("Generation has no KV cache", profiled(generate(False)), profiled(generate(True)))
    assert flops(generate(True)) < flops(generate(False)) / 4
    assert has(gp.benchmark(generate(False), warmup=1, iterations=1), "Generation has no KV cache")


@pytest.mark.parametrize("sets_mode", [True, False])
def test_evaluation_that_records_gradients(work, sets_mode):
    model, optimizer = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), Timed(work, 1)), TimedOptimizer(work, 1)

    def fit(records):
        kept = []
        with gp.profile() as run:
            for _ in range(3):
                model.train()(batch()).sum().backward()
                optimizer.step()
                saving = torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one.nbytes), lambda _: None)
                with torch.set_grad_enabled(records), saving:
                    for _ in range(4):
                        model.train(not sets_mode)(batch())
        return has(run, "Evaluation records gradients"), sum(kept) > 0

    assert (fit(records=True), fit(records=False)) == ((True, True), (False, False))


def test_warm_up(work):
    costs = iter([20, *[1] * 10, 20, *[1] * 11])
    model = Timed(work, lambda _: next(costs))
    predict = torch.no_grad()(lambda calls: [model(batch(2)) for _ in range(calls)])
    sick = profiled(lambda: predict(11))
    predict(1)
    check("Warm-up dominates", sick, profiled(lambda: predict(11)))
    assert not has(marked_run(work, [20, *[1] * 200]), "Warm-up dominates")


def start_slowly(_):
    time.sleep(0.4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_worker_start_up():
    model = nn.Linear(4, 4)

    def epochs(persistent):
        loader = torch.utils.data.DataLoader(
            torch.ones(8, 4), 2, num_workers=1, worker_init_fn=start_slowly, persistent_workers=persistent
        )
        list(loader)
        return profiled(torch.no_grad()(lambda: [model(rows) for _ in range(4) for rows in loader]))

    sick, cured = epochs(persistent=False), epochs(persistent=True)
    advice = sick.advice.set_index("finding").loc["Starting the DataLoader's workers dominates this run"]
    assert "4 times" in advice.evidence and "persistent_workers" in advice.action and advice.saving_s >= 3 * 0.4
    assert not has(cured, "Starting the DataLoader") and cured.data_s < sick.data_s - 1


def test_steps_that_slow_down(work):
    def fit(forgets):
        history = []
        with gp.profile() as run:
            for _ in range(30):
                history = [0] if forgets else [*history, 0]
                work.sleep(5 + len(history))
                gp.step()
        return run

    sick, cured = fit(forgets=False), fit(forgets=True)
    assert has(sick, "The steps slow down") and not has(cured, "The steps slow down")
    assert cured.wall_s < sick.wall_s / 3
    assert not has(marked_run(work, [1, 3, 2, 5, 1, 4] * 5), "The steps slow down")


def test_a_gpu_that_waits_for_the_host(clock, nvml, monkeypatch):
    gpu, card = FakeGpu(clock, monkeypatch, count=1), nvml.add(watts=50)
    model = Kernel(gpu, lambda x: 0.001 * len(x))
    monkeypatch.setattr("greenprof.tracing.modules.call_tree.measure_output", lambda _: (4, model.weight))

    def predict(size):
        card.percent = round(100 * min(1, 0.001 * size / 0.01))  # what NVML reports for this loop
        with gp.profile(energy=False) as run, torch.no_grad():
            for _ in range(1200 // size):
                clock.sleep(0.01)
                model(gpu.batch(size))
        return run

    check("The GPU waits for the host", predict(2), predict(12))
