"""A seeded generator of training loops, which run on a simulated clock and know the truth about themselves."""

import random
from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader

import greenprof as gp
from tests.support.simulated_work import TimedOptimizer, _Spend


@dataclass(frozen=True)
class Loop:
    """Times are in seconds, and a count of 0 leaves that work out."""

    forward_s: float
    backward_s: float
    optimizer_s: float
    data_s: float
    other_s: float
    steps_per_epoch: int
    batch_size: int = 4
    accumulation: int = 1
    optimizers: int = 1  # with none, the weights are updated by hand
    acting_calls: int = 0  # without gradients, in every step
    rollout_calls: int = 0  # before each epoch's updates
    evaluation_batches: int = 0
    evaluates_first: bool = False  # before each epoch, and not after it
    has_loader: bool = True
    setup_s: float = 0.0
    cold_steps: int = 0
    checkpoint_s: float = 0.0  # after each epoch
    noise: float = 0.0  # the deviation of each time, as a share of it

    @classmethod
    def drawn(cls, seed):
        draw = random.Random(seed)

        def sometimes(value, chance=0.5):
            return value if draw.random() < chance else type(value)()

        forward_s, optimizers = draw.uniform(0.5, 3), draw.choice([0, 1, 1, 1, 2, 3])
        rollout_calls = sometimes(draw.randint(6, 30), 0.2)
        return cls(
            forward_s=forward_s,
            backward_s=forward_s * draw.uniform(1, 2.5),
            optimizer_s=draw.uniform(0.1, 2),
            data_s=draw.uniform(0, 3),
            other_s=sometimes(draw.uniform(0, 3)),
            steps_per_epoch=draw.randint(6, 14),
            accumulation=draw.choice([1, 1, 2, 3]) if optimizers else 1,
            optimizers=optimizers,
            acting_calls=0 if rollout_calls else sometimes(draw.randint(1, 4), 0.3),
            rollout_calls=rollout_calls,
            evaluation_batches=sometimes(draw.randint(3, 30), 0.7),
            evaluates_first=not rollout_calls and draw.random() < 0.25,
            has_loader=not rollout_calls and draw.random() < 0.7,
            setup_s=sometimes(draw.uniform(5, 200), 0.7),
            cold_steps=draw.choice([0, 1, 1, 2]),
            checkpoint_s=sometimes(draw.uniform(15, 80), 0.4),
            noise=draw.choice([0, 0.02, 0.05, 0.1]),
        )

    def profiled(self, clock, epochs, seed=0, name=None):
        """Gives the run, and the true seconds of each part."""
        job = _Job(self, clock, seed)
        with gp.profile(name, energy=False) as run:
            job.run(epochs)
        return run, job.truth

    def expected_s(self, epochs):
        """Gives the time of a job without its noise, by arithmetic."""
        passes = max(1, self.optimizers) * self.accumulation
        batch_s = (self.acting_calls * self.forward_s + self.data_s) * self.accumulation
        step_s = passes * (self.forward_s + self.backward_s) + batch_s + self.optimizers * self.optimizer_s
        pauses_s = self.evaluation_batches * (self.forward_s + self.data_s) + self.checkpoint_s
        pauses_s += self.rollout_calls * 3 * self.forward_s
        cold_s = self.cold_steps * 3 * step_s
        return self.setup_s + cold_s + epochs * (self.steps_per_epoch * (step_s + self.other_s) + pauses_s)


class _Model(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, self.clock, self.backward_s = job, job.clock, 0.0
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, rows):
        job = self.job
        job.spend("forward", job.loop.forward_s)
        if not torch.is_grad_enabled():
            return rows
        return _Spend.apply(rows * self.weight, self, job.book("backward", job.loop.backward_s))


class _Job:
    def __init__(self, loop, clock, seed):
        self.loop, self.clock, self.truth = loop, clock, Counter()
        self._random, self._pause, self._is_cold = random.Random(seed), None, False

    def book(self, part, seconds):
        """A cold step takes four times as long, and all that it takes more is set-up."""
        seconds *= max(0.1, self._random.gauss(1, self.loop.noise))
        self.truth[self._pause or part] += seconds
        extra_s = 3 * seconds * (self._is_cold and not self._pause and part != "other")
        self.truth["setup"] += extra_s
        return seconds + extra_s

    def spend(self, part, seconds):
        self.clock.sleep(self.book(part, seconds))

    def batches(self, count):
        """Without a DataLoader, nothing tells a wait for data from other code."""
        loop = self.loop

        def load(_=None):
            seconds = self.book("data", loop.data_s)
            self.clock.sleep(seconds)
            return torch.ones(loop.batch_size, 2)

        if loop.has_loader:
            return DataLoader(range(count * loop.batch_size), loop.batch_size, collate_fn=load)
        return (load() for _ in range(count))

    def run(self, epochs):
        loop = self.loop
        models = [_Model(self) for _ in range(max(1, loop.optimizers))]
        optimizers = [TimedOptimizer(self.clock, 0) for _ in range(loop.optimizers)]
        loader = self.batches(loop.steps_per_epoch * loop.accumulation) if loop.has_loader else None
        self.spend("setup", loop.setup_s)
        for epoch in range(epochs):
            self.evaluate(models[0], loop.evaluation_batches * loop.evaluates_first)
            self.roll_out(models[0])
            batches = iter(loader or self.batches(loop.steps_per_epoch * loop.accumulation))
            for step in range(loop.steps_per_epoch):
                self._is_cold = not epoch and step < loop.cold_steps
                self.step(models, optimizers, batches)
            self._is_cold = False
            self.evaluate(models[0], loop.evaluation_batches * (not loop.evaluates_first))
            self.spend("other", loop.checkpoint_s)
        if not loop.has_loader:
            self.truth["other"] += self.truth.pop("data", 0)

    def step(self, models, optimizers, batches):
        for micro_batch in range(1, self.loop.accumulation + 1):
            rows = next(batches)
            with torch.no_grad():
                for _ in range(self.loop.acting_calls):
                    models[0](rows)
            for number, model in enumerate(models):
                model(rows).sum().backward()
                if optimizers and micro_batch == self.loop.accumulation:
                    optimizers[number].cost = self.book("optimizer", self.loop.optimizer_s)
                    optimizers[number].step()
        self.spend("other", self.loop.other_s)

    @torch.no_grad()
    def evaluate(self, model, count):
        self._pause = "evaluation"
        for rows in self.batches(count):
            model.eval()(rows)
        model.train()
        self._pause = None

    @torch.no_grad()
    def roll_out(self, model):
        self._pause = "rollout"
        for _ in range(self.loop.rollout_calls):
            model(torch.ones(1, 2))
            self.spend("rollout", 2 * self.loop.forward_s)  # the environment
        self._pause = None
