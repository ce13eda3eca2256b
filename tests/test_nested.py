"""The walker over nested values."""

import collections
import dataclasses

import numpy as np
import pytest
import torch

from greenprof import nested

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object
    label: str = "kept"


class Registered:
    def __init__(self, content):
        self.content = content


torch.utils._pytree.register_pytree_node(Registered, lambda r: ([r.content], None), lambda items, _: Registered(*items))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: [1, (x, None)],
        lambda x: Pair("text", x),
        lambda x: collections.OrderedDict(a={"b": x}),
        lambda x: collections.UserDict(a=x),
        Box,
        Registered,
    ],
)
def test_a_container_is_rebuilt_in_its_own_type_and_left_as_it_was(wrap):
    original = wrap(torch.ones(1))
    doubled = nested.mapped(lambda tensor: 2 * tensor, original, nested.is_tensor)
    assert type(doubled) is type(original)
    assert [tensor.item() for tensor in nested.tensors_in([original, doubled])] == [1, 2]


def test_an_array_given_twice_is_copied_once():
    array = np.ones(2)
    first, second = nested.with_copied_arrays([array, array])
    assert first is second and first is not array


def test_a_container_that_holds_itself_ends_the_walk():
    loop = []
    loop.append(loop)
    assert list(nested.tensors_in(loop)) == []
