"""Networks in forms that can be stored, built by any TensorRT, and run by the reference executor."""

import base64
import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from trtcore._base import _C
from trtcore._spec.signature import FLAG

# In a layer's inputs, an optional one that is not given.
ABSENT = -1
# In the name of an ONNX node, it follows the name of the node that this one was written for.
WRITTEN_FOR = "/trtcore:"
# The most bytes of a constant that is compared by its values, and not by its name.
_MOST_COMPARED = 64


@dataclasses.dataclass(frozen=True)
class Layer:
    """One TensorRT layer. csrc/network/layers.h lists the kinds and their attributes. A constant names its weights."""

    kind: str
    inputs: list[int]
    outputs: list[int]
    # The dtype of the first output.
    dtype: str
    attributes: dict[str, Any]
    origin: str


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output of the network, with its smallest, optimal and largest shapes."""

    tensor: int
    name: str
    dtype: str
    smallest: list[int]
    optimal: list[list[int]]
    largest: list[int]
    # The largest shape in each profile, if some take less than the whole range.
    ceilings: Sequence[list[int]] = ()


@dataclasses.dataclass(frozen=True)
class TrueSize:
    """A symbol of a padded network, with its smallest value and its value in each bucket."""

    smallest: int
    optimal: list[int]


@dataclasses.dataclass(frozen=True)
class Network:
    """The TensorRT layers and the weights of one engine, as converted from PyTorch."""

    layers: list[Layer]
    inputs: list[Port]
    outputs: list[Port]
    # The raw bytes of each constant.
    weights: dict[str, np.ndarray]
    # For a padded network, the symbols. Its last input holds their true values, and each optimum is a bucket.
    true_sizes: Sequence[TrueSize] = ()
    # Whether the buckets serve every call, so that the engine has no general profile.
    only_buckets: bool = False
    # For a padded network, the one that it was made from, whose weights are among these.
    original: "Network | None" = None

    @classmethod
    def of(cls, core: _C.Network, signature: _C.Signature, original: "Network | None" = None) -> "Network":
        """The Python form of a network from the C++ core, with the inputs and outputs that the signature binds."""
        types, symbols = core.tensors, signature.symbols
        true_sizes = [TrueSize(each.low, each.optimal) for each in symbols if signature.padding]
        inputs = [each for each in (*signature.inputs, *signature.size_inputs) if each.bound]
        inputs += [_C.Binding(_C.SIZES_NAME, "int32", [len(symbols)])] if true_sizes else []
        outputs = [each for each in signature.outputs if each.bound] + ([FLAG] if core.checks else [])
        layers, weights = [], dict(original.weights if original else {})
        names = {(data.ctypes.data, data.size): name for name, data in weights.items()}
        sizes: dict[int, int] = {}
        for layer in core.layers:
            attributes = layer.attributes
            if (data := layer.weights) is not None:
                name = names.setdefault((data.ctypes.data, data.size), str(len(names)))
                # TensorRT tells weights apart by their address, which a tensor shares with its first part.
                is_shared = sizes.setdefault(data.ctypes.data, data.size) != data.size
                attributes["weights"], weights[name] = name, data.copy() if is_shared else data
            dtype = types[layer.outputs[0]].dtype
            layers.append(Layer(layer.kind, layer.inputs, layer.outputs, dtype, attributes, layer.origin))
        return cls(
            layers,
            [port_for(tensor, binding, symbols) for tensor, binding in zip(core.inputs, inputs, strict=True)],
            [port_for(tensor, binding, symbols) for tensor, binding in zip(core.outputs, outputs, strict=True)],
            weights,
            true_sizes,
            signature.padding is not None and signature.padding[1] == 0,
            original,
        )

    def unpadded(self) -> "Network":
        return dataclasses.replace(self.original, weights=self.weights) if self.original else self

    def likenesses(self) -> dict[int, int]:
        """For each computed tensor, the first one that is computed in the same way, which TensorRT merges it with."""
        firsts, likenesses = dict[Any, int](), dict[int, int]()
        for layer in self.layers:
            attributes = dict(layer.attributes)
            if (data := self.weights.get(attributes.get("weights", ""))) is not None and data.size <= _MOST_COMPARED:
                attributes["weights"] = data.tobytes()
            way = layer.kind, layer.dtype, repr(attributes), *(likenesses.get(each, each) for each in layer.inputs)
            likenesses |= {each: firsts.setdefault((way, at), each) for at, each in enumerate(layer.outputs)}
        return likenesses

    def description(self) -> bytes:
        """The network without its weights, as JSON."""
        return json.dumps(self._parts(), separators=(",", ":")).encode()

    def structure(self) -> bytes:
        """The description without what has no effect on the engine, such as the layers' places in the source."""
        layers = [dataclasses.replace(layer, origin="") for layer in self.layers]
        return dataclasses.replace(self, layers=layers, original=None).description()

    def _parts(self) -> dict[str, Any]:
        names = ["layers", "inputs", "outputs"] + (["true_sizes"] if self.true_sizes else [])
        parts: dict[str, Any] = {name: [vars(each) for each in getattr(self, name)] for name in names}
        parts |= {"only_buckets": True} if self.only_buckets else {}
        return parts | ({"original": self.original._parts()} if self.original else {})


@dataclasses.dataclass(frozen=True)
class OnnxNetwork:
    """The ONNX model of one engine, as a ModelProto's bytes. `weights` are its external data, named by numbers."""

    model: bytes
    inputs: list[Port]
    outputs: list[Port]
    weights: dict[str, np.ndarray]

    def description(self) -> bytes:
        parts = {name: [vars(each) for each in getattr(self, name)] for name in ("inputs", "outputs")}
        return json.dumps({"onnx": base64.b64encode(self.model).decode()} | parts, separators=(",", ":")).encode()

    structure = description

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[str]:
        """Writes the model to a temporary file and yields its path. Only from a file does every parser take 2 GB."""
        with tempfile.TemporaryDirectory(prefix="trtcore-") as folder:
            for name, data in self.weights.items():
                Path(folder, str(int(name))).write_bytes(data.data)
            Path(folder, "model.onnx").write_bytes(self.model)
            yield str(Path(folder, "model.onnx"))


def deserialize(description: bytes, weights: bytes) -> Network | OnnxNetwork:
    """The network that a plan's description and weights stand for."""
    return dataclasses.replace(deserialize_structure(description), weights=safetensors.numpy.load(weights))


def deserialize_structure(description: bytes) -> Network | OnnxNetwork:
    """The network that a plan's description stands for, without its weights."""
    return _from_parts(json.loads(description))


def _from_parts(parts: dict[str, Any]) -> Any:
    inputs, outputs = ([Port(**port) for port in parts[side]] for side in ("inputs", "outputs"))
    if "onnx" in parts:
        return OnnxNetwork(base64.b64decode(parts["onnx"]), inputs, outputs, {})
    true_sizes = [TrueSize(**each) for each in parts.get("true_sizes", ())]
    original = _from_parts(parts["original"]) if "original" in parts else None
    layers = [Layer(**layer) for layer in parts["layers"]]
    return Network(layers, inputs, outputs, {}, true_sizes, parts.get("only_buckets", False), original)


def port_for(tensor: int, binding: _C.Binding, symbols: Sequence[_C.Symbol]) -> Port:
    """The port for a binding, with the shapes that it has over the symbols' ranges."""
    shapes = _C.shape_range(binding.shape, symbols)
    return Port(tensor, binding.name, binding.dtype, shapes.smallest, shapes.optimal, shapes.largest, shapes.ceilings)
