"""Finds the types and shapes that inference leaves open, by running the model."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from trtcore._base.errors import InputError, UnsupportedError
from trtcore._engines.onnx.graphs import downstream, results
from trtcore._engines.onnx.storage import network_of
from trtcore._runtime.drivers.onnx_runtime import Session
from trtcore._spec.space import Point, ShapeSpace


def observe(
    model: ir.Model, space: ShapeSpace, values: Sequence[ir.Value], points: Sequence[Point]
) -> dict[ir.Value, list[list[int]]]:
    """Runs the model, and returns the shape of each of `values` at each of `points`.

    A value of unknown type gets its type. Values that depend on an operator that ONNX Runtime lacks are left out.

    Values that depend on an operator which nothing here runs are left out.
    """
    try:
        return _observe(model, space, values, points)
    except UnsupportedError:
        beyond = downstream(model.graph, [node for node in model.graph if node.domain])
        try:
            return _observe(model, space, [each for each in values if each.producer() not in beyond], points)
        except UnsupportedError:
            return {}


def _observe(
    model: ir.Model, space: ShapeSpace, values: Sequence[ir.Value], points: Sequence[Point]
) -> dict[ir.Value, list[list[int]]]:
    values = [value for value in values if value.type is None or isinstance(value.type, ir.TensorType)]
    if not values:
        return {}
    graph = ir.convenience.extract(model.graph, model.graph.inputs, values)
    for index, value in enumerate(graph.outputs):
        if value.type is not None:
            graph.append(node := ir.node("Shape", [value]))
            graph.outputs[index] = node.outputs[0]
    session = Session(network_of(graph, model.ir_version))
    runs = [_run_near(session, space, point) for point in points]
    shapes = {}
    for value, arrays in zip(values, zip(*runs, strict=True), strict=True):
        if value.type is not None:
            shapes[value] = [array.tolist() for array in arrays]
        elif isinstance(arrays[0], np.ndarray):
            value.dtype = ir.DataType.from_numpy(arrays[0].dtype)
            shapes[value] = [list(array.shape) for array in arrays]
    return shapes


def _run_near(session: Session, space: ShapeSpace, point: Point) -> list[Any]:
    """Runs the model at `point`, or else at the nearest sizes that it accepts between there and the optimal ones."""

    def run(sizes: Point) -> list[Any]:
        return session.arrays(space.examples(sizes, torch.device("cpu")))

    with contextlib.suppress(InputError):
        return run(point)
    reached = space.optimal_points()[0]
    results = run(reached)
    for name, size in point.items():
        for each in range(size, reached[name], 1 if size < reached[name] else -1):
            with contextlib.suppress(InputError):
                results, reached[name] = run(reached | {name: each}), each
                break
    return results


def fill_in_ranks(model: ir.Model, space: ShapeSpace) -> bool:
    """Fills in missing ranks and types by running the model, and returns whether it found any."""
    lacking = [value for node in model.graph for value in results(node) if value.type is None or value.shape is None]
    seen = observe(model, space, lacking, space.optimal_points()[:1])
    for value, (shape,) in seen.items():
        value.shape = ir.Shape([None] * len(shape))
    return bool(seen)
