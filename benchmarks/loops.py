"""Are the steps and the forecast right on programs that are installed as packages, and left unchanged?

Each program is profiled for a short job. Its steps are set against the count that the program itself was asked for, and
its forecast against a longer job that runs without a profile.
"""

import logging
import statistics
import sys
import tempfile
import warnings
from functools import partial
from typing import NamedTuple

import torch
from harness import Targets, seconds

import greenprof as gp

SHORT, LONG = 2, 6  # epochs, or rounds
TRIALS = 3  # a shared machine's speed can differ by a fifth between the short job and the long one
TEXT_MODEL, TOKENIZER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "distilbert/distilgpt2"
FOLDER = tempfile.TemporaryDirectory()
QUIET = {"output_dir": FOLDER.name, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}


class Job(NamedTuple):
    run: object
    steps: int
    has_epochs: bool = False


def trainer(epochs):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(TEXT_MODEL)
    rows = [dict(tokenizer("A quiet, fine film."), labels=1)] * 64
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
    arguments = transformers.TrainingArguments(num_train_epochs=epochs, **options, **QUIET)
    return Job(
        transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows * 2).train, 8 * epochs, True
    )


def lightning(epochs):
    import lightning
    from lightning.pytorch.demos import LightningTransformer, Transformer

    class Validated(LightningTransformer):
        def validation_step(self, batch):
            self(*batch)

        def prepare_data(self):
            """The demo would download its corpus."""

    model = Validated(vocab_size=2000)
    assert isinstance(model.model, Transformer)
    loader = partial(torch.utils.data.DataLoader, [(tokens := torch.arange(32), tokens)] * 400, batch_size=8)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fitter = lightning.Trainer(max_epochs=epochs, limit_train_batches=20, enable_model_summary=False, **options)
    return Job(partial(fitter.fit, model, loader(), loader()), 20 * epochs, True)


def ppo(rounds):
    import stable_baselines3

    agent = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", n_steps=1024, n_epochs=5, seed=0)
    return Job(partial(agent.learn, 1024 * rounds), rounds * 5 * 1024 // 64)


def dqn(rounds):
    import stable_baselines3

    agent = stable_baselines3.DQN("MlpPolicy", "CartPole-v1", learning_starts=0, train_freq=4, seed=0)
    return Job(partial(agent.learn, 1000 * rounds), 250 * rounds)


def sac(rounds):
    import stable_baselines3

    agent = stable_baselines3.SAC("MlpPolicy", "Pendulum-v1", learning_starts=0, seed=0)
    return Job(partial(agent.learn, 50 * rounds), 50 * rounds)


def small_language_model():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER, pad_token="<|endoftext|>")
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2)), tokenizer


def dpo(epochs):
    import datasets
    import trl

    (model, tokenizer), (reference, _) = small_language_model(), small_language_model()
    rows = datasets.Dataset.from_list([{"prompt": "The film was", "chosen": " fine.", "rejected": " long."}] * 40)
    arguments = trl.DPOConfig(num_train_epochs=epochs, per_device_train_batch_size=4, bf16=False, **QUIET)
    fitter = trl.DPOTrainer(model, reference, arguments, train_dataset=rows, processing_class=tokenizer)
    return Job(fitter.train, 10 * epochs, True)


def grpo(epochs):
    import datasets
    import trl

    def length(completions, **_):
        return [float(len(text)) for text in completions]

    model, tokenizer = small_language_model()
    rows = datasets.Dataset.from_list([{"prompt": "The film was"}] * 8)
    options = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 12, "bf16": False}
    arguments = trl.GRPOConfig(num_train_epochs=epochs, **options, **QUIET)
    return Job(trl.GRPOTrainer(model, length, arguments, rows, processing_class=tokenizer).train, 8 * epochs, True)


def diffusion(rounds):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(32, block_out_channels=(32, 64), **blocks).eval()
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    return Job(partial(pipeline, num_inference_steps=20 * rounds), 20 * rounds)


class Trial(NamedTuple):
    miscounted: int
    error: float
    is_held: bool  # by the forecast's interval


def trial(program):
    short, long = program(SHORT), program(LONG)
    with gp.profile() as run:
        short.run()
    true_s = seconds(long.run)
    row = (run.forecast(epochs=LONG) if short.has_epochs else run.forecast(long.steps)).loc["wall_s"]
    counts = run.steps.groupby("kind")["count"].sum()
    found = counts.get("train", counts.get("eval", 0))
    print(f"{program.__name__}: {row.value:.1f} s ({row.low:.1f} to {row.high:.1f}) for a true {true_s:.1f} s")
    return Trial(abs(found - short.steps), row.value / true_s - 1, row.low <= true_s <= row.high)


def main(names):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    targets = Targets()
    for program in (trainer, lightning, ppo, dqn, sac, dpo, grpo, diffusion):
        if names and program.__name__ not in names:
            continue
        program(1).run()  # so that neither job pays for the imports
        trials, name = [trial(program) for _ in range(TRIALS)], program.__name__
        error = statistics.median(one.error for one in trials)
        print(f"{name}: median {error:+.0%}, interval held {sum(one.is_held for one in trials)} of {TRIALS}.")
        targets.at_most(f"{name}, steps miscounted", sum(one.miscounted for one in trials), 0)
        targets.at_most(f"{name}, error of the forecast", abs(error), 0.15)
    targets.exit()


if __name__ == "__main__":
    main(sys.argv[1:])
