"""Times greedy decoding at batch 1 with a seeded bfloat16 Llama, beside eager and torch.compile."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import trtcore

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
PROMPT = 128


def llama(layers: int, width: int) -> Any:
    """The defaults give about 1.1 billion parameters."""
    heads = width // 64
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=max(1, heads // 4),
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def seconds(work: Callable[[], torch.Tensor]) -> float:
    """The least of four runs, of which the first ones warm up."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work().cpu()
        times.append(time.perf_counter() - start)
    return min(times)


def tokens_per_second(generator: Any, tokens: int, **settings: Any) -> float:
    """The time of the prompt is taken out."""
    ids = torch.arange(PROMPT, device=DEVICE)[None] + 10

    def timed(count: int) -> float:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return seconds(lambda: generator.generate(ids, do_sample=False, **lengths, **settings))

    return (tokens - 1) / (timed(tokens) - timed(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=256)
    options = parser.parse_args()
    model = llama(options.layers, options.width)
    fast = trtcore.compile_generator(model, PROMPT + options.tokens)
    rates = {"eager": tokens_per_second(model, options.tokens), "trtcore": tokens_per_second(fast, options.tokens)}
    # On a GPU, a static cache makes transformers use torch.compile(mode="reduce-overhead").
    rates["static cache"] = tokens_per_second(model, options.tokens, cache_implementation="static")

    read = sum(each.nbytes for each in model.parameters()) - model.get_input_embeddings().weight.nbytes
    print(f"{torch.cuda.get_device_name() if GPU else 'no GPU'}, {model.num_parameters() / 1e9:.2f} billion parameters")
    print("| | Tokens a second | GB of weights read a second |\n|---|---|---|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.1f} | {rate * read / 1e9:.0f} |")


if __name__ == "__main__":
    main()
