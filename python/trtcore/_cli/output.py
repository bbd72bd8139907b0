"""Prints a command's result."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from trtcore._spec.report import Report


def show(result: Mapping[str, Any], as_json: bool) -> None:
    print(json.dumps(result, indent=2, default=Report.to_dict) if as_json else "\n".join(_lines(result, "")))


def _lines(result: Mapping[str, Any], indent: str) -> Iterator[str]:
    for name, value in result.items():
        if isinstance(value, Report):
            yield str(value)
        elif isinstance(value, Mapping):
            yield f"{indent}{name}:"
            yield from _lines(value, indent + "  ")
        elif isinstance(value, list) and value and isinstance(value[0], Mapping):
            yield f"{indent}{name}:"
            yield from (f"{indent}  {json.dumps(each)}" for each in value)
        else:
            yield f"{indent}{name}: {f'{value:.3f}' if isinstance(value, float) else value}"
