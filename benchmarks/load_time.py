"""Times `trtcore.load` plus the first call of ResNet-50 in new processes, with an empty cache and then a warm one.

The clock starts once torch and trtcore are imported and the input is on the GPU. It covers importing TensorRT.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import trtcore

SHAPE = (1, 3, 224, 224)
GPU = torch.cuda.is_available()
DTYPE = torch.float16 if GPU else torch.float32


def time_load(path: str, cache: str) -> None:
    image = torch.randn(SHAPE, dtype=DTYPE).to("cuda" if GPU else "cpu")
    start = time.perf_counter()
    fast = trtcore.load(path, cache=cache)
    loaded = time.perf_counter()
    fast(image).cpu()
    end = time.perf_counter()
    print(f"load {loaded - start:.2f} s + first call {end - loaded:.2f} s = {end - start:.2f} s")


def main() -> None:
    import torchvision

    model = torchvision.models.resnet50().eval().to(DTYPE)
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    fast = trtcore.compile(model, trtcore.Input(SHAPE, dtype=DTYPE), verify=False, cache=False)
    print(f"{torch.cuda.get_device_name() if GPU else 'no GPU'}, {fast.report.builder}, {DTYPE}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet50.trtcore")
        for portable in (False, True):
            trtcore.save(fast, path, portable=portable)
            print(f"portable={portable}: {path.stat().st_size / weights:.2f} times the weights")
        for state in ("empty", "warm"):
            print(f"{state} cache: ", end="", flush=True)
            subprocess.run([sys.executable, __file__, "--load", path, Path(folder, "cache")], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", nargs=2, metavar=("FILE", "CACHE"), help="time this file, in this process")
    arguments = parser.parse_args()
    if arguments.load:
        time_load(*arguments.load)
    else:
        main()
