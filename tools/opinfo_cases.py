"""Runs the samples of one OpInfo entry through trtcore, all in one compile, and judges the results."""

import contextlib
import dataclasses
import fnmatch
import itertools
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from opinfo_results import FAILURES, Outcome
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import trtcore

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ENTRIES = {entry.full_name: entry for entry in op_db}
_TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.complex32: 4e-3}
_DEFAULT_TOLERANCE = 1e-4
_MOST_SAMPLES_SEEN = 300
_UNCAPTURED = "torch.export cannot capture it"

_SKIPPED = {
    "it returns uninitialised memory": ("empty*", "new_empty*", "resize_", "resize_as_"),
    "it runs only as a CUDA kernel compiled from a string": ("jiterator_*",),
}
# Which of equal values these point to is unspecified, so the values at the indices are compared.
_BY_VALUE = ("topk", "kthvalue", "median", "nanmedian", "sort", "argsort")


@dataclasses.dataclass
class Sample:
    """A call, with its tensors apart from its other arguments."""

    function: Callable[..., Any]
    tensors: list[torch.Tensor]
    description: str

    def eager(self, convert: Callable[[torch.Tensor], torch.Tensor] = lambda x: x) -> list[Any]:
        torch.manual_seed(0)
        return tree_leaves(self.function(*(convert(_fresh(each)) for each in self.tensors)))


def environment() -> str:
    report = trtcore.explain(torch.relu, torch.ones(1))
    executor = torch.cuda.get_device_name() if report.executor == "tensorrt" else "the reference executor"
    return f"PyTorch {torch.__version__.split('+')[0]}, {report.builder}, run on {executor}"


def cases() -> list[tuple[str, str]]:
    """Each entry with each dtype that PyTorch has it for."""
    return [
        (name, str(dtype).removeprefix("torch."))
        for name, entry in ENTRIES.items()
        for dtype in set(entry.supported_dtypes("cpu")) & set(entry.supported_dtypes(DEVICE.type))
    ]


def run(name: str, dtype: str, most: int, seed: int) -> Outcome:
    for reason, patterns in _SKIPPED.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            return Outcome("skipped", reason)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        samples = list(itertools.islice(_samples(name, getattr(torch, dtype), seed), most))
        if not samples:
            return Outcome("skipped", "eager PyTorch runs none of its samples")
        outcome = _judge(samples)
        if (outcome.status != "refused" and outcome.detail != _UNCAPTURED) or len(samples) == 1:
            return outcome
        # One sample that cannot be captured must not hide a fault in the others.
        singles = (_judge([sample]) for sample in samples)
        return next((each for each in singles if each.status in FAILURES), outcome)


def _fresh(tensor: torch.Tensor) -> torch.Tensor:
    """Inputs are contiguous, since what as_strided and its kin give depends on the layout."""
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.layout == torch.strided else tensor.clone()


def _samples(name: str, dtype: torch.dtype, seed: int) -> Iterator[Sample]:
    entry = ENTRIES[name]
    torch.manual_seed(seed)
    given = list(itertools.islice(entry.sample_inputs("cpu", dtype, set_seed=False), _MOST_SAMPLES_SEEN))
    random.Random(f"{seed} {name} {dtype}").shuffle(given)
    for each in given:
        sample = _sample(name, (each.input, *each.args), each.kwargs)
        try:
            sample.eager()
            if DEVICE.type == "cuda":
                sample.eager(lambda x: x.to(DEVICE))
        except Exception:
            continue
        yield sample


def _sample(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sample:
    leaves, tree = tree_flatten((args, kwargs))
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    # Looked up here, since compiling watches all that a function can reach for changes, and ENTRIES is large.
    operator = ENTRIES[name].op

    def function(*tensors: torch.Tensor) -> Any:
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(index, leaf) for index, leaf in enumerate(leaves)], tree)
        result = operator(*args, **kwargs)
        return _by_value(name, result, args, kwargs) if name in _BY_VALUE else result

    shapes = tree_map_only(torch.Tensor, lambda x: f"{str(x.dtype)[6:]}{list(x.shape)}", (args, kwargs))
    return Sample(function, [leaves[index] for index in places], str(shapes).replace("'", ""))


def _by_value(name: str, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("stable") or (name != "argsort" and isinstance(result, torch.Tensor)):
        return result
    x, position = args[0], 2 if name in ("topk", "kthvalue") else 1
    dim = args[position] if len(args) > position else kwargs.get("dim", -1)
    indices = result if name == "argsort" else result[1]
    picked = x.gather(dim, indices if indices.dim() == x.dim() else indices.unsqueeze(dim))
    return picked if name == "argsort" else (result[0], picked)


def _judge(samples: list[Sample]) -> Outcome:
    def every_sample(*groups: list[torch.Tensor]) -> list[Any]:
        return [tree_leaves(sample.function(*group)) for sample, group in zip(samples, groups, strict=True)]

    def inputs() -> tuple[list[torch.Tensor], ...]:
        return tuple([_fresh(each) for each in sample.tensors] for sample in samples)

    # Dynamo gives up on a function that it has compiled often, so one case would change what the next one tries.
    torch.compiler.reset()
    try:
        fast = trtcore.compile(every_sample, inputs(), verify=False, cache=False)
    except (trtcore.UnsupportedError, trtcore.InputError) as error:
        return Outcome("refused", _one_line(error))
    except Exception as error:
        return Outcome("crash", f"{type(error).__name__}: {_one_line(error)}")
    try:
        results = fast(*tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), inputs()))
        results = tree_map_only(torch.Tensor, torch.Tensor.cpu, results)
    except Exception as error:
        return Outcome("crash", f"{type(error).__name__}: {_one_line(error)}")

    fallbacks = fast.report.fallbacks
    is_random = any("random" in each.reason for each in fallbacks)
    for sample, got in zip(samples, results, strict=True):
        if difference := _difference(sample, got, is_random):
            return Outcome("wrong", f"{sample.description[:160]}: {difference}")
    if any(each.reason.startswith("torch.export") for each in fallbacks):
        return Outcome("split", _UNCAPTURED)
    return Outcome("split", f"{fallbacks[0].op}: {fallbacks[0].reason}") if fallbacks else Outcome("whole")


def _answers(sample: Sample) -> Iterator[list[Any]]:
    """What PyTorch gives: on the CPU, on the GPU, and for half types also without rounding on the way."""
    plain = sample.eager()
    yield plain
    if DEVICE.type == "cuda":
        yield sample.eager(lambda x: x.to(DEVICE))
    if any(each.dtype in _TOLERANCE for each in sample.tensors):
        with contextlib.suppress(RuntimeError):
            exact = sample.eager(lambda x: x.float() if x.dtype in (torch.float16, torch.bfloat16) else x)
            yield [a.to(b.dtype) if isinstance(a, torch.Tensor) else a for a, b in zip(exact, plain, strict=True)]


def _difference(sample: Sample, got: list[Any], is_random: bool) -> str:
    """Of random results, only the dtypes and shapes are compared."""
    differences = []
    for want in _answers(sample):
        try:
            for actual, expected in zip(got, want, strict=True):
                _assert_close(actual, expected, is_random)
            return ""
        except (AssertionError, TypeError, ValueError) as error:
            differences.append(_one_line(error))
    return differences[0]


def _assert_close(actual: Any, expected: Any, is_random: bool) -> None:
    if not isinstance(expected, torch.Tensor):
        assert actual == expected or (actual != actual and expected != expected), f"{actual} is not {expected}"
    elif is_random:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), "the dtype or shape differs"
    else:
        inexact = expected.is_floating_point() or expected.is_complex()
        tolerance = _TOLERANCE.get(expected.dtype, _DEFAULT_TOLERANCE) if inexact else 0
        torch.testing.assert_close(actual, expected.cpu(), rtol=tolerance, atol=tolerance, equal_nan=True)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:220]
