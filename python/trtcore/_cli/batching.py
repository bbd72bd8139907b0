"""Answers several requests to one module, joined into one call where that changes nobody's results."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

import torch

from trtcore._base.errors import restoring
from trtcore._runtime.module import CompiledModule, contents_of, program_for
from trtcore._runtime.program import describe_tensors

# The flat tensors of a request or of its results, in host memory.
Tensors = Sequence[torch.Tensor]


def most_rows(module: CompiledModule) -> int:
    """Returns the size of the largest batch that requests may be joined into, or 0 if they must not be joined."""
    if module.report.not_batchable is not None:
        return 0
    signature = contents_of(module).signature
    return next(each.high for each in signature.symbols if each.name == signature.inputs[0].shape[0])


class Batcher:
    """The caller of one module on behalf of many clients."""

    def __init__(self, module: CompiledModule) -> None:
        self._module = module
        self._signature = contents_of(module).signature
        self._most_rows = most_rows(module)

    def answer(self, requests: Sequence[Tensors]) -> list[Tensors | Exception]:
        """Returns the results of each request, or the error that it raises when it runs alone."""
        answers: dict[int, Tensors | Exception] = {}
        for batch in self._batches(requests):
            # Some request has a value that the model refuses, and running each alone shows which.
            with contextlib.suppress(Exception):
                answers.update(zip(batch, self._together([requests[at] for at in batch]), strict=True))
        return [answers[at] if at in answers else self._alone(each) for at, each in enumerate(requests)]

    def _batches(self, requests: Sequence[Tensors]) -> Iterator[list[int]]:
        """Yields the positions of requests that fit the module, and differ only in their number of rows."""
        alike, rows = collections.defaultdict[object, list[int]](list), collections.Counter[object]()
        for at, tensors in enumerate(requests if self._most_rows and len(requests) > 1 else ()):
            if not self._signature.accepts(describe_tensors(tensors)):
                continue
            kind = tuple((each.dtype, each.shape[1:]) for each in tensors)
            if rows[kind] + len(tensors[0]) > self._most_rows:
                yield alike.pop(kind)
                del rows[kind]
            alike[kind].append(at)
            rows[kind] += len(tensors[0])
        yield from alike.values()

    def _together(self, requests: Sequence[Tensors]) -> list[Tensors]:
        results = self._call([torch.cat(each) for each in zip(*requests, strict=True)])
        counts = [len(each[0]) for each in requests]
        return list(zip(*(each.split(counts) for each in results), strict=True))

    def _alone(self, tensors: Tensors) -> Tensors | Exception:
        try:
            return self._call(tensors)
        except Exception as error:
            return error

    def _call(self, tensors: Tensors) -> Tensors:
        with restoring(), torch.no_grad():
            tensors = [each.to(self._module.device) for each in tensors]
            return [torch.as_tensor(each).cpu() for each in program_for(self._module, tensors).run(tensors)]
