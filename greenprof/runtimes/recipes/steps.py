"""A recipe is steps joined by `+`, such as `onnx+int8` or `channels_last+compile`."""

from typing import NamedTuple

from greenprof.errors import ArgumentError, suggestion
from greenprof.runtimes.recipes import onnx_steps
from greenprof.runtimes.recipes.protocol import ORIGINAL

# Each step, and the code that does the same without greenprof.
_ON_TORCH = {
    ORIGINAL: "",
    "fp32": "model = model.float()",
    "bf16": "model = model.to(torch.bfloat16)\n"
    "args = [a.to(torch.bfloat16) if torch.is_floating_point(a) else a for a in args]",
    "fp16": "model = model.half()\nargs = [a.half() if torch.is_floating_point(a) else a for a in args]",
    "channels_last": "model = model.to(memory_format=torch.channels_last)",
    "int8": "model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear, torch.nn.LSTM, torch.nn.GRU})",
    "prune": "from torch.nn.utils import prune\nfor layer in model.modules():\n"
    "    if isinstance(layer, (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)):\n"
    '        prune.remove(prune.l1_unstructured(layer, "weight", VALUE), "weight")',
    "compile": "model = torch.compile(model)",
    "threads": "torch.set_num_threads(VALUE)",
    "onnx": 'path = "model.onnx"\ntorch.onnx.export(model, tuple(args), path, kwargs=kwargs, dynamo=True)',
}
_ON_ONNX = {
    ORIGINAL: "",
    "onnx": "",
    "fp32": "",
    "int8": "from onnxruntime.quantization import quantize_dynamic\n"
    'path = "int8.onnx"\n'
    'quantize_dynamic(model, path, ["MatMul", "Gemm", "Gather", "LSTM"], per_channel=True, reduce_range=True)',
    "static_int8": "from onnxruntime import quantization as q\nclass Reader(q.CalibrationDataReader):\n"
    "    batches = iter([feeds])  # more batches give safer ranges\n"
    "    def get_next(self): return next(self.batches, None)\n"
    'kinds = None if any(n.op_type == "Conv" for n in model.graph.node) else ["MatMul", "Gemm"]\n'
    'path = "int8.onnx"\nq.quantize_static(model, path, Reader(), op_types_to_quantize=kinds, per_channel=True,\n'
    "                  reduce_range=True, activation_type=q.QuantType.QUInt8)",
    "threads": "",
}
_LOAD = "import onnx\nmodel = onnx.load(path)\ndel model.graph.value_info[:]"
_FEEDS = "feeds = {i.name: a.numpy() for i, a in zip(model.graph.input, [*args, *kwargs.values()])}"


class Step(NamedTuple):
    name: str
    value: float  # the number of threads, or the share to prune


def parse(recipe: str, *, is_onnx: bool) -> list[Step]:
    if not isinstance(recipe, str):
        raise ArgumentError(f'A recipe is text, such as "onnx+int8", not {recipe!r:.80}.')
    steps = []
    for part in recipe.split("+"):
        name, _, text = part.strip().lower().replace("-", "_").partition("=")
        known = _ON_ONNX if is_onnx else _ON_TORCH
        if name not in known:
            raise ArgumentError(
                f"There is no step {name!r} for {'ONNX' if is_onnx else 'torch'}. {suggestion(name, known)}"
            )
        steps.append(Step(name, _value(name, text)))
        is_onnx = is_onnx or name == "onnx"
    return steps


def _value(name: str, text: str) -> float:
    try:
        if name == "threads" and 0 < int(text) <= 4096:
            return int(text)
        if name == "prune" and 0 < float(text or 0.2) < 1:
            return float(text or 0.2)
    except ValueError:
        pass
    if name in ("threads", "prune") or text:
        raise ArgumentError(f"Cannot use {name}={text}. Write threads=N, or prune=SHARE with a share between 0 and 1.")
    return 0


def code(recipe: str, *, is_onnx: bool, device: str = "cpu") -> str:
    """Plain torch and ONNX Runtime that does the same, to `model` with its `args` and `kwargs`, or to `path`."""
    lines, is_exported, threads = [], False, 0.0
    for name, value in parse(recipe, is_onnx=is_onnx):
        if is_onnx and "int8" in name:
            lines += [_LOAD, *([_FEEDS] if is_exported and name == "static_int8" else [])]
        threads = value if is_onnx and name == "threads" else threads
        lines.append((_ON_ONNX if is_onnx else _ON_TORCH)[name].replace("VALUE", str(value)))
        is_onnx, is_exported = is_onnx or name == "onnx", is_exported or name == "onnx"
    if is_onnx:
        provider = onnx_steps.PROVIDERS[device.partition(":")[0]]
        lines.append("import onnxruntime\noptions = onnxruntime.SessionOptions()")
        lines.append(f"options.intra_op_num_threads = {threads}" if threads else "")
        lines.append(f'session = onnxruntime.InferenceSession(path, options, ["{provider}"])')
    return "\n".join(filter(None, lines))
