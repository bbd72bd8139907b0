"""Times a detector, which does not export, beside eager PyTorch, and says how well the two agree.

The weights are seeded, so scores are nearly tied and the final boxes depend on the last bit. Agreement is
therefore measured on each compiled submodule, for the inputs that it gets in the eager model.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch.utils._pytree import tree_leaves

import trtcore
from harness import relative_error


def seeded(architecture: str, images: list[torch.Tensor]) -> torch.nn.Module:
    """Returns a detector with seeded weights.

    Its batch norms take their statistics from the images, since the untrained features would otherwise vanish.
    """
    torch.manual_seed(0)
    model = torchvision.models.get_model(architecture, weights=None, weights_backbone=None).to(images[0].device).eval()
    norms = [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    model(images)
    # An untrained box classifier is too unsure for any box to pass, which would leave nothing to compare.
    for name, weight in model.named_parameters():
        if name.endswith("cls_score.weight"):
            weight.mul_(10)
    return model.eval()


def milliseconds(calls: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """Returns the median time of each synchronised call. The calls take turns, so that a busy host slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats + repeats // 5):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(each[-repeats:]) for name, each in times.items()}


def part_errors(model: torch.nn.Module, fast: Any, images: list[torch.Tensor]) -> dict[str, float]:
    """Returns, for each submodule that has an engine, the largest relative L2 error among its results."""
    paths = {model.get_submodule(engine.module): engine.module for engine in fast.report.engines if engine.module}
    errors = {}

    def compare(module: torch.nn.Module, args: Any, result: Any) -> None:
        compiled = fast._run._model.get_submodule(paths[module])(*args)
        pairs = zip(tree_leaves(compiled), tree_leaves(result), strict=True)
        errors[paths[module]] = max(relative_error(got, want) for got, want in pairs if want.is_floating_point())

    hooks = [module.register_forward_hook(compare) for module in paths]
    model(images)
    for hook in hooks:
        hook.remove()
    return errors


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="fasterrcnn_mobilenet_v3_large_320_fpn", help="a torchvision detector")
    parser.add_argument("--repeats", type=int, default=100)
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    images = [torch.rand(3, 300, 400).to(device), torch.rand(3, 500, 400).to(device)]
    model = seeded(arguments.model, images)

    start = time.perf_counter()
    fast = trtcore.compile(model, (images,)).warmup()
    print(f"compiled in {time.perf_counter() - start:.0f} s\n{fast.report}\n")
    for path, error in part_errors(model, fast, images).items():
        print(f"relative error of {path}: {error:.1e}")
    fast(images)  # the first call runs the model's Python, which fills its caches
    for index, (got, want) in enumerate(zip(fast(images), model(images), strict=True)):
        overlap = torchvision.ops.box_iou(want["boxes"], got["boxes"]) * (want["labels"][:, None] == got["labels"])
        found = int((overlap > 0.9).any(1).sum())
        print(f"image {index}: {len(got['boxes'])} boxes, which match {found} of eager's {len(want['boxes'])}")

    times = milliseconds({"eager": lambda: model(images), "trtcore": lambda: fast(images)}, arguments.repeats)
    hardware = torch.cuda.get_device_name() if device == "cuda" else "the CPU, where engines are only interpreted"
    print(f"\n{arguments.model}, float32, on {hardware}")
    print(f"eager {times['eager']:.2f} ms, trtcore {times['trtcore']:.2f} ms: {times['eager'] / times['trtcore']:.2f}x")


if __name__ == "__main__":
    main()
