"""Writes _C.pyi, the type stub of the built C++ module. With --check, fails if it is out of date."""

import argparse
import difflib
import subprocess
import sys
import tempfile
from pathlib import Path

STUB = Path(__file__).resolve().parents[1] / "python" / "trtcore" / "_base" / "_C.pyi"


def generate() -> str:
    """The stub's text, tidied as the project's other Python is."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pybind11_stubgen", "trtcore._base._C", "--exit-code", "--output-dir", folder]
        subprocess.run(command, check=True)
        text = Path(folder, "trtcore", "_base", STUB.name).read_text()
    # pybind11 takes whatever converts to a number. Plain types read better, and serve as the keys of mappings.
    for loose, plain in (("typing.SupportsInt", "int"), ("typing.SupportsFloat", "float")):
        text = text.replace(f"{loose} | typing.SupportsIndex", plain)
    for step in (["check", "--fix-only"], ["format"]):
        command = [sys.executable, "-m", "ruff", *step, "--quiet", "--stdin-filename", str(STUB)]
        text = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    is_check, current = parser.parse_args().check, generate()
    if not is_check:
        STUB.write_text(current)
    elif changes := "".join(difflib.unified_diff(STUB.read_text().splitlines(True), current.splitlines(True))):
        sys.exit(f"{changes}\n{STUB.name} does not match the bindings. Run: python tools/core_stub.py")


if __name__ == "__main__":
    main()
