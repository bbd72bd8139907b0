"""Compares the time to compile a small diffusers U-Net for one size, and for a range of sizes. It needs no GPU."""

import time
import warnings
from typing import Any

import torch
from diffusers import UNet2DConditionModel

import trtcore


def sample(**ranged: Any) -> trtcore.Input:
    return trtcore.Input(min_shape=(2, 4, 8, 8), opt_shape=(2, 4, 16, 16), max_shape=(2, 4, 32, 32), **ranged)


def main() -> None:
    warnings.filterwarnings("ignore", "trtcore: there is no GPU")
    torch.manual_seed(0)
    model = UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
    ).eval()
    # The first compile of a process also pays for imports.
    trtcore.compile(torch.nn.Linear(2, 2), torch.randn(2, 2), cache=False)
    samples = {"16x16": torch.randn(2, 4, 16, 16), "8 to 32 in steps of 8": sample(multiple_of=8), "8 to 32": sample()}
    print("| Sizes | Seconds of CPU time | Engines |\n|---|---|---|")
    for name, each in samples.items():
        start = time.process_time()
        fast = trtcore.compile(model, (each, torch.tensor(5.0), torch.randn(2, 7, 32)), cache=False)
        print(f"| {name} | {time.process_time() - start:.1f} | {len(fast.report.engines)} |", flush=True)


if __name__ == "__main__":
    main()
