from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import trtcore
from support import DEVICE
from trtcore._generation import generator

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


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    model = causal("llama", **GROUPED)
    return trtcore.compile_generator(model, max_length=16, max_batch=4, cache=False, fallback=False), model


@pytest.mark.parametrize("settings", [{}, {"do_sample": True}, {"num_beams": 2}, {"repetition_penalty": 1.5}])
def test_a_padded_batch(llama, settings):
    same_tokens(*llama, PADDED, max_new_tokens=10, **settings)


def test_one_engine_serves_prompts_and_decoding(llama):
    assert len(llama[0].report.engines) == 1
    assert not list(llama[0].parameters())


def test_a_long_prompt_goes_in_pieces(llama, monkeypatch):
    monkeypatch.setattr(generator, "_LONGEST_PIECE", 2)
    same_tokens(*llama, PADDED, max_new_tokens=4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_cache": False}, "use_cache=False"),
        ({"cache_implementation": "static"}, "cache_implementation"),
        ({"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"num_beams": 3}, "6 sequences.*max_batch is 4"),
        ({"max_new_tokens": 20}, "max_length=16"),
    ],
)
def test_what_the_engines_cannot_do_raises(llama, settings, message):
    with pytest.raises(trtcore.Error, match=message):
        llama[0].generate(PADDED["input_ids"].to(DEVICE), **{"max_new_tokens": 2} | settings)


def test_generate_on_a_plain_compiled_module_shows_the_way():
    fast = trtcore.compile(causal("gpt2"), kwargs={"input_ids": PADDED["input_ids"], "use_cache": False})
    with pytest.raises(trtcore.UnsupportedError, match=r"compile_generator\(model"):
        fast.generate(PADDED["input_ids"])


@pytest.mark.parametrize(("kind", "settings"), [("qwen2", GROUPED), ("gpt_neox", {"intermediate_size": 48})])
def test_other_families(kind, settings):
    model = causal(kind, **settings)
    same_tokens(
        trtcore.compile_generator(model, max_length=12), model, {"input_ids": PADDED["input_ids"][:1]}, max_new_tokens=7
    )


@pytest.mark.parametrize(
    ("kind", "settings"), [("mistral", GROUPED | {"sliding_window": 4}), ("bloom", {}), ("mamba", {})]
)
def test_models_with_another_kind_of_cache_are_refused(kind, settings):
    with pytest.raises(trtcore.UnsupportedError, match="cannot generate through engines"):
        trtcore.compile_generator(causal(kind, **settings), max_length=12)


def test_greedy_tokens_of_a_pretrained_model():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The ferry leaves at dawn, and", return_tensors="pt")
    same_tokens(trtcore.compile_generator(model, max_length=32, cache=False), model, prompt, max_new_tokens=20)


def test_a_cache_is_used_again_without_a_trace_of_the_last_text(llama):
    for ids in ([[3, 4, 5, 6, 7, 8]], [[9]], [[2, 2, 30]]):
        with torch.inference_mode(len(ids[0]) > 3):
            same_tokens(*llama, {"input_ids": torch.tensor(ids)}, max_new_tokens=10)


def test_threads_generate_side_by_side(llama):
    def tokens(generator, first):
        return generator.generate(torch.tensor([[first, 7]], device=DEVICE), max_new_tokens=12).tolist()

    expected = [tokens(llama[1].to(DEVICE), first) for first in range(2, 10)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(tokens, [llama[0]] * 8, range(2, 10))) == expected


def test_new_weights_reach_the_steps_that_were_recorded():
    fast, prompt = trtcore.compile_generator(causal("gpt2"), max_length=16, verify=False), torch.tensor([[5, 9]])
    fast.generate(prompt.to(DEVICE), max_new_tokens=12)
    fast.update_weights((other := causal("gpt2")).state_dict())
    same_tokens(fast, other, {"input_ids": prompt}, max_new_tokens=12)
