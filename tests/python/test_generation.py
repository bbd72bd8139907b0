import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import trtcore
from support import DEVICE
from trtcore._hybrid.generation import step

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
    monkeypatch.setattr(step, "LONGEST_PIECE", 2)
    same_tokens(*llama, PADDED, max_new_tokens=4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_cache": False}, "use_cache=False"),
        ({"cache_implementation": "static"}, "cache_implementation"),
        ({"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"generation_config": transformers.GenerationConfig(cache_implementation="static")}, "cache_implementation"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"position_ids": torch.arange(2044, 2049, device=DEVICE).expand(2, -1)}, "2048 positions"),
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


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **settings}}


LONG_ROPE = rope("longrope", short_factor=[1.0] * 4, long_factor=[3.0] * 4, original_max_position_embeddings=8)
CHUNKED = {"attention_chunk_size": 4, "floor_scale": 3, "no_rope_layers": [1, 0], "head_dim": 8, "moe_layers": []}
WINDOWED = {
    "mistral": {"sliding_window": 3, "num_hidden_layers": 1},
    "gemma2": {"sliding_window": 3, "head_dim": 8, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "llama4_text": CHUNKED | {"intermediate_size_mlp": 16},
    "phi3": LONG_ROPE | {"original_max_position_embeddings": 8, "max_position_embeddings": 32, "num_hidden_layers": 1},
    "llama": rope("dynamic", factor=2.0) | {"max_position_embeddings": 20, "num_hidden_layers": 1},
}


def same_logits(fast, model, mask, count):
    call = {"input_ids": torch.randint(2, 50, mask.shape).to(DEVICE), "attention_mask": mask.to(DEVICE)}
    call |= {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    got, want = fast.generate(**call), copy.deepcopy(model).to(DEVICE).generate(**call)
    assert got.sequences.tolist() == want.sequences.tolist()
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", WINDOWED)
def test_models_that_change_with_the_position(kind, monkeypatch):
    model = causal(kind, **GROUPED | WINDOWED[kind])
    before = {name: each.clone() for name, each in model.named_buffers()}
    fast = trtcore.compile_generator(model, max_length=20, max_batch=3)
    torch.testing.assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)
    same_logits(fast, model, torch.tensor([[0, 0, 1, 1, 1, 1], [1, 0, 0, 1, 1, 1], [1, 1, 1, 1, 0, 0]]), 14)
    monkeypatch.setattr(step, "LONGEST_PIECE", 5)
    same_logits(fast, model, torch.ones(1, 13, dtype=torch.int64), 3)
    all_padding = torch.zeros(1, 3, dtype=torch.int64)
    if model.config._attn_implementation == "sdpa":
        same_logits(fast, model, all_padding, 3)
    else:
        with pytest.raises(trtcore.UnsupportedError, match="pad it on the left"):
            same_logits(fast, model, all_padding, 3)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("bloom", torch.float32), ("mamba", torch.float32), ("mpt", torch.bfloat16)]
)
def test_models_with_another_kind_of_cache_are_refused(kind, dtype):
    with pytest.raises(trtcore.UnsupportedError, match="cannot generate through engines"):
        trtcore.compile_generator(causal(kind).to(dtype), max_length=12)


def test_a_step_that_branches_on_data_is_refused():
    model = causal("mixtral", **GROUPED, num_hidden_layers=1, num_local_experts=3, experts_implementation="eager")
    with pytest.raises(trtcore.UnsupportedError, match=r"cannot generate through engines, since torch\.export"):
        trtcore.compile_generator(model, max_length=8)


def test_a_model_that_parts_from_its_steps_only_in_a_long_text_is_refused():
    model = causal("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=1100)
    with pytest.raises(trtcore.UnsupportedError, match=r"text of 1024 tokens .* smaller max_length"):
        trtcore.compile_generator(model, max_length=1024)


@pytest.mark.parametrize("token", [50, -1])
def test_a_token_outside_the_vocabulary(llama, token):
    with pytest.raises(trtcore.InputError, match=f"the token {token}, but the vocabulary is 0 to 49"):
        llama[0].generate(torch.tensor([[3, token, 5]], device=DEVICE), max_new_tokens=2)
    same_tokens(*llama, PADDED, max_new_tokens=2)


@pytest.mark.parametrize(
    "use",
    [
        lambda fast: fast.resize_token_embeddings(60),
        lambda fast: fast.get_input_embeddings(),
        lambda fast: fast.tie_weights(),
        lambda fast: fast(PADDED["input_ids"]),
        pickle.dumps,
    ],
)
def test_what_needs_the_layers_raises(llama, use):
    with pytest.raises(trtcore.UnsupportedError):
        use(llama[0])
    assert llama[0].config.vocab_size == 50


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


def test_a_call_keeps_the_weights_that_it_started_with():
    old, new, prompt = causal("gpt2"), causal("gpt2"), {"input_ids": torch.tensor([[5, 9]])}
    fast = trtcore.compile_generator(old, max_length=16, verify=False)
    twin = copy.deepcopy(fast)

    def update_midway(so_far, scores):
        if so_far.shape[1] == 6:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(fast.update_weights, new.state_dict()).result()
        return scores

    same_tokens(fast, old, prompt, max_new_tokens=12, logits_processor=[update_midway])
    same_tokens(fast, new, prompt, max_new_tokens=12)
    same_tokens(twin, old, prompt, max_new_tokens=12)


def test_a_generator_saves_its_current_weights_over_their_checkpoint(tmp_path):
    model, other = (causal("llama", **GROUPED, tie_word_embeddings=True, num_hidden_layers=1) for _ in range(2))
    model.generation_config.cache_implementation = "static"
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    fast = trtcore.compile_generator(model, max_length=8, verify=False)
    torch.testing.assert_close(fast.state_dict(), model.state_dict())
    fast.load_state_dict(other.state_dict())
    same_tokens(fast, other, {"input_ids": torch.tensor([[5, 9]])}, max_new_tokens=5)
    fast.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), other.cpu().state_dict())
    assert loaded.generation_config.cache_implementation == "static"
    assert fast.num_parameters() == model.num_parameters()


def test_updates_beside_threads_that_generate():
    models, prompt = [causal("gpt2", num_hidden_layers=1) for _ in range(2)], torch.tensor([[5, 9]], device=DEVICE)
    fast = trtcore.compile_generator(models[0], max_length=16, verify=False)
    expected = {str(each.to(DEVICE).generate(prompt, max_new_tokens=12).tolist()) for each in models}

    def texts():
        seen = set()
        while not updates.done():
            seen.add(str(fast.generate(prompt, max_new_tokens=12).tolist()))
            time.sleep(0.05)
        return seen

    with ThreadPoolExecutor(3) as pool:
        updates = pool.submit(lambda: [fast.update_weights(models[at].state_dict()) for at in (1, 0)])
        seen = [each.result() for each in [pool.submit(texts), pool.submit(texts)]]
    assert updates.result() == [None, None]
    assert all(each and each <= expected for each in seen)
