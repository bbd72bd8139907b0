"""The commands that compile and call models."""

import argparse
import os

import torch

import trtcore
from trtcore._base import _C
from trtcore._base.dtypes import dtype_name, torch_dtype
from trtcore._base.errors import InputError, warn
from trtcore._base.kinds import PLAIN_SUFFIXES
from trtcore._base.sizes import evaluate
from trtcore._cli import arrays, flags, sources, timing
from trtcore._cli.compiled import Runnable, compile_for, open_compiled, save
from trtcore._cli.destination import require_writable
from trtcore._cli.output import show
from trtcore._runtime.program import describe_tensors


def _arguments(path: str, given: argparse.Namespace) -> sources.Arguments:
    """Returns the arguments of `compile` for a model file, once it is known that the output may be written."""
    sources.require_source(path)
    arguments = sources.arguments(path, given)
    require_writable(given)
    return arguments


def _runnable(path: str, given: argparse.Namespace) -> Runnable:
    if (opened := open_compiled(path, given)) is None:
        return Runnable.of(trtcore.compile(*_arguments(path, given), **flags.options(given)))
    if given.precision or given.quantize or given.min_shapes or given.max_shapes:
        warn(f"'{path}' is compiled already, so the flags for precision and ranges have no effect")
    return opened


def build(given: argparse.Namespace) -> None:
    require_writable(given, (".trtcore", ".ts", *PLAIN_SUFFIXES))
    if given.no_portable and not given.output.lower().endswith(".trtcore"):
        raise InputError("--no-portable is for .trtcore files")
    fast = compile_for(given.output, _arguments(given.model, given), flags.options(given))
    save(fast, given.output, not given.no_portable)
    size = {"bytes": os.path.getsize(given.output)} if os.path.isfile(given.output) else {}
    show({"report": fast.report, "wrote": given.output} | size, given.json)


def explain(given: argparse.Namespace) -> None:
    require_writable(given)
    report = trtcore.explain(*_arguments(given.model, given), **flags.options(given))
    if given.output:
        report.save(given.output)
    show(report.to_dict() if given.json else {"report": report}, given.json)


def tensors_for(model: Runnable, given: argparse.Namespace, may_invent: bool) -> list[torch.Tensor]:
    """Returns a model's input tensors from the given files. With `may_invent`, any that are missing are made up.

    Made-up floats are random, and other values are 1, which is a valid token, mask and index.
    """
    bindings = model.signature.inputs
    names = [each.name for each in bindings]
    values, shapes = arrays.read(given.inputs, names), sources.by_input(given.shapes, names)
    raw = arrays.raw_files(given.load_inputs, names)
    if not may_invent and (missing := [name for name in names if name not in values]):
        raise InputError(f"there is no array for {', '.join(map(repr, missing))}; the inputs are {', '.join(names)}")
    point = {symbol.name: symbol.optimal[0] for symbol in model.signature.symbols}
    for each in bindings:
        sizes = values[each.name].shape if each.name in values else shapes.get(each.name, ())
        for stated, size in zip(each.shape, sizes, strict=False):
            point |= {name: size // evaluate(stated, {name: 1}) for name in _C.size_symbols(stated)}
    tensors, generator = [], torch.Generator().manual_seed(0)
    for each in bindings:
        dtype, shape = torch_dtype(each.dtype), shapes.get(each.name, [evaluate(size, point) for size in each.shape])
        if each.name in values:
            tensors.append(sources.fitted(each.name, values[each.name], dtype, given.cast_inputs))
        elif each.name in raw:
            tensors.append(arrays.read_raw(raw[each.name], dtype, shape))
        else:
            tensors.append(torch.empty(shape, dtype=dtype, device="meta"))
    model.signature.check(describe_tensors(tensors))
    for index, tensor in enumerate(tensors):
        if tensor.is_meta:
            made = (
                torch.randn(tensor.shape, generator=generator)
                if tensor.is_floating_point()
                else torch.ones(tensor.shape)
            )
            tensors[index] = made.to(tensor.dtype)
    return [tensor.to(model.location.device) for tensor in tensors]


def run(given: argparse.Namespace) -> None:
    require_writable(given, (".npy", ".npz"))
    model = _runnable(given.model, given)
    results = model.results(tensors_for(model, given, may_invent=False))
    if given.output:
        arrays.write(given.output, results)
    if given.json:
        described = {name: {"dtype": dtype_name(x.dtype), "shape": list(x.shape)} for name, x in results.items()}
        show({"outputs": described}, as_json=True)
    else:
        for name, tensor in results.items():
            print(f"{name}: {dtype_name(tensor.dtype)}{list(tensor.shape)}", *([] if given.output else [tensor.cpu()]))


def bench(given: argparse.Namespace) -> None:
    require_writable(given)
    model = _runnable(given.model, given)
    if given.output:
        if model.module is None:
            raise InputError(f"'{given.model}' holds no report, so --html needs the model or a .trtcore file")
        model.module.profile().save(given.output)
    tensors = tensors_for(model, given, may_invent=True)
    show(timing.measure(model, tensors, timing.Load(given.iterations, given.warm_up))[0], given.json)
