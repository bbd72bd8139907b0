"""Times greedy decoding with a seeded Llama of 1.1 billion parameters and a seeded Whisper-small, beside peers."""

import argparse
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

import harness
import trtcore

TOKENS = 128
# The batch, `max_length` and the prompt's length.
TEXTS = ("1, 384, 128", "1, 8192, 128", "1, 8192, 4000", "16, 2048, 128")
SPEECH = "Whisper-small"
DEVICE = "cuda"
PEERS = ("eager", "torch.compile", "trtcore")


def llama(layers: int, width: int = 2048, dtype: torch.dtype = torch.bfloat16) -> Any:
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256,
        max_position_embeddings=8192,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def whisper(layers: int = 12, width: int = 768) -> Any:
    sizes = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = transformers.WhisperConfig(d_model=width, **both)
        model = transformers.AutoModelForSpeechSeq2Seq.from_config(config, dtype=torch.float16).eval()
    # The pretrained model suppresses as many tokens.
    model.generation_config.suppress_tokens = list(range(88))
    return model


def seconds(work: Callable[[], Any]) -> float:
    """Returns the shortest time of three runs."""
    return min(harness.milliseconds(work) for _ in range(3)) / 1e3


def generating(model: Any, peer: str, max_length: int, batch: int) -> Callable[..., Any]:
    """Returns the peer's greedy `generate`."""
    if peer == "trtcore":
        model = trtcore.compile_generator(model, max_length, batch, verify=False)
    # With a static cache, transformers compiles the model with mode="reduce-overhead". It sizes that cache to the call.
    static = {"cache_implementation": "static"} if peer == "torch.compile" else {}
    return functools.partial(model.generate, do_sample=False, **static)


def prepare_text(row: str, peer: str, model: Any) -> Callable[[], harness.Figures]:
    batch, max_length, prompt = map(int, row.split(","))
    ids = torch.arange(batch * prompt, device=DEVICE).view(batch, -1) + 10
    generate = functools.partial(generating(model, peer, max_length, batch), ids)
    made = generate(max_new_tokens=TOKENS, output_logits=True, return_dict_in_generate=True)
    exact = copy.deepcopy(model).float()(made.sequences[:1, :-1], logits_to_keep=1).logits[:, -1]
    error, count = harness.relative_error(made.logits[-1][:1], exact), len(made.logits)
    torch.cuda.empty_cache()

    def figures() -> harness.Figures:
        whole, first = (seconds(functools.partial(generate, max_new_tokens=each)) for each in (TOKENS, 1))
        return {"rate": batch * (count - 1) / (whole - first), "first": 1e3 * first, "error": error}

    return figures


def prepare_speech(peer: str, model: Any) -> Callable[[], harness.Figures]:
    features = torch.randn(1, model.config.num_mel_bins, 3000, device=DEVICE, dtype=model.dtype)
    generate = generating(model, peer, model.config.max_target_positions, 1)
    transcribe = functools.partial(generate, features, max_new_tokens=TOKENS)
    count = transcribe().shape[1]
    return lambda: {"ms": 1e3 * seconds(transcribe), "tokens": count}


def prepare(row: str, peer: str) -> Callable[[], harness.Figures]:
    return prepare_speech(peer, whisper()) if row == SPEECH else prepare_text(row, peer, llama(16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=[*TEXTS, SPEECH], help=f"such as '{TEXTS[0]}' or {SPEECH}")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    harness.add_arguments(parser)
    arguments = parser.parse_args()
    results = harness.measure(prepare, arguments.rows, arguments.peers, arguments)
    texts, speech = [row for row in arguments.rows if row != SPEECH], [row for row in arguments.rows if row == SPEECH]
    for title, rows, key, form in (
        ("Tokens a second after the prompt, by batch, max_length and prompt", texts, "rate", ".0f"),
        ("Milliseconds to the first token", texts, "first", ".1f"),
        ("Relative L2 error of the last logits against float32", texts, "error", ".4f"),
        ("Milliseconds to transcribe 30 seconds", speech, "ms", ".1f"),
        ("Tokens in that transcript", speech, "tokens", ".0f"),
    ):
        if rows:
            harness.print_table(title, results, rows, arguments.peers, key, form)


if __name__ == "__main__":
    main()
