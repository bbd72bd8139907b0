"""An Atheris target for the archive and the shape flags. Anything but their documented errors is a finding.

Most changes to an archive's bytes stop at its checksum, so others are made to its manifest, which is then sealed again.
"""

import argparse
import contextlib
import copy
import gc
import inspect
import json
import resource
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import atheris
import psutil
import torch

import trtcore
from trtcore._cli import flags
from trtcore._files.archive import Writer

SAVED = (Path(__file__).parents[1] / "python/saved/v1-rtx1.6.1-portable.trtcore").read_bytes()
TRIAL = Path(tempfile.mkdtemp()) / "trial.trtcore"
TRIAL.write_bytes(SAVED)
with zipfile.ZipFile(TRIAL) as archive:
    MANIFEST = json.loads(archive.read("manifest.json"))
    BLOBS = [archive.read(name) for name in archive.namelist()[1:]]
HUGE = {"range": [0, 1 << 40, 1]}
ODD = [None, True, -1, 0, 2, 1 << 31, 1 << 70, 0.5, "", [], {}, [[0, 0]], HUGE]
ODD += [{"size": [1 << 40]}, {"numpy": ["uint8", [1 << 40], "00"]}, {"node": 0}, {"set": [[]]}]
ODD += [{"tuple": HUGE}, {"dict": [HUGE]}]


def slots(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from slots(child)


def with_other_manifest(data):
    manifest, writer = copy.deepcopy(MANIFEST), Writer()
    for _ in range(data.ConsumeIntInRange(1, 3)):
        places = list(slots(manifest))
        (parent, key), (other, its_key) = data.PickValueInList(places), data.PickValueInList(places)
        text, at = str(parent[key]), data.ConsumeIntInRange(0, 300)
        spliced = text[:at] + data.ConsumeUnicodeNoSurrogates(4) + text[at + 1 :]
        parent[key] = copy.deepcopy(data.PickValueInList([data.PickValueInList(ODD), other[its_key], spliced]))
    for blob in BLOBS:
        writer.add(blob)
    writer.write(TRIAL, manifest)


def with_other_bytes(data):
    content = bytearray(SAVED)
    while data.remaining_bytes():
        # The zip's own headers are at both ends.
        content[data.ConsumeIntInRange(-700, 100)] = data.ConsumeIntInRange(0, 255)
    TRIAL.write_bytes(content)


def one_input(raw):
    data = atheris.FuzzedDataProvider(raw)
    target = data.PickValueInList([flags.shapes, flags.workspace_bytes, with_other_manifest, with_other_bytes])
    if target in (flags.shapes, flags.workspace_bytes):
        with contextlib.suppress(argparse.ArgumentTypeError):
            target(data.ConsumeUnicode(len(raw)))
        return
    target(data)
    with contextlib.suppress(trtcore.LoadError):
        trtcore.load(TRIAL, executor="reference", cache=False)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Atheris's import hook does not see an editable install.
    for function in filter(inspect.isfunction, gc.get_objects()):
        if str(function.__module__).startswith(("trtcore._files", "trtcore._cli.flags", "__main__")):
            atheris.instrument_func(function)
    # So that a file that asks for too much shows as a MemoryError, with its traceback.
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (1 << 30),) * 2)
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
