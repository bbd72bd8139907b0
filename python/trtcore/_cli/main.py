"""Parses the command line, runs the command, and reports any error in one line."""

import argparse
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

import trtcore
from trtcore._base.errors import Error, restoring
from trtcore._base.progress import verbose
from trtcore._cli import commands, doctor, flags, inspection, triton_repository
from trtcore._cli.destination import files_to_write, printing_elsewhere
from trtcore._cli.trtexec.command import run as like_trtexec
from trtcore._cli.trtexec.parser import add_flags as add_trtexec_flags
from trtcore._cli.trtexec.rules import screened

_MODEL = "an .onnx, .pt2 or TorchScript file"
_COMPILED = f"a .trtcore, .ts or .engine file; or {_MODEL}"
_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    """An argument parser that refuses abbreviations and conflicting repeats, and reports errors in one line."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self.register("action", None, flags.Once)

    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"trtcore: {message} (see '{self.prog} --help')\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="trtcore",
        description="Compiles models into TensorRT engines. With no command, it takes trtexec's flags.",
    )
    parser.add_argument("--version", action="version", version=f"trtcore {trtcore.__version__}")
    add_trtexec_flags(parser)
    parser.set_defaults(command=like_trtexec, model=None)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, function: Any, summary: str, file: str | None, *adders: Any) -> argparse.ArgumentParser:
        each = subparsers.add_parser(name, help=summary, description=summary)
        each.set_defaults(command=function)
        if file:
            each.add_argument("model", metavar="FILE", help=file)
        for add in (*adders, flags.add_reporting):
            add(each)
        return each

    compiling = flags.add_inputs, flags.add_precision, flags.add_compiling
    build = command("build", commands.build, "compile a model and save it", _MODEL, *compiling)
    build.add_argument("-o", "--output", required=True, help="a .trtcore, .ts or .engine file")
    build.add_argument("--no-portable", action="store_true", help="leave out what another TensorRT or GPU needs")
    explain = command("explain", commands.explain, "show what would go into engines", _MODEL, *compiling)
    flags.add_page(explain, "also write it as a page")
    command("inspect", inspection.inspect, "show a file's inputs, outputs and engines", _COMPILED)
    run = command("run", commands.run, "call a model once", _COMPILED, *compiling)
    run.add_argument("arrays", nargs="*", metavar="INPUT", help="as --inputs")
    run.add_argument("-o", "--output", help="an .npy file for one result, or an .npz file")
    bench = command("bench", commands.bench, "measure latency and throughput", _COMPILED, *compiling, flags.add_timing)
    flags.add_page(bench, "also write the report with times")
    triton = command("triton", triton_repository.triton, "write a model repository for Triton", "a .trtcore file")
    triton.add_argument("-o", "--output", required=True, metavar="FOLDER", help="the repository, made if necessary")
    triton.add_argument("--name", help="the model's name in the server (default: the file's)")
    checkup = command("doctor", doctor.doctor, "check the installation and the GPU", None)
    checkup.add_argument(
        "--full", nargs="*", metavar="WORD", help="run minutes of checks on the GPU, or those with a WORD in their name"
    )
    return parser


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    if not arguments:
        parser.print_help(sys.stderr)
        parser.exit(_MISUSED)
    first, notes = arguments[0], list[str]()
    if first.startswith("-"):
        arguments, notes, refusals = screened(arguments)
        if refusals:
            parser.exit(_MISUSED, "".join(f"trtcore: {line}\n" for line in refusals))
    given, unknown = parser.parse_known_args(arguments)
    if given.command is commands.run:
        # argparse takes only consecutive positional arguments, but input files may also follow an option.
        given.inputs = [*given.inputs, *given.arrays, *(word for word in unknown if not word.startswith("-"))]
        unknown = [word for word in unknown if word.startswith("-")]
    if unknown:
        parser.error(f"unknown argument {', '.join(word.partition('=')[0] for word in unknown)}")
    if given.command is not like_trtexec and first.startswith("-"):
        parser.error(f"{first.partition('=')[0]} goes after the command")
    for line in notes:
        _say(line)
    return given


def _say(message: Any) -> None:
    print(f"trtcore: {str(message).removeprefix('trtcore: ')}", file=sys.stderr)


def _cause(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"'{error.filename}': {error.strerror}"
    if isinstance(error, Error | torch.OutOfMemoryError):
        return flags.reworded(str(error))
    return f"{type(error).__name__}: {' '.join(str(error).split())} (--verbose shows where)"


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parse(sys.argv[1:] if arguments is None else arguments)
    try:
        with warnings.catch_warnings(), restoring(), verbose(given.verbose), printing_elsewhere(files_to_write(given)):
            if not given.verbose:
                warnings.filterwarnings("ignore", message=r"(?!trtcore: )")
            warnings.showwarning = lambda message, *_, **__: _say(
                f"warning: {flags.reworded(str(message).removeprefix('trtcore: '))}"
            )
            return given.command(given) or 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if given.verbose:
            traceback.print_exc()
        _say(_cause(error))
        return _FAILED
