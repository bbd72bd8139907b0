"""Installs the CMake package, builds the example on it, and runs a split, dynamic module that was compiled for the CPU.

check_example.py CMAKE BUILD_FOLDER EXAMPLE_FOLDER
"""

import math
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import trtcore

SKIPPED = 77


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Conv2d(3, 8, 3), torch.nn.Linear(8, 4)

    def forward(self, x):
        middle = self.first(x).relu().mean((2, 3)).double().cumsum(0).float()
        return self.second(middle), middle


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, (command, done.returncode, done.stdout[-2000:], done.stderr[-2000:])
    return done.stdout


cmake, build, example = sys.argv[1:]
with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    run(cmake, "--install", build, "--component", "cpp", "--prefix", folder)
    run(cmake, "-S", example, "-B", folder, f"-DCMAKE_PREFIX_PATH={folder};{Path(torch.__file__).parent}")
    run(cmake, "--build", folder)
    libraries = [line.split()[0] for line in run("ldd", folder / "run_script").splitlines()]
    assert "libtrtcore.so" in libraries and not any("python" in Path(each).name for each in libraries), libraries

    torch.manual_seed(0)
    model = Model().eval()
    images = trtcore.Input(min_shape=(1, 3, 8, 8), opt_shape=(2, 3, 8, 8), max_shape=(8, 3, 8, 8))
    fast = trtcore.compile(model, images, device="cpu", executor="reference", cache=False)
    assert len(fast.report.engines) == 2
    torch.jit.save(torch.jit.script(fast), folder / "model.ts")
    if not torch.cuda.is_available():
        print("The example builds. There is no GPU to run it on.")
        sys.exit(SKIPPED)
    printed = run(folder / "run_script", folder / "model.ts", "5", "3", "8", "8")
    print(printed)
    wanted = model(torch.linspace(-1, 1, 5 * 3 * 8 * 8).view(5, 3, 8, 8))
    for line, want in zip(printed.splitlines(), wanted, strict=True):
        assert line.startswith(f"shape {list(want.shape)} norm ")
        # TF32 is on.
        assert math.isclose(float(line.split()[-1]), want.norm().item(), rel_tol=2e-3), want.norm()
