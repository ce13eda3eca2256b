"""Makes cases from a few choices: from presets, which stand for a block of an architecture, and from typed sizes."""

import re
from collections.abc import Mapping, Sequence

import yaml

from greenprof.errors import ArgumentError
from greenprof.suites import cases
from greenprof.suites.cases import FAMILY, Setting

# A preset is steps, each of an operator and its sizes.
#   conv, depthwise: channels, side, [output channels,] kernel, stride     pointwise: channels, side, output channels
#   conv1d: channels, length, output channels, kernel, stride              linear, matmul: m, k, n
#   attention, causal: batch, length, width, heads                         embedding: vocabulary, length, width
#   any other operator: its input_shape
_PRESETS = """
tiny_cnn: conv 3 32 16 3 1, relu 1 16 32 32, maxpool2d 1 16 32 32, conv 16 16 32 3 1, global_avgpool2d 1 32 16 16,
    linear 1 32 10
mobilenet_block: depthwise 32 28 3 1, batchnorm2d 1 32 28 28, relu6 1 32 28 28, pointwise 32 28 64,
    batchnorm2d 1 64 28 28
resnet_basic_block: conv 32 28 32 3 1, batchnorm2d 1 32 28 28, relu 1 32 28 28, conv 32 28 32 3 1, add 1 32 28 28
transformer_encoder_tiny: layernorm 1 32 64, linear 32 64 192, attention 1 32 64 4, linear 32 64 256, gelu 1 32 256,
    linear 32 256 64
mlp_edge: linear 1 128 256, relu 1 256, linear 1 256 64, relu 1 64, linear 1 64 10, softmax 1 10
efficientnet_mbconv: pointwise 16 28 96, silu 1 96 28 28, depthwise 96 28 5 1, global_avgpool2d 1 96 28 28,
    sigmoid 1 96 1 1, pointwise 96 28 16
convnext_block: depthwise 48 14 7 1, layernorm 1 14 14 48, linear 196 48 192, gelu 1 196 192, linear 196 192 48,
    add 1 48 14 14
unet_encoder_block: conv 16 32 32 3 1, relu 1 32 32 32, conv 32 32 32 3 1, maxpool2d 1 32 32 32
unet_decoder_block: upsample_nearest2d 1 32 16 16, concat 1 32 32 32, conv 64 32 32 3 1, relu 1 32 32 32,
    conv 32 32 32 3 1
deeplab_aspp_tiny: pointwise 64 16 32, conv 64 16 32 3 1, global_avgpool2d 1 64 16 16, concat 1 32 16 16,
    pointwise 64 16 32
fpn_lateral_block: pointwise 64 32 32, upsample_nearest2d 1 32 16 16, add 1 32 32 32, conv 32 32 32 3 1
yolo_head_tiny: conv 64 20 64 3 1, batchnorm2d 1 64 20 20, silu 1 64 20 20, pointwise 64 20 255, sigmoid 1 255 20 20
detection_neck_pan: upsample_nearest2d 1 32 10 10, concat 1 32 20 20, pointwise 64 20 32, silu 1 32 20 20,
    conv 32 20 32 3 2
segmentation_head: conv 32 32 32 3 1, relu 1 32 32 32, pointwise 32 32 21, upsample_nearest2d 1 21 32 32,
    softmax 1 64 64 21
vit_patch_embed: conv 3 64 96 8 8, reshape 1 96 8 8, transpose 96 64, add 1 64 96, layernorm 1 64 96
swin_window_attention_tiny: layernorm 4 49 96, linear 196 96 288, attention 4 49 96 3, linear 196 96 96, add 4 49 96
bert_ffn_block: linear 32 128 512, gelu 1 32 512, linear 32 512 128, add 1 32 128, layernorm 1 32 128
gpt_decoder_tiny: embedding 1024 32 64, layernorm 1 32 64, linear 32 64 192, causal 1 32 64 4, linear 32 64 256,
    gelu 1 32 256, linear 32 256 64
recommender_embedding_mlp: embedding 4096 26 16, flatten 1 26 16, linear 1 416 128, relu 1 128, linear 1 128 1,
    sigmoid 1 1
speech_command_cnn: conv 1 40 32 5 2, relu 1 32 20 20, depthwise 32 20 3 1, pointwise 32 20 32,
    global_avgpool2d 1 32 20 20, linear 1 32 12
wav2vec_conv_frontend: conv1d 1 4000 32 10 5, instance_norm 1 32 1 799, gelu 1 32 799, conv1d 32 799 32 3 2,
    layernorm 1 399 32
autoencoder_bottleneck: linear 1 784 128, relu 1 128, linear 1 128 16, linear 1 16 128, linear 1 128 784, sigmoid 1 784
gan_generator_block: upsample_nearest2d 1 64 8 8, conv 64 16 32 3 1, batchnorm2d 1 32 16 16, relu 1 32 16 16,
    conv 32 16 3 3 1, tanh 1 3 16 16
super_resolution_block: conv 3 32 32 5 1, prelu 1 32 32 32, conv 32 32 12 3 1, depth_to_space 1 12 32 32
lstm_gate_block: linear 1 64 512, linear 1 128 512, sigmoid 1 384, tanh 1 128, mul 1 128, add 1 128
gru_gate_block: linear 1 64 384, linear 1 128 384, sigmoid 1 256, mul 1 128, tanh 1 128, add 1 128
pointnet_mlp_block: linear 1024 3 64, relu 1 1024 64, linear 1024 64 128, reduce_max 1 128 1024, linear 1 128 40
graphsage_mlp_block: embedding 2048 640 64, reduce_mean 64 64 10, linear 64 128 64, relu 64 64, l2_normalize 64 64
anomaly_mlp: linear 1 640 128, relu 1 128, linear 1 128 8, linear 1 8 128, linear 1 128 640, pairwise_distance 1 640
mobilenetv2_tiny: conv 3 64 16 3 2, pointwise 16 32 96, relu6 1 96 32 32, depthwise 96 32 3 2, pointwise 96 16 24,
    global_avgpool2d 1 24 16 16, linear 1 24 10
resnet18_tiny: conv 3 64 32 7 2, maxpool2d 1 32 32 32, conv 32 16 32 3 1, add 1 32 16 16, conv 32 16 64 3 2,
    global_avgpool2d 1 64 8 8, linear 1 64 10
efficientnet_lite_tiny: conv 3 64 16 3 2, relu6 1 16 32 32, pointwise 16 32 96, depthwise 96 32 5 2,
    pointwise 96 16 24, global_avgpool2d 1 24 16 16
yolo_tiny_head: conv 64 13 128 3 1, batchnorm2d 1 128 13 13, leaky_relu 1 128 13 13, pointwise 128 13 255,
    sigmoid 1 255 13 13
tinybert_block: linear 32 312 936, attention 1 32 312 12, layernorm 1 32 312, linear 32 312 1200, gelu 1 32 1200,
    linear 32 1200 312
whisper_tiny_encoder: conv1d 80 102 384 3 1, gelu 1 384 100, layernorm 1 50 384, attention 1 50 384 6,
    linear 50 384 1536, linear 50 1536 384
llama_mlp_attention_micro: rmsnorm 1 32 128, linear 32 128 384, rotary_embedding 1 4 32 32, causal 1 32 128 4,
    linear 32 128 688, swiglu 1 32 688, linear 32 344 128
"""
PRESETS = dict(line.split(": ") for line in _PRESETS.strip().replace(",\n", ",").splitlines())

_SHORT_NAMES = {"attention": "scaled_dot_product_attention", "causal": "causal_self_attention"}
_KEYS_BY_FAMILY = {
    "matrix": ("matrix_m", "matrix_k", "matrix_n"),
    "attention": ("batch_size", "sequence_length", "embedding_dim", "num_heads"),
    "lookup": ("vocab_size", "sequence_length", "embedding_dim"),
}
# The sizes that the wizard and the form ask for, with the values that they offer.
_SIZES = {
    "convolution": {"batch": 1, "channels": 16, "height": 32, "width": 32, "output_channels": 32},
    "matrix": {"matrix_m": 128, "matrix_k": 128, "matrix_n": 128},
    "attention": {"sequence_length": 64, "embedding_dim": 64, "num_heads": 4},
    "lookup": {"vocab_size": 1024, "sequence_length": 64, "embedding_dim": 64},
}


def expand(preset: str, precisions: tuple[str, ...]) -> list[cases.Case]:
    """Makes the cases of a preset."""
    found = []
    for number, step in enumerate(PRESETS[preset].split(","), 1):
        kind, *sizes = step.split()
        operator, settings = _step(kind, tuple(map(int, sizes)))
        found.append(cases.make(f"{preset}_{number}_{operator}", operator, precision_modes=precisions, **settings))
    return found


def _square(channels: int, side: int, kernel: int = 1, stride: int = 1) -> dict[str, Setting]:
    """Gives the settings of a convolution on a square image, padded to keep its size unless it cuts patches."""
    padding = 0 if kernel == stride else kernel // 2
    shape = (1, channels, side, side)
    return {"input_shape": shape, "kernel_size": (kernel, kernel), "stride": stride, "padding": padding}


def _step(kind: str, sizes: tuple[int, ...]) -> tuple[str, dict[str, Setting]]:
    """Gives the operator and the settings of one step of a preset."""
    if kind in ("conv", "pointwise"):
        channels, side, output_channels, *window = sizes
        operator = "conv2d" if kind == "conv" else "pointwise_conv2d"
        return operator, _square(channels, side, *window) | {"output_channels": output_channels}
    if kind == "conv1d":
        channels, length, output_channels, kernel, stride = sizes
        return "conv2d", {
            "input_shape": (1, channels, 1, length),
            "output_channels": output_channels,
            "kernel_size": (1, kernel),
            "stride": stride,
        }
    if kind == "depthwise":
        return "depthwise_conv2d", _square(*sizes)
    if kind == "concat":
        return kind, {"input_shape": sizes, "axis": 1}
    operator = _SHORT_NAMES.get(kind, kind)
    if keys := _KEYS_BY_FAMILY.get(FAMILY[operator]):
        return operator, dict(zip(keys, sizes, strict=True))
    return operator, {"input_shape": sizes}


def usual_sizes(operator: str) -> tuple[str, str]:
    """Gives what an operator's sizes mean, and values to offer, both as text."""
    sizes = _SIZES.get(FAMILY[operator])
    if sizes is None:
        return "input_shape", "1, 16, 32, 32"
    return ", ".join(sizes), ", ".join(map(str, sizes.values()))


def case_of(operator: str, text: str) -> dict[str, object]:
    """Turns the sizes that a user typed into an entry of `benchmarks`."""
    words = re.split(r"[\s,x×]+", text.strip())
    keys = list(_SIZES.get(FAMILY[operator], ()))
    if not all(word.isdecimal() for word in words) or (keys and len(words) != len(keys)):
        meaning, example = usual_sizes(operator)
        raise ArgumentError(f"Give the sizes of {operator} ({meaning}) as whole numbers, for example: {example}.")
    sizes = list(map(int, words))
    if FAMILY[operator] == "convolution":
        return {"operator": operator, "input_shape": sizes[:4], "output_channels": sizes[4]}
    if keys:
        return {"operator": operator, **dict(zip(keys, sizes, strict=True))}
    return {"operator": operator, "input_shape": sizes}


def text_of(
    presets: Sequence[str],
    cases: Sequence[Mapping[str, object]],
    precisions: Sequence[str],
    backends: Sequence[str],
    runs: int,
    folder: str,
) -> str:
    """Writes the suite file for the choices made in the wizard or the form."""
    content: dict[str, object] = {"output_dir": folder, "warmup": 2, "runs": runs, "backends": list(backends)}
    if presets:
        content["network_presets"] = [{"name": name, "precision_modes": list(precisions)} for name in presets]
    if cases:
        content["benchmarks"] = [{**case, "precision_modes": list(precisions)} for case in cases]
    return yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True)
