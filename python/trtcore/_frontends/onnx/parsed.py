"""Has TensorRT's own parser read a whole model that the translation cannot make one engine of.

That is a model with a plugin, or with a loop that is too long to write out. It gets none of the core's passes.
"""

import dataclasses
from collections.abc import Collection, Sequence

import onnx_ir as ir

from trtcore._base import _C
from trtcore._base.dtypes import torch_dtype
from trtcore._compiler.settings import Settings
from trtcore._engines.building import output_shapes
from trtcore._engines.network import Port, port_for
from trtcore._engines.onnx.dependence import from_data, is_product, may_be_whole
from trtcore._engines.onnx.graphs import ONNX_DTYPES, T, is_random, type_name
from trtcore._engines.onnx.retyping import retype
from trtcore._engines.onnx.storage import network_of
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
    nodes = list(model.graph.all_nodes())
    casts = {T(node.attributes["to"].value) for node in nodes if node.op_type == "Cast"}
    dtypes = casts | {value.dtype for node in nodes for value in node.inputs if value is not None}
    if T.DOUBLE in dtypes or (T.FLOAT16 in dtypes and any(map(is_product, nodes))):
        return False
    varying = from_data(model.graph)
    # Whether the indices that do not vary are in range depends on the sizes alone.
    calls = (recipe.space.examples(point, recipe.device) for point in recipe.points)
    return all(_is_safe(node, varying) for node in nodes) and all(map(original.takes, calls))


def _is_safe(node: ir.Node, varying: Collection[ir.Value]) -> bool:
    if node.op_type in _INDEXING or (node.op_type in ("Div", "Mod") and may_be_whole(node)):
        return node.inputs[1] not in varying
    if node.op_type == "Loop":
        # The length of what a loop stacks must not depend on data.
        body = node.attributes["body"].value
        source = (again := body.outputs[0]).producer()
        again = source.inputs[0] if source is not None and source.op_type == "Identity" else again
        return len(body.outputs) < len(body.inputs) or again is body.inputs[1] or again not in varying
    is_short = node.op_type in _RECURRENT and (node.attributes.get_int("hidden_size") or 0) < _SHORT_ROW
    return not (node.op_type in _UNFIT or is_short or is_random(node))


def _lowered(model: ir.Model, translated: Report) -> ir.Model:
    """Returns a copy of the model in which the nodes that the translation has in lower precision have it too.

    Matrix multiplications stay as they are, since TensorRT would sum them in float16.
    """
    model = model.clone()
    if translated.precision:
        names = {each.module for each in translated.operations if each.dtype == translated.precision}
        names -= {each.module for each in (*translated.pins, *translated.fallbacks)}
        nodes = [x for x in model.graph if x.op_type == "Conv" or "Pool" in x.op_type or not is_product(x)]
        retype(model, [x for x in nodes if x.name in names], T.FLOAT, ONNX_DTYPES[torch_dtype(translated.precision)])
    return model


def parsed_module(model: ir.Model, recipe: Recipe, settings: Settings, translated: Report) -> CompiledModule:
    """Returns the model as one engine, without verifying it. Raises BuildError if TensorRT refuses it.

    `translated` is the report on the translated model, which has chosen the precision of each node that it reaches.
    """
    builder, space, lowered = settings.builder, recipe.space, _lowered(model, translated)
    graph, own = lowered.graph, {node.name for node in model.graph}
    names = [str(value.name) for value in graph.outputs]
    results = [_C.Binding(printable(name), type_name(x), []) for name, x in zip(names, graph.outputs, strict=True)]
    for value, binding in zip(graph.inputs, space.bindings, strict=True):
        value.shape = ir.Shape(binding.shape)
    for value, binding in zip((*graph.inputs, *graph.outputs), (*space.bindings, *results), strict=True):
        value.name = binding.name
    network = network_of(
        lowered,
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
