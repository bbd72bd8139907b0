"""A pipeline or a model of Hugging Face that holds a compiled module is saved whole, or not at all."""

import pytest
import torch
import transformers

import trtcore


def test_diffusers_does_not_leave_out_a_compiled_component(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    fast = trtcore.compile(torch.nn.Linear(2, 2), torch.ones(2))
    pipe = diffusers.DDPMPipeline(unet=fast, scheduler=diffusers.DDPMScheduler())
    with pytest.raises(trtcore.UnsupportedError, match="Put the original model back"):
        pipe.save_pretrained(tmp_path)
    assert not (tmp_path / "model_index.json").exists()
    assert "CompiledModule" in f"{fast} {pipe}"


def test_a_compiled_model_of_transformers_keeps_off_its_checkpoint(tmp_path):
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=9)
    fast = trtcore.compile(transformers.BertModel(config).eval(), torch.tensor([[1, 2]]), verify=False)
    with pytest.raises(trtcore.UnsupportedError, match=r"trtcore\.save"):
        fast.save_pretrained(tmp_path / "checkpoint")
    assert not (tmp_path / "checkpoint").exists()


def test_a_model_is_saved_with_the_weights_of_its_compiled_submodule(tmp_path):
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=9)
    model, folder = transformers.BertModel(config).eval(), tmp_path / "checkpoint"
    expected = model.state_dict()
    model.pooler = trtcore.compile(model.pooler, torch.ones(1, 2, 8))
    model.save_pretrained(folder, max_shard_size="50KB")

    # A loaded module has no weights to give.
    trtcore.save(model.pooler, tmp_path / "pooler.trtcore")
    model.pooler = trtcore.load(tmp_path / "pooler.trtcore")
    with pytest.raises(trtcore.UnsupportedError):
        model.save_pretrained(folder)
    torch.testing.assert_close(transformers.BertModel.from_pretrained(folder).state_dict(), expected)
