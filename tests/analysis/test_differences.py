"""When results are said to have done unlike work."""

import itertools

import pytest
import torch
from torch import nn

import greenprof as gp


def classifier(width):
    return nn.Sequential(nn.Conv2d(3, width, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, width))


def as_run(model, images):
    with gp.profile() as run:
        model(images)
    return run


def as_benchmark(model, images):
    return gp.benchmark(model, images, warmup=0, iterations=1)


def as_benchmark_of_a_closure(model, images):
    return gp.benchmark(lambda: model(images), warmup=0, iterations=1)


@pytest.mark.parametrize(
    ("first", "second"),
    list(itertools.combinations_with_replacement([as_run, as_benchmark, as_benchmark_of_a_closure], 2)),
)
@pytest.mark.parametrize(
    ("width", "shape", "differs"),
    [
        (4, (2, 3, 8, 8), False),
        (6, (2, 3, 8, 8), False),
        (4, (5, 3, 8, 8), True),
        (4, (2, 3, 9, 9), True),
        (6, (5, 3, 8, 8), True),
    ],
    ids=["same", "another model", "another batch", "another image size", "another model and batch"],
)
def test_only_unlike_inputs_are_called_different(first, second, width, shape, differs):
    results = [first(classifier(4), torch.ones(2, 3, 8, 8)), second(classifier(width), torch.ones(shape))]
    notes = " ".join(gp.compare(results).notes)
    assert ("different inputs" in notes) == differs
    assert "numbers of items" not in notes
