"""Prints the names and signatures of a release of classic TensorRT's Python bindings, as JSON.

Its arguments are the folder of the bindings, and the libraries that stand in for TensorRT's own.
"""

import ctypes
import json
import re
import sys

# pybind11 begins a docstring with the signature, or lists several as "1. name(...) -> result".
SIGNATURE = re.compile(r"^(?:\d+\. )?\w*\((.*)\) -> ", re.MULTILINE)
PARAMETER = re.compile(r"\w+: (.*?)( = .*?)?(?=, \w+: |$)")
QUALIFIER = re.compile(r"\b\w+(?:\.|::)")
ENUMERATOR = re.compile(r"<[^<>]*>")


def overloads(function):
    """For each overload, the type of each parameter but `self`, and whether it has a default."""
    lists = SIGNATURE.findall(function.__doc__ or "")
    return [
        [(kind, bool(default)) for kind, default in PARAMETER.findall(QUALIFIER.sub("", ENUMERATOR.sub("0", each)))][1:]
        for each in lists
    ]


def member(value):
    if isinstance(value, property):
        return {"assigned": overloads(value.fset) if value.fset else []}
    return {"called": overloads(value)} if callable(value) and not isinstance(value, type) else {}


folder, *libraries = sys.argv[1:]
for library in libraries:
    ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
sys.path.insert(0, folder)
import tensorrt_bindings as bindings  # noqa: E402

try:
    bindings.Runtime(bindings.Logger())
except Exception as error:
    failure = type(error).__name__
members = {
    name: {each: member(getattr(value, each)) for each in dir(value)} if isinstance(value, type) else None
    for name, value in vars(bindings).items()
}
json.dump({"version": bindings.__version__, "members": members, "without_cuda": failure}, sys.stdout)
