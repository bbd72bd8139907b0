"""Compiles ONNX's node tests and compares with their recorded results, on the GPU if there is one.

Only tests whose inputs and outputs are tensors of TensorRT's types are taken. Small parameters are made constants.
"""

import argparse
import collections
import faulthandler
import fnmatch
import multiprocessing
import os
import sys
import warnings
from concurrent import futures
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx.backend.test.case.node import collect_testcases

import trtcore
from trtcore._engines.onnx.graphs import T, to_numpy, to_torch

RESULTS = Path(__file__).with_name("onnx_results.tsv")
FAILURES = ("wrong", "crash")
_TYPES = {T.BOOL, T.UINT8, T.INT8, T.INT32, T.INT64, T.FLOAT16, T.BFLOAT16, T.FLOAT}
_TYPES |= {T.FLOAT8E4M3FN, T.FLOAT8E8M0, T.FLOAT4E2M1, T.INT4}
_MOST_FROZEN_ELEMENTS = 16
_MOST_SECONDS = 90
_FLOAT_PARAMETERS = ("scale", "roi", "depth", "ratio", "limit", "delta")
# One rounding of each type, for results that cancel to nearly nothing.
_ROUNDING = {"float32": 2**-20, "float16": 2**-9, "bfloat16": 2**-6}


def cases() -> dict[str, Any]:
    def is_taken(case: Any) -> bool:
        ports = [*case.model.graph.input, *case.model.graph.output]
        return all(each.type.tensor_type.elem_type in _TYPES for each in ports)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name.removeprefix("test_"): case for case in collect_testcases() if is_taken(case)}


def _array(data: Any) -> np.ndarray:
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)


def _frozen(case: Any) -> tuple[onnx.ModelProto, list[np.ndarray]]:
    """Makes a test's small parameters constants, and returns the model and the inputs that it still takes."""
    model, inputs = onnx.ModelProto(), []
    model.CopyFrom(case.model)
    for index, (port, array) in enumerate(zip(model.graph.input, map(_array, case.data_sets[0][0]), strict=True)):
        is_parameter = array.dtype.kind in "iu" or any(word in port.name.lower() for word in _FLOAT_PARAMETERS)
        if index > 0 and is_parameter and array.size <= _MOST_FROZEN_ELEMENTS:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, port.name))
        else:
            inputs.append(array)
    return model, inputs


def _difference(got: np.ndarray, want: np.ndarray, case: Any) -> str | None:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)} instead of {want.dtype}{list(want.shape)}"
    if want.dtype.name in _ROUNDING:
        rounding, got, want = _ROUNDING[want.dtype.name], got.astype(np.float64), want.astype(np.float64)
        floor = case.atol + rounding * np.abs(want[np.isfinite(want)]).max(initial=0)
        close = np.isclose(got, want, case.rtol, floor, equal_nan=True)
    else:
        close = (got == want) | ((got != got) & (want != want))  # float8 has NaN too
    return None if close.all() else f"{np.count_nonzero(~close)} of {close.size} elements differ"


def outcome(case: Any) -> tuple[str, str]:
    """Compiles and runs one test, and returns its status and a detail.

    The status is whole, split (right, but with nodes outside the engines), random, refused, wrong or crash.
    """
    model, arrays = _frozen(case)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if any(T.from_numpy(each.dtype).bitwidth < 8 or each.dtype == T.FLOAT8E8M0.numpy() for each in arrays):
                return "refused", "PyTorch has no tensors of an input's type"
            inputs = [to_torch(each) for each in arrays]
            fast = trtcore.compile(model, inputs, verify=False, cache=False, optimization_level=0)
            returned = fast(*(each.to(fast.device) for each in inputs))
    except trtcore.UnsupportedError as error:
        return "refused", " ".join(str(error).split())
    except Exception as error:
        return "crash", f"{type(error).__name__}: {' '.join(str(error).split())}"
    reasons = "; ".join(dict.fromkeys(f"{each.op}: {each.reason}" for each in fast.report.fallbacks))
    if "random numbers" in reasons:
        return "random", reasons
    outputs = returned.values() if isinstance(returned, dict) else [returned]
    for got, want in zip(outputs, case.data_sets[0][1], strict=True):
        if difference := _difference(to_numpy(got.cpu()), _array(want), case):
            return "wrong", f"{difference}. {reasons}"
    return ("split", reasons) if reasons else ("whole", "")


def _outcome_in_time(case: Any) -> tuple[str, str]:
    """Returns a test's outcome, or ends the sweep with a traceback if the test takes too long.

    A build that never ends cannot be interrupted.
    """
    faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
    try:
        return outcome(case)
    finally:
        faulthandler.cancel_dump_traceback_later()


def recorded() -> dict[str, str]:
    """Reads the recorded status of each test that is not whole. The file's first line says how they were measured."""
    lines = RESULTS.read_text(encoding="utf-8").splitlines()[1:]
    return {name: status for name, status, *_ in (line.split("\t") for line in lines)}


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], help="names of tests without 'test_', or globs")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--write", action="store_true", help="record the outcomes")
    options = parser.parse_args()
    if torch.cuda.is_available():
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # the tests' tolerances are those of float32
    chosen = {name: x for name, x in cases().items() if any(fnmatch.fnmatchcase(name, each) for each in options.names)}
    counts, lines = collections.Counter[str](), []
    with futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for name, (status, detail) in zip(chosen, pool.map(_outcome_in_time, chosen.values()), strict=True):
            counts[status] += 1
            if status != "whole":
                lines.append(f"{name}\t{status}\t{detail[:200]}".rstrip())
                print(f"{name}\t{status}\t{detail}", flush=True)
    executor = torch.cuda.get_device_name() if torch.cuda.is_available() else "the reference executor"
    listed = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    print(summary := f"onnx {onnx.__version__}, {len(chosen)} tests, results from {executor}: {listed}")
    if options.write:
        RESULTS.write_text("\n".join([summary, *sorted(lines)]) + "\n", encoding="utf-8")
    return not any(counts[status] for status in FAILURES)


if __name__ == "__main__":
    sys.exit(not main())
