"""Work whose calls differ from one another, with the default settings."""

import contextlib
import itertools
import sys
import threading

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import greenprof as gp
from tests.support.basics import by_layer
from tests.support.simulated_work import Timed, batch
from tests.support.torch_features import needs_saved_tensors


def test_a_branch_that_is_taken_only_at_first():
    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.narrow = nn.Linear(4, 32), nn.Linear(4, 2)

        def forward(self, x, branch):
            return getattr(self, branch)(x)

    coder, x = Coder(), torch.ones(3, 4)
    with gp.profile() as run, torch.no_grad():
        for branch in ["wide"] * 300 + ["narrow"] * 5000:
            coder(x, branch)
    assert list(run.layers.calls) == [5300, 300, 5000]
    assert list(run.layers.macs[1:]) == [300 * 3 * 4 * 32, 5000 * 3 * 4 * 2]
    assert (run.traced_share, set(run.layers.time_source)) == (1, {"measured"})


@pytest.mark.slow
def test_long_prompts_and_then_single_tokens():
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=None)
    model = transformers.GPT2LMHeadModel(config).eval()
    with gp.profile() as run, torch.no_grad():
        model(torch.ones(2, 100, dtype=torch.long))
        model.generate(torch.ones(1, 5, dtype=torch.long), max_new_tokens=30, do_sample=False, pad_token_id=0)
    table = by_layer(run)
    assert table.calls[""] == table.calls["transformer"] == 1 + 30
    assert table.macs["transformer.h.0.mlp.c_fc"] == (200 + 5 + 29) * 16 * 64


def test_rare_slow_calls_count_in_full(work):
    calls = itertools.count(1)
    model = Timed(work, 0, Timed(work, 1), Timed(work, lambda x: 700 * (next(calls) % 400 == 0)))
    with gp.profile() as run:
        for _ in range(1200):
            model(batch()).sum().backward()
    assert list(run.layers.self_s) == [0, 1200, 2100]
    assert list(run.layers.backward_s) == [0, 2400, 4200]


def test_a_helper_that_no_model_holds_is_charged_to_each_caller(work):
    helper = Timed(work, 1)

    class Block(nn.Module):
        def forward(self, x):
            return helper(x)

    model = nn.Sequential(Block(), Block())
    with gp.profile() as run:
        model(batch())
    assert by_layer(run).total_s.to_dict() == {"": 2, "0": 1, "0.<Timed>": 1, "1": 1, "1.<Timed>": 1}


def test_a_layer_that_is_passed_down_lies_under_its_caller_and_its_weights_count_once():
    class Block(nn.Module):
        def forward(self, x, rotary):
            return rotary(x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rotary, self.blocks = nn.Linear(4, 4), nn.ModuleList([Block(), Block()])

        def forward(self, x):
            return [block(x, self.rotary) for block in self.blocks]

    with gp.profile() as run:
        Model()(batch())
    assert list(run.layers.layer) == ["", "blocks.0", "blocks.0.<rotary>", "blocks.1", "blocks.1.<rotary>"]
    assert run.layers.params.sum() == 20


def test_a_teacher_called_from_inside_its_student_stays_a_model(work):
    teacher = nn.Sequential(nn.Linear(4, 4), Timed(work, 5))

    class Student(Timed):
        def forward(self, x):
            return teacher(self.spend(x))

    student = Student(work, 1)
    with gp.profile() as run:
        student(batch())
    assert run.layers.groupby("model").self_s.sum().to_dict() == {"student": 1, "teacher": 5}


def test_nameless_helpers_take_one_row_each_and_come_after_the_model():
    class MakesNorms(nn.Module):
        def forward(self, x):
            norm = nn.LayerNorm(4)
            return nn.Sequential(nn.Tanh())(norm(x))

    model, kept = nn.Sequential(nn.Linear(4, 4), MakesNorms()), []
    with gp.profile() as run:
        for _ in range(50):
            kept.append(collate := [[nn.Flatten()]])
            nn.Linear(4, 1)(model(collate[0][0](batch())))
    assert len(run.layers) == 8 and set(run.layers.calls) == {50}
    assert list(run.layers.model.unique()) == ["model", "norm", "Linear", "Flatten"]


def test_the_replicas_of_data_parallel_are_their_model():
    def replicate(module):  # what `torch.nn.parallel.replicate` does for each GPU
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: replicate(child) for name, child in module._modules.items()}
        for name, weight in module._parameters.items():
            setattr(replica, name, weight * 1)
        return replica

    class Parallel(nn.DataParallel):
        def forward(self, x):
            threads = [threading.Thread(target=replicate(self.module), args=[part]) for part in x.chunk(2)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]

    model = Parallel(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    with gp.profile() as run:
        for _ in range(50):
            model(batch(6))
    assert by_layer(run).calls.to_dict() == {"": 50, "module": 100, "module.0": 100, "module.1": 100}
    assert (by_layer(run).macs["module.0"], run.layers.params.sum()) == (50 * 6 * 16, 20)


def test_one_evaluation_does_not_hide_the_training():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    with gp.profile() as run:
        model(batch(2)).sum().backward()
        with torch.no_grad():
            model.eval()(batch(64))
    assert run.layers.training.all() and run.layers.requires_grad.all()


def test_rankings_shares_and_advice_count_backward_time(work):
    class SlowBackward(Timed):
        def forward(self, x):
            output = self.spend(x)
            output.grad_fn.backward_s = 80
            return output

    model = nn.Sequential(*(Timed(work, 0.5) for _ in range(12)), SlowBackward(work, 0))
    with gp.profile() as run:
        model(batch()).sum().backward()
        work.sleep(2)
    first_row = repr(run).partition("Top layers")[2].splitlines()[2]
    assert "SlowBackward" in first_row and "80%" in first_row.replace(".0%", "%")
    assert run.advice.evidence[0].startswith("12 (SlowBackward) takes 80")


class Stepper(torch.optim.Optimizer):
    def __init__(self, work, error=None):
        super().__init__([nn.Parameter(torch.ones(1))], {})
        self.work, self.error = work, error

    def step(self, closure=None):
        self.work.sleep(1)
        loss = closure() if closure else None
        if self.error:
            raise self.error
        self.work.sleep(1)
        return loss


@pytest.mark.parametrize("step", [lambda o, closure: o.step(closure), lambda o, closure: o.step(closure=closure)])
def test_a_closures_work_is_not_the_optimizers(work, step):
    model, optimizer = Timed(work, 10), Stepper(work)

    def closure():
        work.sleep(100)
        model(batch()).sum().backward()
        return "loss"

    with gp.profile() as run:
        assert step(optimizer, closure) == "loss"
    assert (run.optimizer_s, run.forward_s, run.backward_s, run.other_s) == (2, 10, 20, 100)


def test_time_after_a_step_that_raised_is_not_the_optimizers(work):
    with gp.profile() as run:
        with contextlib.suppress(ValueError):
            Stepper(work, ValueError).step()
        work.sleep(100)
    assert (run.optimizer_s, run.other_s) == (1, 100)


def test_a_backward_pass_inside_a_forward_pass_counts_once(work):
    class Penalty(Timed):
        def forward(self, x):
            return torch.autograd.grad(super().forward(x).sum(), x)

    with gp.profile() as run:
        Penalty(work, 1, Timed(work, 10))(batch())
    assert run.layers[["self_s", "backward_s"]].values.tolist() == [[1, 2], [10, 20]]
    assert (run.forward_s, run.backward_s, run.wall_s) == (11, 22, 33)


def test_gradients_of_only_some_inputs(work):
    class Sides(Timed):
        def forward(self, left, right):
            return self.spend(left) + self.parts[0](left), self.spend(right)

    left, right = batch(), batch()
    with gp.profile() as run:
        outputs = Sides(work, 1, Timed(work, 10))(left, right)
        torch.autograd.grad([output.sum() for output in outputs], left)
    assert list(run.layers.backward_s) == [2, 20]


def test_a_benchmark_shares_the_counts_of_a_shared_layer_among_its_callers():
    shared = nn.Linear(4, 4)
    model = nn.Sequential(nn.Sequential(shared), nn.Sequential(shared, shared))
    table = by_layer(gp.benchmark(model, torch.ones(3, 4), iterations=3, energy=False))
    assert table.macs[["0.0", "1.0"]].tolist() == [3 * 16, 2 * 3 * 16]


def test_threads_that_share_a_model_lose_no_macs():
    model, x, interval_s = nn.Sequential(nn.Linear(4, 4), nn.RNNCell(4, 4)), torch.ones(2, 4), sys.getswitchinterval()
    serve = torch.no_grad()(lambda: [model(x) for _ in range(1000)])
    threads = [threading.Thread(target=serve) for _ in range(4)]
    with contextlib.ExitStack() as undo, gp.profile() as run:
        undo.callback(sys.setswitchinterval, interval_s)
        sys.setswitchinterval(1e-6)
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert list(run.layers.macs[1:]) == [4000 * 2 * 16, 4000 * 2 * (16 + 16)]


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_model_has_its_mode_and_its_output():
    training, evaluating = (torch.jit.script(nn.Linear(4, 2).train(mode)) for mode in (True, False))
    frozen = torch.jit.freeze(evaluating)
    with gp.profile() as run:
        for model in (training, evaluating, frozen):
            model(batch(3))
    assert run.notes == []
    assert run.layers[["training", "output_bytes"]].values.tolist() == [[True, 24], [False, 24], [False, 24]]


def test_gradients_per_sample_count_every_sample():
    model = nn.Sequential(nn.Linear(4, 2), nn.ConvTranspose1d(1, 1, 3))
    per_sample = torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))
    with gp.profile() as run:
        for samples in (10, 5):
            per_sample(torch.ones(samples, 1, 4))
    assert list(run.layers.macs[1:]) == [15 * 4 * 2, 15 * 2 * 3]
    assert run.layers.output_bytes[1] == 10 * 2 * 4


@needs_saved_tensors
def test_saved_bytes_are_the_largest_training_calls_whatever_ran_before():
    generator, critic = (nn.Sequential(nn.Linear(4, 4)) for _ in range(2))
    with gp.profile() as run:
        with torch.no_grad():
            generator(batch(64))
        critic.requires_grad_(False)(torch.ones(8, 4))
        for size in (2, 8, 4):
            generator(batch(size)).sum().backward()
        critic.requires_grad_(True)(torch.ones(8, 4)).sum().backward()
    assert list(run.layers[run.layers.type == "Linear"].saved_bytes) == [8 * 4 * 4] * 2


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_repeats_a_shared_layer_under_the_parent_that_called_it(work, reentrant):
    shared, helper = Timed(work, 1), Timed(work, 10)

    class Block(Timed):
        def forward(self, x):
            return checkpoint(lambda x: helper(self.parts[0](x)).exp(), x, use_reentrant=reentrant)

    model = nn.Sequential(Block(work, 0, shared), Block(work, 0, shared))
    with gp.profile() as run:
        model(batch()).sum().backward()
    rows = run.layers[run.layers.type == "Timed"]
    assert list(rows.layer) == ["0.parts.0", "0.<Timed>", "1.parts.0", "1.<Timed>"]
    assert rows[["calls", "self_s", "backward_s"]].values.tolist() == [[2, 2, 2], [2, 20, 20]] * 2


@pytest.mark.parametrize("inside_a_module", [False, True])
def test_a_gradient_penaltys_second_derivative_is_its_layers(work, inside_a_module):
    class SlowSecondDerivative(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return critic[0].spend(gradient * context.saved_tensors[0])

    class Layer(Timed):
        def forward(self, x):
            return SlowSecondDerivative.apply(x)

    class Penalty(Timed):
        def forward(self, x):
            return self.spend(torch.autograd.grad(self.parts[0](x).sum(), x, create_graph=True)[0])

    critic = nn.Sequential(Layer(work, 10))
    penalty = Penalty(work, 1, critic)
    with gp.profile() as run:
        (penalty if inside_a_module else penalty.forward)(batch()).sum().backward()
    backward_s = run.layers.set_index("type").backward_s
    assert (backward_s["Layer"], backward_s.sum()) == (10 + 20, 30 + 2 * inside_a_module)


def test_a_wait_after_the_last_node_is_no_layers(work):
    model, x = nn.Sequential(Timed(work, 1), Timed(work, 1)), batch()
    engine = torch.autograd.Variable._execution_engine  # DistributedDataParallel waits for the other ranks this way
    x.register_hook(lambda _: engine.queue_callback(lambda: work.sleep(100)))
    with gp.profile() as run:
        model(x).sum().backward()
    assert (list(run.layers.backward_s), run.backward_s) == ([0, 2, 2], 104)


def test_a_thread_that_trains_waits_for_its_data(work):
    model = Timed(work, 1)

    def train():
        model(batch()).sum().backward()
        for x in torch.utils.data.DataLoader(range(3), collate_fn=lambda _: work.sleep(10) or batch()):
            model(x).sum().backward()

    with gp.profile() as run:
        (thread := threading.Thread(target=train)).start()
        thread.join()
    assert (run.data_s, run.other_s) == (30, 0)


def test_an_error_that_is_kept_does_not_keep_its_step_open(work):
    errors = []

    def attempt(step):
        try:
            step()
        except (ValueError, ZeroDivisionError) as error:
            errors.append(error)

    with gp.profile() as run:
        attempt(lambda: Stepper(work).step(lambda: 1 / 0))
        work.sleep(100)
        attempt(Stepper(work, ValueError()).step)
        Stepper(work).step()
        work.sleep(100)
    assert (len(errors), run.optimizer_s, run.other_s) == (2, 1 + 1 + 2, 200)


def test_vmap_round_a_functionalised_model_counts_every_sample():
    with gp.profile() as run:
        torch.vmap(torch.func.functionalize(nn.Linear(4, 3)))(torch.ones(8, 2, 4))
    assert run.layers.macs[0] == 8 * 2 * 4 * 3
