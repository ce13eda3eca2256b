"""What some kernels take and give back within one operator, which no follower of tensors can see."""

import math
from collections.abc import Sequence
from typing import Any

CONVOLUTIONS = ("aten::convolution", "aten::convolution_backward")
_FUSED_ENCODERS = ("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention")
WITH_LARGE_WORKSPACE = (*_FUSED_ENCODERS, "aten::mkldnn_rnn_layer_backward")


def estimated_bytes(name: str, args: Sequence[Any], result: Any, *, is_on_cpu: bool) -> int:
    """The figures are oneDNN's and the CPU kernels'. They are also the allowance for cuDNN."""
    if name == "aten::convolution":  # it copies its operands into layouts of its own
        return int(max(args[0].nbytes + args[1].nbytes, result.nbytes))
    if name == "aten::convolution_backward":
        gradient, source, weight = args[:3]
        copied = 0 if gradient.is_contiguous() or gradient.stride(1) == 1 else gradient.nbytes
        return int(copied + max(gradient.nbytes + source.nbytes, weight.nbytes))
    if name == "aten::mkldnn_rnn_layer_backward":  # the gradients of four gates and two states
        return 6 * int(args[7].nbytes)
    if name not in _FUSED_ENCODERS or args[0].is_nested or args[0].dim() != 3:
        return 0
    source, heads = args[0], args[2 if "encoder" in name else 4]
    scores = heads * math.prod(source.shape[:2]) * source.shape[1] * source.element_size()
    gives_scores = "encoder" not in name and (len(args) < 11 or args[10])
    return int(4 * source.nbytes + (scores if is_on_cpu or gives_scores else 0))
