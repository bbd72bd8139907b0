"""Measures what each half type costs and gains, and prints a table.

`accuracy` downloads pretrained models, and runs on the reference executor where there is no GPU. The other tables
need a GPU, and use seeded weights.
"""

import argparse
import copy
import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import harness
import models
import trtcore
from harness import median_milliseconds

PRECISIONS: dict[str, dict[str, Any]] = {
    "float32": {},
    "float16": {"precision": torch.float16},
    "bfloat16": {"precision": torch.bfloat16},
}
HALVED = "`.half()`"
TEXTS = (
    "The ferry leaves the harbour at dawn, and reaches the island well before the tide turns in the afternoon.",
    "Whisk three eggs with the sugar until they are pale, then fold in the flour and bake for twenty minutes.",
    "Our quarterly revenue fell by four percent, although the number of paying customers grew in every region.",
    "She tuned the old piano herself, because nobody in the village could remember when it had last been played.",
)
# A model, the input to compile and calibrate with, and another to measure on.
Case = tuple[nn.Module, torch.Tensor, torch.Tensor]


def _vision(name: str) -> Case:
    import skimage.data
    import timm
    from PIL import Image

    model = timm.create_model(name, pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photographs = (getattr(skimage.data, each)() for each in ("astronaut", "coffee", "chelsea", "rocket"))
    return model, *torch.stack([transform(Image.fromarray(each)) for each in photographs]).chunk(2)


def _text(name: str, loader: str = "AutoModel") -> Case:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(list(TEXTS), truncation=True, max_length=20, return_tensors="pt").input_ids
    return models.FirstOutput(getattr(transformers, loader).from_pretrained(name)), *ids.chunk(2)


PRETRAINED: dict[str, Callable[[], Case]] = {
    "ResNet-50": lambda: _vision("resnet50.a1_in1k"),
    "BERT-base": lambda: _text("google-bert/bert-base-uncased"),
    "Flan-T5-small encoder": lambda: _text("google/flan-t5-small", "T5EncoderModel"),
}


def _row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _error(got: torch.Tensor, want: torch.Tensor) -> str:
    return f"{harness.relative_error(got, want):.4f}"


def accuracy(name: str) -> None:
    model, seen, unseen = PRETRAINED[name]()
    want, sizes = model.eval()(unseen), []
    halved = copy.deepcopy(model).half()(unseen.half() if unseen.is_floating_point() else unseen)
    _row(name, "`.half()` in PyTorch", _error(halved, want), "", "")
    for precision, options in PRECISIONS.items():
        fast = trtcore.compile(model, seen, cache=False, **options)
        sizes.append(sum(each.size_bytes or 0 for each in fast.report.engines))
        error = _error(fast(unseen.to(fast.device)), want)
        _row(name, precision, error, len(fast.report.pins), f"{sizes[-1] / sizes[0]:.2f}")


def prepare_speed(name: str, precision: str) -> Callable[[], harness.Figures]:
    model, inputs = models.load(name)
    want, options = harness.in_float32(model, inputs), PRECISIONS.get(precision, {})
    if precision == HALVED:
        model, inputs = models.halved(model, inputs)
    fast = trtcore.compile(model, inputs, verify=False, **options)
    figures = {"error": harness.relative_error(fast(*inputs), want), "pins": len(fast.report.pins)}
    return lambda: figures | {"ms": median_milliseconds(lambda: fast(*inputs))}


def speed(arguments: argparse.Namespace) -> None:
    names, columns = arguments.models or ["resnet50-b32", "bert-32x128"], [HALVED, *PRECISIONS]
    results = harness.measure(prepare_speed, names, columns, arguments)
    harness.print_times_and_errors(results, names, columns)
    harness.print_table("Pins", results, names, columns, "pins", "d")


def swap(name: str, refit: bool = False) -> None:
    model, inputs = models.load(name)
    start = time.perf_counter()
    fast = trtcore.compile(model, inputs, precision=torch.float16, cache=False)
    cold, before = time.perf_counter() - start, median_milliseconds(lambda: fast(*inputs))
    for factor in (0.99, 0.98):
        checkpoint = {key: x * factor if x.is_floating_point() else x for key, x in model.state_dict().items()}
        start = time.perf_counter()
        fast.update_weights(checkpoint, refit=refit)
        seconds, after = time.perf_counter() - start, median_milliseconds(lambda: fast(*inputs))
        _row(name, f"{cold:.1f}", f"{seconds:.1f}", f"{before:.3f}", f"{after:.3f}")


SWAP_COLUMNS = "Cold compile, s", "Swap, s", "Call before, ms", "Call after, ms"
TABLES: dict[str, tuple[Callable[[str], None], list[str], tuple[str, ...]]] = {
    "accuracy": (accuracy, list(PRETRAINED), ("Precision", "Error", "Pins", "Engine size")),
    "swap": (swap, ["bert-1x128"], SWAP_COLUMNS),
    "refit": (functools.partial(swap, refit=True), ["bert-1x128"], SWAP_COLUMNS),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=[*TABLES, "speed"])
    parser.add_argument("--models", nargs="+", choices=[*PRETRAINED, *models.MODELS])
    harness.add_arguments(parser)
    arguments = parser.parse_args()
    if arguments.table == "speed":
        return speed(arguments)
    if arguments.table != "accuracy" and not torch.cuda.is_available():
        parser.error(f"'{arguments.table}' needs an NVIDIA GPU")
    warnings.filterwarnings("ignore", "trtcore: there is no GPU")
    measure, names, columns = TABLES[arguments.table]
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "The reference executor", end="\n\n")
    _row("Model", *columns)
    _row(*["---"] * (len(columns) + 1))
    for name in arguments.models or names:
        measure(name)


if __name__ == "__main__":
    main()
