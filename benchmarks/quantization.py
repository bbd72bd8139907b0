"""Measures what each value of `quantize` gains and costs, and prints a table.

`speed` and `decoding` need a GPU, use seeded weights, and time torchao under `torch.compile` too. `accuracy` downloads
pretrained models, and runs on the reference executor where there is no GPU.
"""

import argparse
import dataclasses
import functools
import pydoc_data.topics
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor, nn

import generation
import harness
import models
import peers
import trtcore
from trtcore._compiler.precision import gains

HALF = "16 bits"
FORMATS = ("int8", "fp8", "int8_weights", "int4_weights")
SPEED_MODELS = ("bert-32x128", "vit-b32", "dit-4096", "resnet50-b32")
SPEED_COLUMNS = (HALF, "int8", "fp8", "int8_weights", "torchao int8", "torchao fp8")
DECODING_COLUMNS = (HALF, "int8_weights", "int4_weights", "torchao int8_weights", "torchao int4_weights")


def with_torchao(model: nn.Module, name: str) -> nn.Module:
    """Quantises a model's linear layers with torchao's counterpart of a format. Its kernels want bfloat16."""
    from torchao import quantization as ao

    configs = {
        "int8": ao.Int8DynamicActivationInt8WeightConfig,
        "fp8": lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
        "int8_weights": ao.Int8WeightOnlyConfig,
        "int4_weights": lambda: ao.Int4WeightOnlyConfig(group_size=64, int4_packing_format="tile_packed_to_4d"),
    }
    ao.quantize_(model.bfloat16(), configs[name]())
    return model


def prepare_speed(name: str, column: str) -> Callable[[], harness.Figures]:
    model, inputs = models.load(name)
    want, figures = harness.in_float32(model, inputs), {"left": 0}
    if column.startswith("torchao"):
        inputs = tuple(x.bfloat16() if x.is_floating_point() else x for x in inputs)
        if column.endswith("fp8"):
            # PyTorch's own product beats Triton's 105 templates at these sizes, which take long to try.
            torch._inductor.config.max_autotune_gemm_backends = "ATEN"
        call = peers.inductor_autotuned(with_torchao(model, column.split()[1]), inputs)
    else:
        harness.make_trtcore_time_alone()
        model, inputs = models.halved(model, inputs)
        fast = trtcore.compile(model, inputs, quantize=None if column == HALF else column, verify=False)
        call, figures["left"] = functools.partial(fast, *inputs), len(fast.report.pins)
    error = harness.relative_error(call(), want)
    return lambda: figures | {"error": error, "ms": harness.median_milliseconds(call)}


def speed(arguments: argparse.Namespace) -> None:
    rows, columns = arguments.models or SPEED_MODELS, arguments.columns or SPEED_COLUMNS
    results = harness.measure(prepare_speed, rows, columns, arguments)
    harness.print_times_and_errors(results, rows, columns)
    harness.print_table("Layers that trtcore does not quantise", results, rows, columns, "left", "d")


def prepare_decoding(row: str, column: str) -> Callable[[], harness.Figures]:
    batch, max_length, prompt = map(int, row.split(","))
    model, ids = generation.llama(16), torch.arange(batch * prompt, device=generation.DEVICE).view(batch, -1) + 10
    if column.startswith("torchao"):
        generate = generation.generating(with_torchao(model, column.split()[1]), "torch.compile", max_length, batch)
    else:
        harness.make_trtcore_time_alone()
        quantize = None if column == HALF else column
        generator = trtcore.compile_generator(model, max_length, batch, quantize=quantize, verify=False)
        generate = functools.partial(generator.generate, do_sample=False)
    count = generate(ids, max_new_tokens=generation.TOKENS).shape[1] - prompt

    def figures() -> harness.Figures:
        whole, first = (generation.seconds(functools.partial(generate, ids, max_new_tokens=n)) for n in (count, 1))
        return {"rate": batch * (count - 1) / (whole - first), "first": 1e3 * first}

    return figures


def decoding(arguments: argparse.Namespace) -> None:
    rows, columns = generation.TEXTS[:1], arguments.columns or DECODING_COLUMNS
    results = harness.measure(prepare_decoding, rows, columns, arguments)
    harness.print_table("Tokens a second after the prompt", results, rows, columns, "rate", ".0f")
    harness.print_table("Milliseconds to the first token", results, rows, columns, "first", ".1f")


@dataclasses.dataclass
class Task:
    """A pretrained model, a batch to compile it with, other batches, and how a user would judge its logits."""

    model: nn.Module
    seen: Tensor
    held_out: Tensor
    judge: Callable[[Tensor, Tensor, Tensor], str]


def _agreement(got: Tensor, want: Tensor, inputs: Tensor) -> str:
    return f"{int((got.argmax(-1) == want.argmax(-1)).sum())} of {len(want)}"


def _perplexity(got: Tensor, want: Tensor, ids: Tensor) -> str:
    after, before = (F.cross_entropy(x[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).exp() for x in (got, want))
    return f"{after:.2f} ({after / before - 1:+.1%})"


def _images(name: str) -> Task:
    """Classifies random crops of scikit-image's photographs. Those of the example are of other photographs."""
    import skimage.data
    import transformers
    from torchvision.transforms import v2

    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    settings = transformers.AutoImageProcessor.from_pretrained(name)
    scaling = v2.ToDtype(torch.float32, scale=True), v2.Normalize(settings.image_mean, settings.image_std)
    crop = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(224, (0.3, 1)), v2.RandomHorizontalFlip(), *scaling])
    seen = skimage.data.astronaut(), skimage.data.immunohistochemistry()
    others = skimage.data.coffee(), skimage.data.chelsea(), skimage.data.rocket(), skimage.data.stereo_motorcycle()[0]
    return Task(
        models.FirstOutput(model), *(torch.stack([*map(crop, each)]) for each in (seen * 2, others * 25)), _agreement
    )


def _prose() -> list[str]:
    """Returns the paragraphs of Python's language reference, which every installation has."""
    paragraphs = (each for text in pydoc_data.topics.topics.values() for each in text.split("\n\n"))
    return list(
        dict.fromkeys(" ".join(each.split()) for each in paragraphs if re.match(r"[A-Z][a-z]+ .{60}", each, re.DOTALL))
    )


def _sentences(name: str, length: int = 24, batch: int = 16) -> Task:
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    rows = transformers.AutoTokenizer.from_pretrained(name)(_prose(), truncation=True, max_length=length).input_ids
    ids = torch.tensor([each for each in rows if len(each) == length])
    return Task(models.FirstOutput(model), ids[:batch], ids[batch : 21 * batch], _agreement)


def _language(name: str, length: int = 256) -> Task:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)("\n\n".join(_prose()[:150]), return_tensors="pt").input_ids
    ids = ids[0, : 13 * length].view(-1, length)
    return Task(models.FirstOutput(model, use_cache=False), ids[:1], ids[1:], _perplexity)


TASKS: dict[str, Callable[[], Task]] = {
    "ViT-B/16": lambda: _images("google/vit-base-patch16-224"),
    "DistilBERT": lambda: _sentences("distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "SmolLM2-135M": lambda: _language("HuggingFaceTB/SmolLM2-135M-Instruct"),
}


def _row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def accuracy(arguments: argparse.Namespace) -> None:
    warnings.filterwarnings("ignore", "trtcore: there is no GPU")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(torch.cuda.get_device_name() if device == "cuda" else "The reference executor", end="\n\n")
    # These batches are too small to gain from 8 bits, so timing would leave their layers in 16 and hide the rounding.
    gains._FOR_SPEED = ()
    _row("Model", "Format", "Same top class, or perplexity", "Relative L2 error", "Pins", "Size")
    _row(*["---"] * 6)
    for name in arguments.models or TASKS:
        torch.manual_seed(0)
        task = TASKS[name]()
        batches, model = task.held_out.to(device).split(len(task.seen)), task.model.to(device).eval()
        want = torch.cat([harness.in_float32(model, [each]).cpu() for each in batches])
        whole = sum(each.nbytes for each in model.parameters())
        for column in arguments.columns or (HALF, *FORMATS):
            options = {"quantize": None if column == HALF else column, "precision": torch.float16, "cache": False}
            fast = trtcore.compile(model, task.seen.to(device), **options)
            got = torch.cat([fast(each).cpu() for each in batches])
            size = sum(each.size_bytes or 0 for each in fast.report.engines) / whole
            verdict, error = task.judge(got, want, task.held_out), harness.relative_error(got, want)
            # The weights of placed layers are in no engine.
            shown = "" if fast.report.placements else f"{size:.2f}"
            _row(name, column, verdict, f"{error:.4f}", len(fast.report.pins), shown)


@torch.no_grad()
def main() -> None:
    tables = {each.__name__: each for each in (speed, decoding, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--models", nargs="+", choices=[*TASKS, *models.MODELS])
    parser.add_argument("--columns", nargs="+", choices=[HALF, *FORMATS, *(f"torchao {each}" for each in FORMATS)])
    harness.add_arguments(parser)
    arguments = parser.parse_args()
    tables[arguments.table](arguments)


if __name__ == "__main__":
    main()
