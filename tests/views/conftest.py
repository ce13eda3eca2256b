import pytest
import torch

import greenprof as gp
from tests.support.basics import RELEASED

KINDS = ["run", "benchmark", "comparison", "analysis", "sweep", "suite"]


@pytest.fixture(params=KINDS)
def result(request):
    """Each kind of result in turn."""
    return gp.load(RELEASED / f"{request.param}-format-1.json")


@pytest.fixture
def saved_run():
    return gp.load(RELEASED / "run-format-1.json")


@pytest.fixture(scope="session")
def huge_run():
    model = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(9_999)), torch.nn.Linear(2, 300))
    with gp.profile(energy=False) as run:
        model(torch.ones(2))
    return run
