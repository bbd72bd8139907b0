"""Has TensorRT's own parser read a whole model that the translation cannot make one engine of.

That is a model with a plugin, or with a loop that is too long to write out. It gets none of the core's passes.
"""

import dataclasses
from collections.abc import Collection, Sequence

import onnx_ir as ir

from trtcore._base import _C
from trtcore._base.dtypes import torch_dtype
from trtcore._base.errors import InputError
from trtcore._compiler.settings import Settings
from trtcore._engines.building import output_shapes
from trtcore._engines.network import Port, port_for
from trtcore._engines.onnx.dependence import is_product
from trtcore._engines.onnx.graphs import ONNX_DTYPES, T, is_random, subgraphs, type_name
from trtcore._engines.onnx.names import renumber_fresh_names
from trtcore._engines.onnx.retyping import Retyper
from trtcore._engines.onnx.storage import network_of, typed
from trtcore._frontends.onnx.verify import Original
from trtcore._frontends.pytorch.recipe import Recipe
from trtcore._runtime.contents import Contents
from trtcore._runtime.module import CompiledModule
from trtcore._runtime.writer import ProgramWriter
from trtcore._spec.report import ComputedIn, EngineInfo, Padding, Place, Report, operations
from trtcore._spec.signature import built_with, located, printable
from trtcore._spec.structure import named_results

_RECURRENT = ("GRU", "LSTM", "RNN")
# The parser takes these, and then fails on a GPU, aborts, or repeats its random numbers.
_UNFIT = {"Compress", "NonMaxSuppression", "NonZero", "RoiAlign", "Unique"}
_INDEXING = {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}
# TensorRT-RTX 1.6 takes minutes to build a recurrence whose one row is shorter than this.
_SHORT_ROW = 64


def loses_nothing(model: ir.Model, recipe: Recipe, original: Original) -> bool:
    """Says whether the parser's engine for a model would be as safe as those of its translation.

    The parser checks no index, sums float16 products in float16, and narrows float64.
    """
    if not original.runs:
        return False
    graph = typed(model).graph
    nodes = list(graph.all_nodes())
    casts = {T(node.attributes["to"].value) for node in nodes if node.op_type == "Cast"}
    dtypes = casts | {value.dtype for node in nodes for value in node.inputs if value is not None}
    if T.DOUBLE in dtypes or (T.FLOAT16 in dtypes and any(map(is_product, nodes))):
        return False
    from_data = _from_data(graph)
    if not all(_is_safe(node, from_data) for node in nodes):
        return False
    # Whether the other indices are in range depends on the sizes alone.
    try:
        for point in recipe.points:
            original.session.run(recipe.space.examples(point, recipe.device))
    except InputError:
        return False
    return True


def _from_data(graph: ir.Graph) -> set[ir.Value]:
    """Returns the values that may depend on the elements of the inputs. A loop's counter does not."""
    found = set(graph.inputs)
    for node in graph.all_nodes():
        found.update(value for body in subgraphs(node) for value in body.inputs[node.op_type == "Loop" :])
        if subgraphs(node) or (node.op_type not in ("Shape", "Size") and not found.isdisjoint(node.inputs)):
            found.update(node.outputs)
    return found


def _is_safe(node: ir.Node, from_data: Collection[ir.Value]) -> bool:
    if node.op_type in _INDEXING or (node.op_type in ("Div", "Mod") and _may_be_whole(node)):
        return node.inputs[1] not in from_data
    if node.op_type == "Loop":
        # The length of what a loop stacks must not depend on data.
        body = node.attributes["body"].value
        source = (again := body.outputs[0]).producer()
        again = source.inputs[0] if source is not None and source.op_type == "Identity" else again
        return len(body.outputs) < len(body.inputs) or again is body.inputs[1] or again not in from_data
    is_short = node.op_type in _RECURRENT and (node.attributes.get_int("hidden_size") or 0) < _SHORT_ROW
    return not (node.op_type in _UNFIT or is_short or is_random(node))


def _may_be_whole(node: ir.Node) -> bool:
    return not any(x is not None and x.dtype is not None and x.dtype.is_floating_point() for x in node.inputs)


def _lowered(model: ir.Model, translated: Report) -> ir.Graph:
    """Returns a copy of the graph in which the nodes that the translation has in lower precision have it too.

    Matrix multiplications stay as they are, since TensorRT would sum them in float16.
    """
    model = typed(model)
    if translated.precision:
        names = {each.module for each in translated.operations if each.dtype == translated.precision}
        names -= {each.module for each in (*translated.pins, *translated.fallbacks)}
        retyper, narrow = Retyper(model), ONNX_DTYPES[torch_dtype(translated.precision)]
        for node in list(model.graph):
            if node.name in names and (node.op_type == "Conv" or not is_product(node) or "Pool" in node.op_type):
                retyper.retype(node, T.FLOAT, narrow)
        renumber_fresh_names(model.graph)
    return model.graph


def parsed_module(model: ir.Model, recipe: Recipe, settings: Settings, translated: Report) -> CompiledModule:
    """Returns the model as one engine, without verifying it. Raises BuildError if TensorRT refuses it.

    `translated` is the report on the translated model, which has chosen the precision of each node that it reaches.
    """
    builder, space, graph = settings.builder, recipe.space, _lowered(model, translated)
    own = {node.name for node in model.graph}
    names = [str(value.name) for value in graph.outputs]
    results = [_C.Binding(printable(name), type_name(x), []) for name, x in zip(names, graph.outputs, strict=True)]
    for value, binding in zip(graph.inputs, space.bindings, strict=True):
        value.shape = ir.Shape(binding.shape)
    for value, binding in zip((*graph.inputs, *graph.outputs), (*space.bindings, *results), strict=True):
        value.name = binding.name
    network = network_of(
        graph,
        model.ir_version,
        [port_for(index, binding, space.symbols) for index, binding in enumerate(space.bindings)],
        [Port(index, binding.name, binding.dtype, [], [], []) for index, binding in enumerate(results)],
    )
    shapes = output_shapes(builder.tensorrt, network, builder.location.device)
    call = _C.Signature(space.bindings, symbols=space.symbols, cast_inputs=settings.options.cast_inputs)
    outputs = [each.replace(shape=shape) for each, shape in zip(results, shapes, strict=True)]
    signature, plan = built_with(call.replace(outputs=outputs), settings.options), builder.plan(network)
    writer = ProgramWriter(len(graph.inputs), builder.location)
    writer.graph.output(writer.execute(plan.pack(builder.cache), signature, writer.arguments))
    places: Sequence[tuple[Place, ComputedIn]] = [
        (Place(node.op_type, node.name or "", ""), ComputedIn(type_name(x) if (x := node.outputs[0]).type else ""))
        for node in graph
        if node.name in own
    ]
    report = dataclasses.replace(
        builder.new_report(),
        engines=[EngineInfo(len(places), len(places), *signature.describe_engine(), len(plan.engine))],
        operations=operations(places, 0),
        pins=translated.pins,
        padding=[Padding(0, [], "TensorRT's parser has read it")] * bool(space.symbols),
        not_batchable="TensorRT's parser has read it, so nothing shows that its rows stay apart",
    )
    program = writer.finish(signature, named_results(names))
    contents = Contents(recipe.form, located(call, builder.location), (program,), report)
    return CompiledModule(contents, {**recipe.attributes, "device": builder.location.device})
