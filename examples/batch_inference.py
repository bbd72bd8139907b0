"""Runs a saved module over the rows of a tensor, with one process for each GPU:

    torchrun --nproc-per-node gpu examples/batch_inference.py model.trtcore inputs.pt outputs.pt --batch-size 32

The module takes and returns one tensor, and was compiled for batches from 1 to the batch size.
"""

import argparse
import os

import torch
import torch.distributed as dist

import trtcore


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a file from trtcore.save")
    parser.add_argument("inputs", help="a tensor from torch.save")
    parser.add_argument("outputs", help="where the results go, in the order of the inputs")
    parser.add_argument("--batch-size", type=int, default=32)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")

    # Only finished results cross between processes, so the GPUs need no link of their own.
    dist.init_process_group("gloo")
    rank, ranks, gpus = dist.get_rank(), dist.get_world_size(), torch.cuda.device_count()
    fast = trtcore.load(arguments.model, device=int(os.environ["LOCAL_RANK"]) % gpus if gpus else "cpu")

    share = torch.load(arguments.inputs, map_location="cpu", mmap=True).tensor_split(ranks)[rank]
    starts = range(0, len(share), arguments.batch_size)
    results = [fast(share[start : start + arguments.batch_size].to(fast.device)).cpu() for start in starts]
    print(f"rank {rank} ran {len(share)} rows on {fast.device}\n", end="")

    gathered = [None] * ranks if rank == 0 else None
    dist.gather_object(results, gathered)
    if rank == 0:
        torch.save(torch.cat([batch for batches in gathered for batch in batches]), arguments.outputs)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
