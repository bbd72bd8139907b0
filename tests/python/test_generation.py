import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import trtcore
from generation_support import GROUPED, PADDED, Listener, causal, same_logits, same_tokens, text
from support import DEVICE
from trtcore._hybrid.generation import operators


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    model = causal("llama", **GROUPED)
    return trtcore.compile_generator(model, max_length=16, max_batch=4, cache=False, fallback=False), model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True},
        {"do_sample": True, "top_p": 0.8, "temperature": 1.5, "num_return_sequences": 2},
        {"num_beams": 2},
        {"repetition_penalty": 1.5},
        {"suppress_tokens": list(range(0, 50, 2))},
        {"prefill_chunk_size": 2},
        {"do_sample": True, "eos_token_id": list(range(10, 22))},
    ],
)
def test_a_padded_batch(llama, settings):
    same_tokens(*llama, PADDED, max_new_tokens=10, **settings)


def test_attention_runs_between_engines_that_never_take_the_cache(llama):
    report = llama[0].report
    assert (len(report.engines), report.fallbacks) == (3, [])
    assert not any("softmax" in each.op or "attention" in each.op for each in report.operations)
    assert not list(llama[0].parameters())


def test_embeddings_in_place_of_tokens(llama):
    with torch.no_grad():
        embeddings = llama[0].get_input_embeddings()(PADDED["input_ids"].to(DEVICE)) + 0.5
    same_logits(*llama, {"inputs_embeds": embeddings, "attention_mask": PADDED["attention_mask"]}, 8)


def test_the_step_ahead_leaves_no_trace_in_a_streamer_a_criterion_or_the_random_numbers(llama):
    def observed(generator):
        torch.manual_seed(3)
        listener, lengths = Listener(), []

        def is_long(ids, scores):
            lengths.append((ids.shape[1], len(scores)))
            return torch.tensor([7, 9], device=DEVICE) <= ids.shape[1]

        settings = {"do_sample": True, "eos_token_id": 49, "output_scores": True, "return_dict_in_generate": True}
        ids = PADDED["input_ids"].to(DEVICE)
        made = generator.generate(ids, max_new_tokens=9, streamer=listener, stopping_criteria=[is_long], **settings)
        return (
            made.sequences.tolist(),
            [x.tolist() for x in listener.heard],
            lengths,
            torch.rand(1, device=DEVICE).item(),
        )

    assert observed(llama[0]) == observed(llama[1].to(DEVICE))


def test_a_text_may_end_just_where_the_cache_is_full(llama):
    def is_full(ids, scores):
        return torch.tensor([ids.shape[1] > 16], device=DEVICE)

    same_tokens(*llama, text([[1, 1, 1]]), max_new_tokens=100, stopping_criteria=[is_full])


def test_a_text_with_nan_does_not_spoil_the_next(llama):
    llama[0].generate(inputs_embeds=torch.full((1, 9, 32), torch.nan, device=DEVICE), max_new_tokens=3)
    same_logits(*llama, text([[0, 1]]), 4)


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


@pytest.mark.parametrize("token", [50, -1])
def test_a_token_outside_the_vocabulary(llama, token):
    with pytest.raises(trtcore.InputError, match=f"the token {token}, but the vocabulary is 0 to 49"):
        llama[0].generate(torch.tensor([[3, token, 5]], device=DEVICE), max_new_tokens=2)
    same_tokens(*llama, PADDED, max_new_tokens=2)


@pytest.mark.parametrize(
    "use",
    [
        lambda fast: fast.resize_token_embeddings(60),
        lambda fast: fast.get_output_embeddings(),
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


def test_a_saved_generator_needs_no_model_and_keeps_its_settings(llama, tmp_path):
    fast, model = copy.deepcopy(llama[0]), llama[1].to(DEVICE)
    fast.generation_config.max_new_tokens = 3
    trtcore.save(fast, path := tmp_path / "llama.trtcore")
    loaded, ids = trtcore.load(path), PADDED["input_ids"].to(DEVICE)
    assert isinstance(loaded, transformers.LlamaForCausalLM)
    assert loaded.generate(ids).tolist() == model.generate(ids, max_new_tokens=3).tolist()
    trtcore.save(loaded, path)
    same_logits(trtcore.load(path), model, PADDED, 8)
    with pytest.raises(trtcore.LoadError, match="Leave out into"):
        trtcore.load(path, into=model)
    with pytest.raises(trtcore.UnsupportedError, match="loaded"):
        loaded.save_pretrained(tmp_path)


@pytest.mark.gpu
def test_a_step_is_one_cuda_graph(llama, monkeypatch):
    same_tokens(*llama, PADDED, max_new_tokens=3)
    calls, attend = [], operators._by_kernel
    monkeypatch.setattr(operators, "_by_kernel", lambda *args: calls.append(args[0]) or attend(*args))
    same_tokens(*llama, PADDED, max_new_tokens=10)
    assert calls == ["attend", "attend"]  # the prompt's two layers


@pytest.mark.gpu
def test_a_gpu_without_triton(llama, monkeypatch):
    monkeypatch.setattr(operators, "_without_kernel", set())
    monkeypatch.setattr("trtcore._hybrid.generation.kernels.attend", None)
    with pytest.warns(UserWarning, match="Triton cannot run"):
        same_logits(*llama, text([[0, 1, 1], [1, 1, 1], [0, 0, 1]]), 9)


def test_verification_reaches_a_padded_text_at_a_batch_without_a_profile(monkeypatch):
    def attend(query, key, value, length, mask, *others):
        seen.add((len(query), query.shape[2], int(length), bool(mask[-1, ..., 0].any())))
        return original(query, key, value, length, mask, *others)

    seen, original = set(), operators.attend
    monkeypatch.setattr(
        operators, "attend", lambda *args: (attend if type(args[0]) is torch.Tensor else original)(*args)
    )
    trtcore.compile_generator(causal("gpt2", num_hidden_layers=1), max_length=16, max_batch=3)
    assert {(2, 1, 8, False), (2, 3, 8, False)} <= seen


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
