"""Runs torch's own samples of its operators with and without a profile, and prints those whose results differ.

It is a program of its own, because importing torch's test suite changes torch's settings for good.
Its argument is the most samples to take of each operator, type and mode.
"""

import contextlib
import itertools
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.definitions.nested import njt_op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import greenprof as gp

# Each type's mode, and whether it also runs backward.
CASES = {
    "float": (torch.float32, contextlib.nullcontext, True),
    "complex": (torch.complex64, contextlib.nullcontext, True),
    "inference": (torch.complex64, torch.inference_mode, False),
    "float inference": (torch.float32, torch.inference_mode, False),
    "autocast": (torch.float32, lambda: torch.autocast("cpu"), False),
}
# Under any dispatch mode, torch takes another route through these, which rounds differently.
# `lstsq` differs from call to call anyway.
ROUNDED = ("prod", "masked_fill", "matmul", "__rmatmul__", "cond", "eigvalsh", "svdvals", "norm", "lstsq")
_samples = {}


def samples(op, dtype, has_backward, most):
    needs_grad = has_backward and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    key = id(op), dtype, needs_grad
    if key not in _samples:  # making them takes longer than running them, so the modes share them
        seed()
        _samples[key] = []
        with contextlib.suppress(Exception):  # a few generators need torch's test runner
            every = list(op.sample_inputs("cpu", dtype, requires_grad=needs_grad, set_seed=False))
            _samples[key] = every[:: -(-len(every) // most) or 1]
    return _samples[key]


def seed():
    """`torch.manual_seed` would also format a stack trace for each kind of GPU, which takes a millisecond."""
    torch.default_generator.manual_seed(0)


def outcome(op, sample, mode):
    """The results and the gradients, or else the type of the error."""

    def copied(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    source, args, kwargs = inputs = tree_map_only(torch.Tensor, copied, (sample.input, sample.args, sample.kwargs))
    seed()
    try:
        with mode():
            results = tree_leaves(op.op(source, *args, **kwargs))
        outputs = [one for one in results if torch.is_tensor(one) and one.requires_grad]
        wanted = [one for one in tree_leaves(inputs) if torch.is_tensor(one) and one.requires_grad]
        if outputs and wanted:
            results += torch.autograd.grad(outputs, wanted, [one.detach() for one in outputs], allow_unused=True)
    except Exception as error:
        return [type(error).__name__]
    return results


@torch.inference_mode()
def are_same(first, second, tolerance):
    def dense(value):
        if not torch.is_tensor(value):
            return value
        return [one.detach() for one in value.unbind()] if value.is_nested else value.detach().to_dense()

    if any(isinstance(one, str) for one in first + second):
        return all(isinstance(one, str) for one in first + second) and first == second
    try:
        first, second = list(map(dense, first)), list(map(dense, second))
        torch.testing.assert_close(second, first, rtol=tolerance, atol=tolerance, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True


def main(most):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    operators = [op for op in op_db if "empty" not in op.name and op.name != "resize_"]  # those give any values
    checked = 0
    for (label, (dtype, mode, has_backward)), ops in itertools.product(CASES.items(), (operators, njt_op_db)):
        supported = [op for op in ops if dtype in op.supported_dtypes("cpu")]
        runs_backward = has_backward and ops is operators  # with some nested samples, torch crashes on its own
        calls = [(op, sample) for op in supported for sample in samples(op, dtype, runs_backward, most)]
        plain = [outcome(op, sample, mode) for op, sample in calls]
        checked += sum(not isinstance(results[0], str) for results in plain if results)
        for option in ("memory", "roofline"):
            with gp.profile(**{option: True}, energy=False):
                watched = [outcome(op, sample, mode) for op, sample in calls]
            for (op, _), first, second in zip(calls, plain, watched, strict=True):
                if op.name == "linalg.pinv" and label == "autocast":  # its last product then stays in float32
                    continue
                if not are_same(first, second, 1e-4 if op.name.endswith(ROUNDED) else 0):
                    print("differs:", op.full_name, label, option, flush=True)
    print(checked)


if __name__ == "__main__":
    main(int(sys.argv[1]))
