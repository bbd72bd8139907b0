"""Brings a model to the form that repairs and partitioning rely on."""

import logging
from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants

from trtcore._base import _C
from trtcore._base.progress import log
from trtcore._engines.onnx.storage import embodied, skeleton
from trtcore._spec.signature import printable

# Repairs are written in this opset, in forms that later ones share.
OPSET = 18
_DROPPED_MODE = "tf_half_pixel_for_nn"
_MOST_FOLDED_ELEMENTS = 1 << 18

# onnxscript warns of each node that it does not fold, and Python prints those warnings if there is no handler.
logging.getLogger("onnxscript").addHandler(logging.NullHandler())


def prepared(model: ir.Model, bindings: Sequence[_C.Binding]) -> ir.Model:
    """Returns the model with its functions inlined, its inputs shaped as `bindings`, and its constants folded.

    The model is changed in place, and upgraded to `OPSET` where that is possible.
    """
    common.InlinePass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    # Declared shapes go stale when a model is edited, and folding would trust them.
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    for value, binding in zip(model.graph.inputs, bindings, strict=True):
        value.shape = ir.Shape(binding.shape)
    model = _upgraded(model)
    _name_cast_types(model)
    simplify(model)
    return model


def _name_cast_types(model: ir.Model) -> None:
    """Turns each CastLike that has attributes into a Cast, since folding would do so and lose the attributes."""
    nodes = [node for node in model.graph.all_nodes() if node.op_type == "CastLike" and node.attributes]
    if nodes:
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for node in nodes:
        if (like := node.inputs[1]) is not None and like.dtype is not None:
            node.op_type = "Cast"
            node.attributes.add(ir.AttrInt64("to", int(like.dtype)))
            node.resize_inputs(1)


def simplify(model: ir.Model) -> None:
    """Folds constants, and infers the types and shapes that are missing."""
    common.NameFixPass()(model)
    for _ in range(2):
        fold_constants(
            model,
            onnx_shape_inference=True,
            input_size_limit=_MOST_FOLDED_ELEMENTS,
            output_size_limit=_MOST_FOLDED_ELEMENTS,
        )
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        common.RemoveUnusedNodesPass()(model)
        # Folding infers nothing through branches and loops.
        if not any(model.graph.subgraphs()):
            break
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)


def unname_outputs(graph: ir.Graph) -> None:
    """Removes the output nodes that `name_ports` added."""
    for index, value in enumerate(graph.outputs):
        if (node := value.producer()) is not None and node.meta.get("output") and node.inputs[0] is not None:
            graph.outputs[index] = node.inputs[0]
            graph.remove(node, safe=True)


def name_ports(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Gives each output a node of its own, and the inputs and outputs the names that engines know them by."""
    graph = model.graph
    for value, name in zip(graph.inputs, inputs, strict=True):
        value.name = printable(name)
    taken = {value.name for value in graph.inputs}
    for index, (value, name) in enumerate(zip(list(graph.outputs), outputs, strict=True)):
        name = printable(name)
        while name in taken:
            name += "%"
        taken.add(name)
        node = ir.node("Identity", [value], name=f"{name}/output")
        node.meta["output"] = True
        graph.append(node)
        graph.outputs[index] = result = node.outputs[0]
        result.name, result.type, result.shape = name, value.type, value.shape
    common.NameFixPass()(model)


def _attributes(graph: onnx.GraphProto) -> Iterator[tuple[onnx.NodeProto, onnx.AttributeProto]]:
    for node in graph.node:
        for attribute in node.attribute:
            yield node, attribute
            yield from _attributes(attribute.g)


def _upgraded(model: ir.Model) -> ir.Model:
    version = model.opset_imports.setdefault("", OPSET)
    if version >= OPSET:
        return model
    proto, tensors = skeleton(model.graph, model.ir_version)
    # The converter refuses this mode, which opset 13 dropped, and which a repair replaces.
    dropped = set()
    for owner, attribute in _attributes(proto.graph):
        if attribute.s == _DROPPED_MODE.encode():
            attribute.s = b"asymmetric"
            dropped.add(owner.output[0])
    try:
        upgraded = embodied(onnx.version_converter.convert_version(proto, OPSET), tensors)
    except Exception as error:  # it raises several unrelated classes
        log.info("The model stays at opset %d, without repairs: %s", version, error)
        return model
    # The converter drops the batch axis of opset 8's Scan from the model's own inputs.
    if [value.shape for value in upgraded.graph.inputs] != [value.shape for value in model.graph.inputs]:
        return model
    for node in upgraded.graph.all_nodes():
        if node.op_type == "Resize" and node.outputs[0].name in dropped:
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", _DROPPED_MODE))
        # The converter leaves these to defaults that have since changed.
        if node.op_type == "Resize" and version < 11:
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            node.meta["before_opset_11"] = True
        if node.op_type == "Hardmax" and version < 13:
            node.meta["before_opset_13"] = True
    return upgraded
