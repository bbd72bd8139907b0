"""Compares compiled ONNX models with ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import torch
from torch.utils._pytree import tree_map

import trtcore
from support import DEVICE, assert_close


def model_of(text, opset=18, **weights):
    """`text` is a graph in ONNX's textual syntax, without its name."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "own" : 1]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def weights(**shapes):
    return {name: (torch.randn(shape) / 3).numpy() for name, shape in shapes.items()}


def in_runtime(model, *inputs):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source)
    arrays = session.run(None, {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)})
    results = {port.name: x for port, x in zip(session.get_outputs(), tree_map(torch.from_numpy, arrays), strict=True)}
    return results if len(results) > 1 else results.popitem()[1]


def same(fast, model, *inputs):
    assert_close(fast(*(each.to(DEVICE) for each in inputs)), in_runtime(model, *inputs))


def agree(model, *inputs, whole=True, **options):
    fast = trtcore.compile(model, inputs, cache=False, **options)
    same(fast, model, *inputs)
    assert (not fast.report.fallbacks) == whole, str(fast.report)
    return fast


def from_tensorflow(batch="1"):
    """As tf2onnx writes it: opset 11, names with colons, NHWC, int64 weights, and a Resize that the parser refuses."""
    model = model_of(
        f"""(float[{batch}, 5, 7, 3] x) => (float[{batch}, ?, ?, 4] y) {{
            planes = Transpose <perm = [0, 3, 1, 2]> (x)
            features = Conv <pads = [1, 1, 1, 1]> (planes, kernel)
            shape = Shape (features)
            leading = Slice (shape, zero, two)
            sizes = Concat <axis = 0> (leading, area)
            larger = Resize <mode = "nearest", coordinate_transformation_mode = "tf_half_pixel_for_nn",
                             nearest_mode = "round_prefer_ceil"> (features, none, none, sizes)
            y = Transpose <perm = [0, 2, 3, 1]> (larger)
        }}""",
        opset=11,
        kernel=torch.randn(4, 3, 3, 3).numpy(),
        none=np.zeros(0, np.float32),
        **{"zero": [0], "two": [2], "area": [12, 16]},
    )
    model.graph.input[0].name = model.graph.node[0].input[0] = "input:0"
    model.graph.output[0].name = model.graph.node[-1].output[0] = "Identity:0"
    return model


def detector():
    return model_of(
        """(float[1, 20, 4] corners, float[1, 2, 20] logits) => (float[?, 4] boxes, int64[?, 3] kept) {
            sizes = Abs (corners)
            scores = Sigmoid (logits)
            [suppress] kept = NonMaxSuppression (sizes, scores, most, overlap, least)
            rows = Gather <axis = 1> (kept, column)
            all = Squeeze (sizes, first)
            boxes = Gather (all, rows)
        }""",
        **{"most": [20], "overlap": np.float32([0.5]), "least": np.float32([0.6]), "column": 2, "first": [0]},
    )
