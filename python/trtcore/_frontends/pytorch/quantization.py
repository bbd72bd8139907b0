"""Settles how each layer of a captured graph is quantised, once the core has chosen what the options ask for."""

from collections.abc import Callable, Set

import torch
from torch.fx import Node

from trtcore._base import _C
from trtcore._base.dtypes import raw_bytes
from trtcore._base.operators import named_arguments
from trtcore._compiler.precision.treatments import features_key
from trtcore._compiler.settings import Settings
from trtcore._frontends.pytorch.capture.nodes import place_of
from trtcore._frontends.pytorch.core_graph import CoreGraph
from trtcore._frontends.pytorch.grids import Grids
from trtcore._spec.report import Pin


@torch.no_grad()
def quantize_layers(
    graph: CoreGraph, settings: Settings, state: Set[str], kept: Callable[[Node], str | None]
) -> list[Pin]:
    """Keeps the model's own quantisation, smooths outliers, and leaves out the layers that the settings name.

    Returns the report's entries for those. `kept` gives the reason why a node must keep its precision, if it must.
    """
    capture, core, pins = graph.variant.capture, graph.core, []
    grids = Grids(capture, set(state))
    for index in (at for segment in graph.segments if segment.engine for at in segment.nodes):
        node = graph.nodes[index]
        if kept(node) or (layer := _C.layer_arguments(core, index)) is None:
            continue
        is_own = _keep_own(graph, index, layer, grids, settings)
        treatment, place = _C.treatment(core, index), place_of(node)
        if treatment.stored != _C.Stored.NONE and place in settings.unquantized:
            _C.drop_quantization(core, index)
            pins.append(Pin(reason=f"it is not quantised: {settings.unquantized[place]}", **place._asdict()))
        elif not is_own and (treatment.rounds_input or treatment.stored == _C.Stored.INT4):
            _C.smooth(core, index, capture.peaks.get(features_key(named_arguments(node)[layer.input].name), []))
    return pins


def _keep_own(graph: CoreGraph, index: int, layer: _C.LayerArguments, grids: Grids, settings: Settings) -> bool:
    """Quantises a layer as the model does, and says whether the model does."""
    arguments = named_arguments(graph.nodes[index])
    source = arguments[layer.weight]
    weights = grids.of_weight(source, graph.constants[graph.values[source]], layer.axis)
    if weights is None:
        return False
    is_float8 = weights.stored == _C.Stored.FLOAT8
    if settings.builder.lacking("float8_e4m3fn" if is_float8 else "int8"):
        return False
    inputs = grids.of_input(arguments[layer.input]) if layer.input else None
    step, zero = (inputs.step, inputs.zero) if inputs and inputs.is_float8 == is_float8 else (0, 0)
    _C.keep_quantization(graph.core, index, weights.stored, raw_bytes(weights.scales), step, zero)
    return True
