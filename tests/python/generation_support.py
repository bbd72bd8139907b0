"""Small seeded models that generate, and comparisons of a generator with its model."""

import copy

import torch
import transformers

import trtcore
from support import DEVICE

SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
PADDED = {"input_ids": torch.tensor([[5, 9, 2, 7, 7], [0, 0, 0, 4, 8]])}
PADDED["attention_mask"] = PADDED["input_ids"].sign()


def causal(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **SMALL | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def same_tokens(fast, model, inputs, **settings):
    torch.manual_seed(1)
    got = fast.generate(**{name: each.to(DEVICE) for name, each in inputs.items()}, **settings)
    torch.manual_seed(1)
    assert (
        got.tolist()
        == model.to(DEVICE).generate(**{name: x.to(DEVICE) for name, x in inputs.items()}, **settings).tolist()
    )


def reloaded(fast, folder):
    trtcore.save(fast, folder / "generator.trtcore")
    return trtcore.load(folder / "generator.trtcore")


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **settings}}


def same_logits(fast, model, inputs, count, **settings):
    call = {name: each.to(DEVICE) for name, each in inputs.items()} | settings
    call |= {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    got, want = fast.generate(**call), copy.deepcopy(model).to(DEVICE).generate(**call)
    assert got.sequences.tolist() == want.sequences.tolist()
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-3, atol=1e-3)


def text(mask):
    mask = torch.as_tensor(mask)
    return {"input_ids": torch.randint(2, 48, mask.shape), "attention_mask": mask}


def t5():
    sizes = {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None, initializer_factor=2.0)
    return transformers.T5ForConditionalGeneration(config).eval()


def whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 32}
    config = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config |= {"vocab_size": 50, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "init_std": 0.3}
    config |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(**config, begin_suppress_tokens=None)
    return transformers.WhisperForConditionalGeneration(config).eval()


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
ONE_LAYER = SMALL | GROUPED | {"num_hidden_layers": 1}


def seeing(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **settings)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def llava():
    parts = {
        "text_config": ONE_LAYER | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
    }
    return seeing("llava", **parts, image_token_id=49, image_seq_length=4)


def pictured():
    """Returns two prompts, each with a picture that takes the four tokens 49."""
    ids = torch.tensor([[5, 9, 49, 49, 49, 49, 3], [0, 7, 49, 49, 49, 49, 12]])
    return {"input_ids": ids, "attention_mask": ids.sign(), "pixel_values": torch.randn(2, 3, 8, 8)}


class Listener:
    """A streamer that keeps all that it is given."""

    def __init__(self):
        self.heard = []

    def put(self, tokens):
        self.heard.append(tokens)

    def end(self):
        self.heard.append(torch.tensor(-1))
