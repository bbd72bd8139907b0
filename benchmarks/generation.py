"""Times greedy decoding at batch 1 with a seeded Llama of 1.1 billion parameters, beside its peers."""

import argparse
import copy
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import harness
import trtcore

PROMPT, TOKENS = 128, 256
PEERS = ("eager", "torch.compile", "trtcore")


def llama(layers: int, width: int = 2048, dtype: torch.dtype = torch.bfloat16) -> Any:
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def seconds(work: Callable[[], Any]) -> float:
    """Returns the shortest time of three runs."""
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def bandwidth() -> float:
    """Measures the GPU's memory bandwidth, as the bytes a second that a large copy reads and writes."""
    source, destination = torch.empty(2, 1 << 31, dtype=torch.uint8, device="cuda")
    return 2 * source.nbytes / seconds(lambda: destination.copy_(source))


def prepare(row: str, peer: str) -> Callable[[], harness.Figures]:
    layers, _, dtype = row.split()
    model = llama(int(layers), dtype=getattr(torch, dtype))
    exact, ids = copy.deepcopy(model).float(), torch.arange(PROMPT, device="cuda")[None] + 10
    generator = trtcore.compile_generator(model, PROMPT + TOKENS, verify=False) if peer == "trtcore" else model
    # With a static cache, transformers compiles the model with mode="reduce-overhead".
    static = {"cache_implementation": "static"} if peer == "torch.compile" else {}
    generate = functools.partial(generator.generate, ids, do_sample=False, **static)
    made = generate(max_new_tokens=TOKENS, output_logits=True, return_dict_in_generate=True)
    error = harness.relative_error(made.logits[-1], exact(made.sequences[:, :-1]).logits[:, -1])
    weights = sum(each.nbytes for each in model.parameters()) - model.get_input_embeddings().weight.nbytes

    def figures() -> harness.Figures:
        whole, prompt = (seconds(functools.partial(generate, max_new_tokens=count)) for count in (TOKENS, 1))
        rate = (TOKENS - 1) / (whole - prompt)
        return {"rate": rate, "share": rate * weights / bandwidth(), "bandwidth": bandwidth() / 1e12, "error": error}

    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float16"], default=["bfloat16"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    harness.add_arguments(parser)
    arguments = parser.parse_args()
    rows = [f"{arguments.layers} layers, {dtype}" for dtype in arguments.dtypes]
    results = harness.measure(prepare, rows, arguments.peers, arguments)
    for title, key, form in (
        ("Tokens a second, after the prompt", "rate", ".0f"),
        ("Weights read, as a share of the bandwidth", "share", ".0%"),
        ("That bandwidth, in TB a second", "bandwidth", ".2f"),
        ("Relative L2 error of the last logits against float32", "error", ".4f"),
    ):
        harness.print_table(title, results, rows, arguments.peers, key, form)


if __name__ == "__main__":
    main()
