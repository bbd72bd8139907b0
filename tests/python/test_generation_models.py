"""Each kind of model that a generator takes, against the model's own `generate`."""

import copy
import functools
import lzma
import wave
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import trtcore
from generation_support import (
    GROUPED,
    ONE_LAYER,
    PADDED,
    VISION,
    causal,
    llava,
    pictured,
    reloaded,
    rope,
    same_logits,
    same_tokens,
    seeing,
    t5,
    text,
    whisper,
)
from support import DEVICE
from trtcore._hybrid.generation import survey
from trtcore._hybrid.generation.trial import tried_layout

LONG_ROPE = rope("longrope", short_factor=[1.0] * 4, long_factor=[3.0] * 4, original_max_position_embeddings=8)
CHUNKED = {"attention_chunk_size": 4, "floor_scale": 3, "no_rope_layers": [1, 0], "head_dim": 8, "moe_layers": []}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
WINDOW = {"sliding_window": 3, "head_dim": 8}
PADDINGS = [[0, 0, 1, 1, 1, 1], [1, 0, 0, 1, 1, 1], [1, 1, 1, 1, 0, 0]]
COMPILED = {
    "gemma2": WINDOW | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "phi3": LONG_ROPE | {"original_max_position_embeddings": 8, "max_position_embeddings": 32},
    "llama": rope("dynamic", factor=2.0) | {"max_position_embeddings": 8},
    "gpt_oss": WINDOW | EXPERTS,
    # This one keeps its own attention, since it adds distances to the scores.
    "bloom": {},
}


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(survey, "_SHORTEST_PIECE", 5)
    monkeypatch.setattr(survey, "_PIECE_ROWS", 5)


@pytest.mark.parametrize("kind", COMPILED)
def test_windows_positions_and_experts(kind, short_pieces):
    model = causal(kind, **ONE_LAYER | COMPILED[kind])
    before = {name: each.clone() for name, each in model.named_buffers()}
    fast = trtcore.compile_generator(model, max_length=20, max_batch=3)
    torch.testing.assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)
    same_logits(fast, model, text(PADDINGS), 14)
    same_logits(fast, model, text([[1] * 13]), 3)
    same_logits(fast, model, text([[0] * 3 + [1] * 10, [1] * 12 + [0]]), 4)
    if model.config._attn_implementation == "sdpa":
        same_logits(fast, model, text([[0, 0, 0]]), 3)
    else:
        with pytest.raises(trtcore.UnsupportedError, match="pad it on the left"):
            same_logits(fast, model, text([[0, 0, 0]]), 3)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mistral", GROUPED | WINDOW),
        ("gemma3_text", GROUPED | WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
        ("mixtral", GROUPED | EXPERTS | {"experts_implementation": "eager"}),
        ("llama4_text", GROUPED | CHUNKED | {"intermediate_size_mlp": 16}),
        ("qwen2", GROUPED),
        ("gpt_neox", {"intermediate_size": 48}),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 16}),
    ],
)
def test_the_steps_of_other_families_follow_the_length(kind, settings):
    with torch.no_grad():
        layout, _ = tried_layout(causal(kind, **settings), 20, 2)
    assert layout.attends_by_operator


@pytest.mark.parametrize(
    ("kind", "settings"), [("mamba", {}), ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"]})]
)
def test_another_kind_of_state_is_refused(kind, settings):
    with pytest.raises(
        trtcore.UnsupportedError, match=r"cannot generate through engines, since .* another kind of state"
    ):
        trtcore.compile_generator(causal(kind, **settings), max_length=12)


def test_embeddings_are_refused_if_the_model_also_looks_at_their_ids():
    sizes = {"vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 8, "laurel_rank": 4}
    layers = {
        "layer_types": ["full_attention"] * 2,
        "activation_sparsity_pattern": [0.0] * 2,
        "num_kv_shared_layers": 1,
    }
    model = causal("gemma3n_text", **GROUPED | WINDOW | sizes | layers)
    with torch.no_grad():
        # These start at zero, which would hide each layer's own embedding of the ids.
        for layer in model.model.layers:
            layer.altup.correct_output_scale.fill_(1)
        layout, _ = tried_layout(model, 12, 1)
    assert (len(layout.layers), layout.attends_by_operator, layout.takes_embeddings) == (1, True, False)


def test_a_step_that_branches_on_data_is_refused():
    model = causal("llama", **ONE_LAYER)
    model.model.norm.register_forward_hook(lambda module, args, result: result if result.sum() < 1e9 else -result)
    with pytest.raises(trtcore.UnsupportedError, match=r"cannot generate through engines, since torch\.export"):
        trtcore.compile_generator(model, max_length=8)


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda: causal("llama", **ONE_LAYER), "model.norm"),
        (t5, "encoder.final_layer_norm"),
        (t5, "decoder.final_layer_norm"),
    ],
)
def test_a_hook_that_knows_its_layer_by_identity_is_refused(make, path):
    layer = (model := make()).get_submodule(path)
    steering = {layer: 2.0}
    layer.register_forward_hook(lambda module, args, result: result + steering.get(module, 0.0))
    with pytest.raises(trtcore.UnsupportedError, match="by identity"):
        trtcore.compile_generator(model, max_length=8)


def test_so_is_one_that_does_so_only_in_long_texts():
    layer = (model := causal("llama", **ONE_LAYER)).model.norm
    steering = {layer: 2.0}
    layer.register_forward_hook(lambda module, args, y: y + steering.get(module, 0.0) * (y.shape[1] > 100))
    with pytest.raises(trtcore.UnsupportedError, match="through 'steering'"):
        trtcore.compile_generator(model, max_length=128)


def test_a_hook_that_names_its_model_is_compiled():
    model = causal("llama", **ONE_LAYER)
    model.model.norm.register_forward_hook(lambda module, args, result: result + model.config.initializer_range)
    same_logits(trtcore.compile_generator(model, max_length=8, max_batch=2), model, PADDED, 3)


def test_a_model_that_counts_its_window_from_the_last_slot_is_refused():
    model = causal("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=30)
    with pytest.raises(trtcore.UnsupportedError, match="smaller max_length"):
        trtcore.compile_generator(model, max_length=64)


def test_text_to_text(tmp_path):
    model, other = t5(), t5()
    fast = trtcore.compile_generator(model, max_length=12, max_batch=4)
    source = text([[1] * 15, [1] * 4 + [0] * 11])
    same_logits(fast, model, source, 11)
    same_logits(fast, model, text([[1]]) | {"decoder_input_ids": torch.tensor([[0, 7, 9]])}, 5)
    same_logits(fast, model, {"inputs_embeds": torch.randn(1, 3, 32)}, 3)
    same_tokens(fast, model, source, max_new_tokens=6, num_beams=2)
    with pytest.raises(trtcore.InputError, match="the token 50"):
        fast.generate(torch.tensor([[50]], device=DEVICE))
    with pytest.raises(trtcore.InputError, match="does not fit max_length"):
        fast.generate(torch.ones(1, 1025, dtype=torch.int64, device=DEVICE))
    fast.load_state_dict(other.state_dict())
    same_logits(fast, other, source, 4)
    same_logits(reloaded(fast, tmp_path), other, source, 4)


def test_an_encoder_that_does_not_export_runs_in_pytorch(tmp_path, monkeypatch):
    """BART's encoder does this in float16, where it looks for infinities."""
    model = t5()
    forward = (stack := type(model.encoder)).forward

    @functools.wraps(forward)
    def checking(self, *args, **keywords):
        result = forward(self, *args, **keywords)
        return result if self.is_decoder or result[0].isfinite().all() else None

    monkeypatch.setattr(stack, "forward", checking)
    with pytest.warns(UserWarning, match="the encoder runs in PyTorch"):
        fast = trtcore.compile_generator(model, max_length=8, verify=False)
    for each in (fast, reloaded(fast, tmp_path)):
        same_logits(each, model, text([[1] * 5]), 5)


@pytest.mark.gpu
def test_speech_to_text(tmp_path):
    model, sound = whisper(), {"input_features": torch.randn(2, 8, 20)}
    fast = trtcore.compile_generator(model, max_length=16, max_batch=4)
    same_logits(fast, model, sound, 12)
    same_logits(reloaded(fast, tmp_path), model, sound, 12)
    settings = {"max_new_tokens": 6, "num_beams": 2, "return_dict_in_generate": True}
    got, want = (each.generate(sound["input_features"].to(DEVICE), **settings) for each in (fast, model.to(DEVICE)))
    assert got.sequences.tolist() == want.sequences.tolist()


def test_a_picture_in_the_prompt_with_adapters_in_the_vision_tower_too(tmp_path):
    model = peft.get_peft_model(llava(), peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()
    fast = trtcore.compile_generator(model, max_length=16, max_batch=2)
    same_logits(fast, model, pictured(), 8)
    same_logits(fast, model, PADDED, 4)
    same_logits(reloaded(fast, tmp_path), model, pictured(), 8)


def test_the_tokens_of_a_picture_may_see_one_another(short_pieces):
    layers = WINDOW | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    model = seeing(
        "gemma3", text_config=ONE_LAYER | layers, vision_config=VISION, image_token_index=49, mm_tokens_per_image=4
    )
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    prompt = {name: each[1:] for name, each in pictured().items()}
    prompt["token_type_ids"] = (prompt["input_ids"] == 49).long()
    same_logits(trtcore.compile_generator(model, max_length=16, verify=False), model, prompt, 6)


def test_adapters():
    base = causal("llama", **ONE_LAYER)
    with pytest.raises(trtcore.UnsupportedError, match="within the model's layers"):
        tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        trtcore.compile_generator(peft.get_peft_model(copy.deepcopy(base), tuning).eval(), max_length=16)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model, other = (peft.get_peft_model(copy.deepcopy(base), lora).eval() for _ in range(2))
    fast, prompt = trtcore.compile_generator(model, max_length=16), text([[0, 1, 1, 1]])
    same_logits(fast, model, prompt, 8)
    fast.update_weights({name: each for name, each in other.state_dict().items() if "lora" in name})
    same_logits(fast, other, prompt, 8)


def test_flan_t5_answers():
    name = "google/flan-t5-small"
    model, tokenizer = (
        transformers.T5ForConditionalGeneration.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    prompt = tokenizer("Translate to German: My house is small.", return_tensors="pt")
    fast = trtcore.compile_generator(model, max_length=64, cache=False, verify=False)
    assert "Haus" in tokenizer.decode(fast.generate(**prompt.to(DEVICE), max_new_tokens=10)[0])
    same_logits(fast, model, prompt, 10)


def test_whisper_transcribes_speech_with_its_language_and_timestamps(tmp_path):
    name = "openai/whisper-tiny"
    model, processor = (
        transformers.WhisperForConditionalGeneration.from_pretrained(name),
        transformers.WhisperProcessor.from_pretrained(name),
    )
    with lzma.open(Path(__file__).parent / "speech" / "austen.wav.xz") as packed, wave.open(packed) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features.to(DEVICE)
    fast = reloaded(trtcore.compile_generator(model, max_length=32, cache=False, verify=False), tmp_path)
    settings = {"return_timestamps": True, "temperature": 0.0, "no_speech_threshold": 0.6, "logprob_threshold": -2.0}
    got, want = (each.generate(features, max_new_tokens=24, **settings) for each in (fast, model.to(DEVICE)))
    assert got.tolist() == want.tolist()
    assert "young man" in processor.decode(got[0])
    assert processor.decode(fast.detect_language(features)) == "<|en|>"
    with pytest.raises(trtcore.UnsupportedError, match="return_token_timestamps"):
        fast.generate(features, return_token_timestamps=True)
