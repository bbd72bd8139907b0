"""Generators of models whose user has changed the layers that stay in PyTorch."""

import pytest
import torch

import trtcore
from generation_support import ONE_LAYER, PADDED, causal, llava, pictured, reloaded, same_logits
from support import DEVICE


def compiled(model):
    return trtcore.compile_generator(model, max_length=16, max_batch=2, verify=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(lambda module, args, y: y + 1),
        lambda layer: layer.act.register_forward_pre_hook(lambda module, args: args[0] + 1),
        lambda layer: setattr(layer.act, "forward", torch.tanh),
        lambda layer: setattr(layer, "act", torch.nn.Tanh()),
    ],
)
def test_saving_never_drops_code(change, tmp_path):
    change((model := llava()).model.multi_modal_projector)
    same_logits(fast := compiled(model), model, pictured(), 3)
    with pytest.raises(trtcore.UnsupportedError, match=r"multi_modal_projector.* runs in PyTorch"):
        reloaded(fast, tmp_path)


def test_changed_attributes_and_hooks_in_engines_are_saved(tmp_path):
    model = llava()
    model.model.vision_tower.pre_layrnorm.eps = 1.0
    model.lm_head.register_forward_hook(lambda module, args, y: 2 * y)
    model.enable_input_require_grads()
    same_logits(reloaded(compiled(model), tmp_path), model, pictured(), 3)


class Steering:
    def hook(self, module, args, y):
        return y + self.model.model.norm.weight


def test_old_and_new_weights_are_never_mixed():
    steering = Steering()
    steering.model = model = causal("llama", **ONE_LAYER).to(DEVICE)
    model.model.embed_tokens.register_forward_hook(steering.hook)
    same_logits(fast := compiled(model), model, PADDED, 3)
    with pytest.raises(trtcore.UnsupportedError, match="would not take effect"):
        fast.update_weights(model.state_dict())
    model.model.norm.weight.data += 1
    with pytest.raises(trtcore.UnsupportedError, match="has changed"):
        same_logits(fast, model, PADDED, 3)


def test_a_front_cannot_read_the_weights_of_engines():
    model = causal("llama", **ONE_LAYER)
    model.model.embed_tokens.register_forward_hook(lambda _, args, y: y @ model.model.layers[0].self_attn.o_proj.weight)
    with pytest.raises(trtcore.UnsupportedError, match="only the engines have"):
        same_logits(compiled(model), model, PADDED, 3)
