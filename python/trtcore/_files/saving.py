"""The public functions `save` and `save_engine`, and the reading behind `load`."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from trtcore._base.atomic import replacing
from trtcore._base.cache import Cache, CacheOption, chosen_cache
from trtcore._base.errors import Error, InputError, LoadError, UnsupportedError, restored, warn
from trtcore._base.kinds import require_archive_name
from trtcore._base.version import __version__
from trtcore._engines.installing import choice_hint
from trtcore._engines.packed_weights import views_in
from trtcore._engines.plan import DUE, Plan
from trtcore._engines.unchecked import engine_without_checks
from trtcore._files.archive import Reader, Writer, reading
from trtcore._files.engines import read_engine, write_engine
from trtcore._files.tensors import read_tensor, write_tensor
from trtcore._runtime.contents import Contents
from trtcore._runtime.drivers.probes.checking import facts_for_file
from trtcore._runtime.encoding.graphs import Tensors, decode_graph, encode_graph
from trtcore._runtime.encoding.values import decode_form, decode_structure, encode_form, encode_structure
from trtcore._runtime.module import CompiledModule, shipped_contents
from trtcore._runtime.program import Program
from trtcore._spec.options import Location, locate
from trtcore._spec.report import Report, listing
from trtcore._spec.signature import located, parsed
from trtcore._spec.structure import describe, rebuild


def save(module: Any, path: str | os.PathLike[str], portable: bool = True) -> None:
    """Writes a compiled module, or the engines of a handle from `accelerate`, to one file that `trtcore.load` reads.

    The write is atomic, so a failure leaves any earlier file at `path` as it was. With `portable`, the file also holds
    the networks, from which `load` rebuilds the engines for another TensorRT release or GPU.
    """
    # Whatever needs the model's own Python writes its own manifest.
    write = getattr(type(module), "_write", None) if type(module).__module__.startswith("trtcore") else None
    if write is None:
        require_compiled(module, path, "save")
    _require_path(path)
    require_archive_name(path)
    writer = Writer()
    manifest = (write or write_module)(module, writer, portable)
    writer.write(path, {"writer": __version__} | manifest)


def write_module(module: CompiledModule, writer: Writer, portable: bool, attributes: bool = True) -> dict[str, Any]:
    """Adds a module's blobs to an archive, and returns its entries for the manifest."""
    tensors, contents = Tensors(), shipped_contents(module, "saved")
    programs = [
        {
            "signature": program.signature.text(),
            "result": encode_structure(program.result, "output"),
            "graph": encode_graph(program.graph, tensors),
        }
        for program in contents.programs
    ]
    return {
        "call": encode_form(contents.form),
        "signature": contents.signature.text(),
        "programs": programs,
        "tensors": [
            {"role": role} | (_write_plan(writer, tensor, portable) if role == "plan" else write_tensor(writer, tensor))
            for role, tensor in tensors.items
        ],
        "report": module.report.to_dict(),
        "attributes": dict(_attributes(module)) if attributes else {},
    }


@contextlib.contextmanager
def loading(
    path: str | os.PathLike[str], device: torch.device | str | int | None, executor: str, cache: CacheOption
) -> Iterator[tuple[Reader, "Loader"]]:
    """Opens an archive for the arguments of `load`, and turns any failure in the block into a LoadError."""
    _require_path(path)
    loader = Loader(os.fspath(path), locate(device, executor), executor == "reference", Cache.of(cache))
    try:
        with reading(path) as reader, torch.inference_mode(False):
            yield reader, loader
    except (Warning, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise LoadError(f"cannot load '{os.fspath(path)}': {_cause(error)}") from error


def save_engine(module: CompiledModule, path: str | os.PathLike[str]) -> None:
    """Writes the module's engine as a plain plan, which TensorRT's own runtime can load without trtcore.

    The module must be exactly one engine, or UnsupportedError is raised. The plan has no value checks.
    """
    require_compiled(module, path, "save_engine")
    contents = shipped_contents(module, "saved")
    program, *others = contents.programs
    remedy = "Use trtcore.save or TorchScript, which keep all of it"
    if fallbacks := module.report.fallbacks:
        where = module.report.fallback_runtime
        raise UnsupportedError(
            f"a plain plan is one engine. {remedy}. These operators run in {where}:{listing(fallbacks)}"
        )
    if others:
        raise UnsupportedError(
            f"a plain plan is one engine, but the model takes {len(others) + 1} paths over its range of shapes, "
            f"each with its own. {remedy}, or narrow the range."
        )
    if contents.report.placements:
        if contents.rebuilder is None:
            raise UnsupportedError(
                "a plain plan is one engine, but some of this module's operators run outside TensorRT, where they are "
                "faster. Call save_engine on the result of trtcore.compile, or compile with fallback=False."
            )
        (program,) = contents.rebuilder.unplaced(contents).programs
    engine = b""
    if program.whole is not None:
        plan = Plan.unpack(program.whole[0])
        has_own_tensors = program.signature.checks or program.signature.padding
        engine = engine_without_checks(plan, program.device) if has_own_tensors else plan.engine
    if len(engine) == 0:
        raise UnsupportedError(
            "a plain plan is one engine, but this model changes a buffer or an input in place, or returns "
            f"something that no engine computes. {remedy}."
        )
    for each in program.signature.size_inputs:
        warn(f"the plan has the extra input '{each.name}', whose length stands for a size (see docs/deploying.md)")
    with replacing(path) as file:
        file.write(engine)


def _require_path(path: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a str or a Path, not {type(path).__name__}")


def require_compiled(module: Any, path: Any, function: str) -> None:
    if not isinstance(module, CompiledModule):
        raise InputError(f"{function}(module, path) takes the result of trtcore.compile, not {type(module).__name__}")
    _require_path(path)


def _cause(error: Exception) -> str:
    if isinstance(error, OSError):
        return str(error.strerror)
    original = restored(error) if isinstance(error, RuntimeError) else error
    return str(original) if isinstance(original, Error) else f"it is malformed ({type(error).__name__}: {error})"


def _attributes(module: CompiledModule) -> Iterator[tuple[str, Any]]:
    for name in module.ATTRIBUTES:
        if not hasattr(module, name):
            continue
        leaves: list[tuple[str, Any]] = []
        try:
            structure = describe(getattr(module, name), name, leaves)
            if leaves:
                raise UnsupportedError(f"'{leaves[0][0]}' is a tensor")
            yield name, encode_structure(structure, name)
        except UnsupportedError as error:
            warn(f"the file leaves out the module's '{name}', since {str(error).partition('. ')[0]}")


def _write_plan(writer: Writer, tensor: torch.Tensor, portable: bool) -> dict[str, Any]:
    plan = Plan.unpack(tensor)
    weights = dict(sorted(views_in(plan.weights).items())) if plan.portable else {}
    engine = write_engine(writer, plan.engine, weights.values())
    facts = facts_for_file(plan, portable, chosen_cache(plan.digest))
    entry = {"digest": plan.digest.hex(), "about": facts, "engine": engine}
    if not portable and not plan.host:
        return entry
    if not plan.portable:
        raise UnsupportedError("this module came from a file without its networks; save it with portable=False")
    numbers = {name: writer.add(data) for name, data in weights.items()}
    return entry | {"network": writer.add(plan.network), "weights": numbers}


@dataclasses.dataclass
class Loader:
    """Turns an archive into compiled modules, and rebuilds the engines that do not suit this machine."""

    path: str
    location: Location
    wants_reference: bool
    cache: Cache
    # The warnings that have been given, since each is given once for a file.
    announced: set[str] = dataclasses.field(default_factory=set)

    def near(self, tensor: torch.Tensor | None) -> "Loader":
        """Returns a loader onto the GPU of a tensor, if it is on one."""
        if tensor is None or not tensor.is_cuda:
            return self
        return dataclasses.replace(self, location=locate(tensor.device, self.location.executor))

    def _announce(self, message: str) -> None:
        if message not in self.announced:
            self.announced.add(message)
            warn(message)

    def module(self, reader: Reader, manifest: Mapping[str, Any]) -> CompiledModule:
        """Returns the module that `write_module` gave these entries for."""
        location = self.location
        tensors, plans = [], []
        for entry in manifest["tensors"]:
            if entry["role"] == "plan":
                plan = _read_plan(reader, entry)
                # In the first release's files, only the report shows that an engine has never run.
                if manifest["report"]["executor"] == "reference" and plan.facts.keys().isdisjoint({"check", "probe"}):
                    plan = plan.with_facts(check=DUE)
                plan = self._refreshed(plan)
                plans += [] if plan.host else [plan]
                tensors.append(plan.pack(self.cache))
            else:
                tensors.append(read_tensor(reader, entry).to(location.device if entry["role"] == "value" else "cpu"))
        programs = [
            Program(
                decode_graph(each["graph"], tensors, location),
                located(parsed(each["signature"]), location),
                decode_structure(each["result"]),
            )
            for each in manifest["programs"]
        ]
        attributes = {
            name: rebuild(decode_structure(manifest["attributes"][name]), iter(()))
            for name in CompiledModule.ATTRIBUTES
            if name in manifest["attributes"]
        }
        report = self._report(manifest["report"], plans)
        if location.executor == "reference" and not self.wants_reference:
            slow = "results come from the slow reference executor. Pass executor='reference' to silence this"
            outcome = slow if all(each.portable for each in plans) else "this module cannot run"
            self._announce(f"there is no GPU, so {outcome}.")
        entry = located(parsed(manifest["signature"]), location)
        attributes["device"] = location.device
        return CompiledModule(Contents(decode_form(manifest["call"]), entry, tuple(programs), report), attributes)

    def _report(self, saved: dict[str, Any], plans: list[Plan]) -> Report:
        report = dataclasses.replace(Report.from_dict(saved), executor=self.location.executor)
        if len(report.engines) == len(plans):
            pairs = zip(report.engines, plans, strict=True)
            report.engines = [dataclasses.replace(info, size_bytes=len(plan.engine)) for info, plan in pairs]
        if plans:
            report.builder = plans[0].facts["builder"]
        return report

    def _refreshed(self, plan: Plan) -> Plan:
        remedy = "Compile the model again, or use a file saved with portable=True"
        if self.wants_reference:
            if not plan.portable:
                raise LoadError(f"the reference executor runs networks, which portable=False left out. {remedy}.")
            return plan
        tensorrt = plan.choose_tensorrt(self.location.device)
        mismatch = plan.mismatch(tensorrt, self.location.device)
        if mismatch is None:
            return plan
        if not plan.portable:
            raise LoadError(
                f"it {mismatch}, and portable=False left out what rebuilding needs. {remedy}. {choice_hint()}"
            )

        def announce() -> None:
            self._announce(f"'{self.path}' {mismatch}; rebuilding its engines. Save it again to keep them.")

        return plan.rebuilt(tensorrt, self.location.device, self.cache, announce)


def _read_plan(reader: Reader, entry: dict[str, Any]) -> Plan:
    about, engine = json.dumps(entry["about"]).encode(), read_engine(reader, entry["engine"])
    if "network" not in entry:
        return Plan.of(about, engine, b"", b"")
    weights = {name: np.frombuffer(reader.blob(number), np.uint8) for name, number in entry["weights"].items()}
    sections = about, engine, reader.blob(entry["network"]), safetensors.numpy.save(weights)
    return Plan(bytes.fromhex(entry["digest"]), *sections)
