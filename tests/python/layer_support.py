"""Shows the layers that a model becomes and the kernels that TensorRT fuses them into. None of it needs a GPU."""

import re
from unittest import mock

import pytest
import torch

import trtcore
from trtcore._engines import building
from trtcore._engines.network import Network
from trtcore._engines.tensorrt import find


def name_of(layer):
    """The layer's operation, such as SUM or RELU, or else its kind."""
    return layer.attributes.get("operation") or layer.attributes.get("function") or layer.kind


class Layers:
    """The one network that a model becomes for these inputs, before padding unless `padded`. No engine is built."""

    def __init__(self, model, *inputs, padded=False, **options):
        networks, make = [], Network.of
        with mock.patch.object(Network, "of", lambda *given: networks.append(make(*given)) or networks[-1]):
            report = trtcore.explain(model.eval() if isinstance(model, torch.nn.Module) else model, inputs, **options)
        assert len(report.engines) == 1 and not report.fallbacks, str(report)
        self.network = networks[-1] if padded else networks[-1].unpadded()
        self.names = [name_of(layer) for layer in self.network.layers]

    def all(self, name):
        return [layer for layer in self.network.layers if name_of(layer) == name]

    def only(self, name):
        found = self.all(name)
        assert len(found) == 1, self.names
        return found[0]

    def source(self, layer, index=0):
        """The layer that gives one of this layer's inputs, or None for an input of the network."""
        return next((each for each in self.network.layers if layer.inputs[index] in each.outputs), None)

    def sources(self, layer):
        """The name of the source of each input that the layer has."""
        found = (self.source(layer, index) for index, tensor in enumerate(layer.inputs) if tensor >= 0)
        return [name_of(each) if each else "input" for each in found]

    def readers(self, layer):
        return [name_of(each) for each in self.network.layers if layer.outputs[0] in each.inputs]

    def in_tensorrt(self, kind):
        """TensorRT's own layers of one kind, such as "Resize" for IResizeLayer, as its builder would be given them."""
        tensorrt = find()
        # The draft owns the layers.
        self._draft = building._Draft(tensorrt)
        self._draft.replay(self.network)
        found = [layer for layer in self._draft._definition if layer.type.name.replace("_", "") == kind.upper()]
        for layer in found:
            layer.__class__ = getattr(tensorrt.api, f"I{kind}Layer")
        return found

    def operand_shapes(self, kind):
        return [[tuple(layer.get_input(index).shape) for index in (0, 1)] for layer in self.in_tensorrt(kind)]

    def engine(self):
        return bytes(building.build_engine(find(), self.network, building.BuildSettings(), torch.device("cpu")))

    def kernels(self):
        """Builds an engine. For each kernel in the builder's verbose log, gives the names of the layers in it."""
        tensorrt, messages = find(), []
        if not tensorrt.is_rtx:
            pytest.skip("only TensorRT-RTX fuses in the same way for every GPU")

        class Listener(tensorrt.api.ILogger):
            def log(self, severity, message):
                messages.append(message)

        with mock.patch.object(tensorrt, "logger", Listener()):
            building.build_engine(tensorrt, self.network, building.BuildSettings(), torch.device("cpu"))
        # A shape call runs on the host.
        labels = re.findall(r"LayerType: (?!shape_call).*Metadata: (.*)", "\n".join(messages))
        assert labels, "the builder's log lists no kernel"
        return [[self.names[int(index)] for index in re.findall(r"[a-z]_(\d+)", label)] for label in labels]
