"""Packs an engine and its network into a plan: the uint8 tensor that the operator runs."""

import dataclasses
import hashlib
import json

import numpy as np
import torch

from trtcore import _C
from trtcore._build.engine import BuildSettings, build_engine
from trtcore._network import Network
from trtcore._tensorrt import TensorRT


def make_plan(tensorrt: TensorRT, network: Network, settings: BuildSettings, device: torch.device) -> torch.Tensor:
    # A network whose results are all empty has nothing to compute.
    engine = build_engine(tensorrt, network, settings, device) if network.outputs else b""
    about = json.dumps({"builder": tensorrt.name, "settings": dataclasses.asdict(settings)}).encode()
    sections = [np.frombuffer(section, np.uint8) for section in (about, engine, *network.serialize())]
    digest = hashlib.sha256()
    for section in sections:
        digest.update(section.data)
    return torch.from_numpy(_C.pack_plan(digest.digest(), sections))


def engine_bytes(plan: torch.Tensor) -> np.ndarray:
    """What TensorRT serialised."""
    _, sections = _C.unpack_plan(plan.cpu().numpy())
    return sections[1]
