"""A layer's MACs in a profile: right, or unknown, and never 0 for want of a formula."""

import inspect
import re

import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.flops import torch_layers

PRODUCTS = re.compile(r"F\.(bi)?linear|F\.conv|matmul|[.b]mm\(| @ |attention|_VF\.|einsum|_function\b")


def macs_of(layer, *inputs):
    with gp.profile() as run:
        layer(*inputs)
    return run.records.layers[0].macs


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyLoss"), reason="this torch does not have it")
@pytest.mark.parametrize(("is_chunked", "extra"), [(False, ()), (True, ()), (False, (2,))])
def test_a_loss_with_a_linear_layer_inside(is_chunked, extra):
    options = nn.LinearCrossEntropyOptions() if is_chunked else None
    loss = nn.LinearCrossEntropyLoss(8, 5, out_features=extra, options=options)
    assert macs_of(loss, torch.ones(3, 8), torch.zeros(3, *extra, dtype=torch.long)) == 3 * 8 * 5 * (2 if extra else 1)


def test_a_loss_with_a_distance_of_the_users_own_is_unknown():
    loss = nn.TripletMarginWithDistanceLoss(distance_function=lambda a, b: (a @ b.T).diagonal())
    assert macs_of(loss, *[torch.ones(3, 8)] * 3) is None


def test_a_layer_that_a_later_torch_adds_is_unknown():
    members = {"forward": lambda self, x: x @ x, "__module__": "torch.nn.modules.activation"}
    assert macs_of(type("SquaredUnit", (nn.Module,), members)(), torch.ones(2, 2)) is None


def test_no_layer_of_torch_that_counts_as_free_has_a_product_in_its_code():
    kinds = [kind for kind in vars(nn).values() if isinstance(kind, type) and issubclass(kind, nn.Module)]
    free = [kind for kind in kinds if torch_layers.formula_reader(kind)(nn.Module()) == 0]
    assert {nn.ReLU6, nn.BatchNorm2d, nn.ZeroPad2d, nn.MSELoss, nn.PixelUnshuffle} <= set(free)
    assert PRODUCTS.search(inspect.getsource(nn.Linear.forward))
    assert [kind for kind in free if PRODUCTS.search(inspect.getsource(kind.forward))] == []
