"""Work on weights alone, which is done while compiling."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from support import agree


class Queries(nn.Module):
    """Learned queries attend to each other before they meet the input, as in DETR's decoder."""

    def __init__(self):
        super().__init__()
        self.queries = nn.Parameter(randn(1, 2, 5, 8))
        self.mix = nn.Linear(8, 8)

    def forward(self, x):
        mixed = self.mix(self.queries)
        return self.mix(F.scaled_dot_product_attention(mixed, mixed, self.queries)) + x


def test_attention_among_weights():
    fast = agree(Queries(), randn(8))
    assert [each.operators for each in fast.report.engines] == [1]


def test_detr_with_a_pixel_mask_is_one_engine():
    transformers = pytest.importorskip("transformers")
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=16, num_queries=3, **sizes)
    model = transformers.DetrForObjectDetection(config).eval()
    mask = (torch.arange(32) < 20).long().expand(1, 32, 32).clone()
    fast = agree(lambda image, mask: model(image, mask).pred_boxes, randn(1, 3, 32, 32), mask)
    assert len(fast.report.engines) == 1
