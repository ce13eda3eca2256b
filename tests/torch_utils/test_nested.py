"""The walker over nested values."""

import collections
import dataclasses

import numpy as np
import pytest
import torch

from greenprof.torch_utils import nested

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object
    label: str = "kept"


class OwnConstructor(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Labelled(list):
    def __init__(self, content, label):
        super().__init__([content])
        self.label = label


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
        lambda x: OwnConstructor(x, 2),
        lambda x: Labelled(x, "kept"),
        lambda x: torch.return_types.max((x, None)),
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


def test_a_list_subclass_keeps_its_attributes():
    assert nested.with_copied_arrays(Labelled(np.ones(1), "kept")).label == "kept"


def test_only_arrays_outside_other_classes_are_converted():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2, 1)])
    box = Box(np.ones(1))
    converted = nested.with_loose_arrays_mapped(lambda _: "converted", ([np.ones(1)], {"packed": packed}, box))
    assert converted[0] == ["converted"]
    assert converted[1]["packed"] is packed and converted[2] is box


def test_a_long_list_of_numbers_is_not_searched_for_tensors():
    class Unreadable(list):
        def __iter__(self):
            raise AssertionError("It was walked.")

    assert len(list(nested.tensors_in([Unreadable([1.0] * 1000), [torch.ones(1)] * 1000]))) == 1000
