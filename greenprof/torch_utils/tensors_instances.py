"""Finds the process's tensors and optimizers through the garbage collector, so that nothing has to be registered."""

from __future__ import annotations

import functools
import gc
import itertools
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from greenprof.torch_utils import compat

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


class Instances(NamedTuple):
    tensors: list[Tensor]
    optimizers: list[Optimizer]


def all_instances() -> Instances:
    torch = sys.modules["torch"]
    found = instances_of(_with_subclasses(torch.Tensor) | _with_subclasses(torch.optim.Optimizer))
    tensors = [one for one in found if issubclass(type(one), torch.Tensor)]
    with compat.without_subclass_code():
        gradients = [gradient for tensor in tensors if (gradient := compat.gradient_of(tensor)) is not None]
    return Instances(tensors + gradients, [one for one in found if not issubclass(type(one), torch.Tensor)])


def instances_of(kinds: set[type]) -> list[Any]:
    # All in one call into C. Python could otherwise switch to a thread whose half-built tuples we were holding.
    objects: list[Any] = []
    found: list[Any] = []
    steps: list[Callable[[], None]] = [
        functools.partial(objects.extend, itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()]))),
        functools.partial(found.extend, itertools.compress(objects, map(kinds.__contains__, map(type, objects)))),
        objects.clear,  # it holds itself, and so would keep every object alive until the next full collection
    ]
    list(map(operator.call, steps))
    return found


def _with_subclasses(base: type) -> set[type]:
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return set(kinds)
