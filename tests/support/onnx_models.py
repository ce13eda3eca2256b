"""Small ONNX models from ONNX's text form."""

import numpy as np
import onnx
from onnx import numpy_helper, parser


def weight(*shape, dtype=np.float32):
    values = np.random.default_rng(sum(shape)).standard_normal(shape)
    return (values * 20 + 60 if np.issubdtype(dtype, np.integer) else values).astype(dtype)


def onnx_model(inputs, body, *, opset=21, functions="", outputs="y", **constants):
    """`inputs` and `body` are ONNX text. Outputs have no declared type, so nothing can be read off them."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    model = parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> g ({inputs}) => ({outputs}) {{ {body} }} {functions}"
    )
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    return model


def saved(model, path, **options):
    onnx.save(model, path, **options)
    return path
