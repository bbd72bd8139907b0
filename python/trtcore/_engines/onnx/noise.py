"""Adds noise to an ONNX graph, so that its values move a little in each run, as if they were rounded differently."""

from collections.abc import Mapping

import onnx_ir as ir

from trtcore._engines.onnx.graphs import T

_TINY = {T.FLOAT: 1e-36, T.FLOAT16: 1e-6, T.BFLOAT16: 1e-36}


def add_noise(graph: ir.Graph, roundings: Mapping[ir.Value, float]) -> None:
    """Multiplies each of these values that is a float by random factors within a few of its roundings of 1."""
    for seed, (value, rounding) in enumerate(roundings.items()):
        if not isinstance(value.type, ir.TensorType) or value.dtype not in _TINY:
            continue
        uses, producer = list(value.uses()), value.producer()
        wide = ir.node("Cast", [value], {"to": int(T.FLOAT)})
        spread = {"mean": 1.0, "scale": 2 * rounding, "seed": float(seed + 1), "dtype": int(T.FLOAT)}
        factor = ir.node("RandomNormalLike", wide.outputs, spread)
        moved = ir.node("Mul", [*wide.outputs, *factor.outputs])
        nodes = [wide, factor, moved]
        if any(user.op_type == "TopK" for user, _ in uses):  # zeros move too, so that ties among them break either way
            nodes.append(ir.node("RandomNormalLike", wide.outputs, spread | {"mean": 0.0, "scale": _TINY[value.dtype]}))
            nodes.append(ir.node("Add", [*moved.outputs, *nodes[-1].outputs]))
        nodes.append(narrow := ir.node("Cast", nodes[-1].outputs, {"to": int(value.dtype)}))
        for step, node in enumerate(nodes):
            node.name = node.outputs[0].name = f"trtcore_noise_{seed}_{step}"
        narrow.outputs[0].type = value.type
        if producer is None:
            graph.insert_before(graph[0], nodes)
        else:
            graph.insert_after(producer, nodes)
        for user, index in uses:
            user.replace_input_with(index, narrow.outputs[0])
