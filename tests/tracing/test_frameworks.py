"""Phases in real training loops and in `generate`, against timers of the test's own.

Every part of a step moves a simulated clock by a known amount, so a busy machine changes nothing.
"""

import pytest
import torch
import transformers

import greenprof as gp
from tests.support.basics import by_layer

pytestmark = pytest.mark.slow
COST_S = {"forward": 10, "backward": 100, "optimizer": 1000, "data": 10_000, "other": 100_000}


class Timers:
    def __init__(self, clock):
        self.clock, self.seconds, self.forward_calls = clock, dict.fromkeys(COST_S, 0), 0

    def spend(self, phase):
        self.seconds[phase] += COST_S[phase]
        self.clock.sleep(COST_S[phase])

    def watch(self, layer):
        def after_forward(module, args, output):
            self.forward_calls += 1
            self.spend("forward")
            if output.requires_grad:
                output.grad_fn.register_hook(lambda *_: self.spend("backward"))

        layer.register_forward_hook(after_forward)

    def collate(self, rows):
        self.spend("data")
        return {"input_ids": torch.stack(rows), "labels": torch.stack(rows)}

    def optimizer(self, model):
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
        optimizer.register_step_post_hook(lambda *_: self.spend("optimizer"))
        return optimizer

    def check(self, run):
        assert {phase: getattr(run, f"{phase}_s") for phase in COST_S} == self.seconds
        (row,) = run.layers[run.layers.layer.str.endswith("ln_f")].itertuples()
        assert (row.calls, row.self_s) == (self.forward_calls, self.seconds["forward"])
        assert row.backward_s == self.seconds["backward"] or not self.seconds["backward"]
        assert run.notes == [] or "saved_bytes" in run.notes[0]


@pytest.fixture
def timers(work):
    return Timers(work)


@pytest.fixture
def model(timers):
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=None)
    model = transformers.GPT2LMHeadModel(config)
    timers.watch(model.transformer.ln_f)
    return model


ROWS = [torch.arange(8) for _ in range(16)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("with_lora", [False, True])
def test_trainer_with_accumulation_and_evaluation(model, timers, with_lora, tmp_path):
    if with_lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], task_type="CAUSAL_LM"))

    class Logs(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            timers.spend("other")

    arguments = transformers.TrainingArguments(
        tmp_path,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        model, arguments, timers.collate, ROWS, ROWS, callbacks=[Logs()], optimizers=(timers.optimizer(model), None)
    )
    with gp.profile() as run:
        trainer.train()
    assert (timers.forward_calls, timers.seconds["optimizer"]) == (8 + 2, 4 * COST_S["optimizer"])
    timers.check(run)


@pytest.mark.filterwarnings("ignore")
def test_lightning_which_runs_each_step_in_a_closure(model, timers):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, number):
            timers.spend("other")
            return self.model(**batch).loss

        def configure_optimizers(self):
            return timers.optimizer(self)

    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
    with gp.profile() as run:
        trainer.fit(Task(), torch.utils.data.DataLoader(ROWS, batch_size=4, collate_fn=timers.collate))
    assert timers.seconds["other"] == 4 * COST_S["other"]
    timers.check(run)


def test_generate(model, timers):
    def between_tokens(tokens, scores):
        timers.spend("other")
        return scores

    with gp.profile() as run:
        model.eval().generate(ROWS[0][None], max_new_tokens=12, logits_processor=[between_tokens], pad_token_id=0)
    assert by_layer(run).calls[""] == 12
    timers.check(run)
