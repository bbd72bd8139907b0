"""torchvision's detectors, none of which exports whole."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign, batched_nms, nms

import trtcore
from support import DEVICE, on_device, relative_error
from trtcore._compiler import timing


def small_detector(kind):
    backbone = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1))
    backbone.out_channels = 32
    sizes = {"num_classes": 3, "min_size": 64, "max_size": 128}
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    if kind == "SSD":
        backbone.out_channels = [32]
        return detection.ssd.SSD(backbone, DefaultBoxGenerator([[2]]), (64, 64), 3)
    if kind != "MaskRCNN":
        return getattr(detection, kind)(backbone, anchor_generator=anchors, score_thresh=0.0, **sizes)
    return detection.MaskRCNN(
        backbone,
        rpn_anchor_generator=anchors,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_head=TwoMLPHead(32 * 9, 16),
        box_predictor=FastRCNNPredictor(16, 3),
        mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
        mask_head=MaskRCNNHeads(32, (8,), 1),
        mask_predictor=MaskRCNNPredictor(8, 8, 3),
        **sizes | {"num_classes": None},
    )


def flops_in_torch(model, images):
    with FlopCounterMode(display=False) as counter:
        model(images)
    return counter.get_total_flops()


def pictures(*sizes):
    return [torch.rand(3, *size, device=DEVICE) for size in sizes]


def assert_same_detections(got, want):
    """Untrained scores are nearly tied, so their order and a few of the boxes depend on the last bit."""
    for actual, expected in zip(got, want, strict=True):
        assert actual.keys() == expected.keys() and len(expected["boxes"]) > 0
        distances = (expected["boxes"][:, None] - actual["boxes"]).abs().amax(2)
        distances += (expected["scores"][:, None] - actual["scores"]).abs() * 100
        distances += expected["labels"][:, None] != actual["labels"]
        assert (distances.amin(1) < 0.1).float().mean() >= 0.7


@torch.no_grad()
@pytest.mark.parametrize("kind", ["RetinaNet", "FCOS", "SSD", "MaskRCNN"])
def test_each_family_at_several_image_sizes(kind):
    model, images = small_detector(kind).to(DEVICE).eval(), pictures((60, 80), (90, 70))
    fast = trtcore.compile(model, (images,), cache=False)
    assert flops_in_torch(fast, images) <= 0.1 * flops_in_torch(model, images)
    other = pictures((50, 100))
    for call in (images, other, other):
        assert_same_detections(fast(call), model(call))
    assert flops_in_torch(fast, other) <= 0.1 * flops_in_torch(model, other)


@torch.no_grad()
def test_faster_rcnn(monkeypatch):
    # Operators that are placed outside TensorRT would count as the model's own.
    monkeypatch.setattr(timing, "timed_gpu", lambda builder: None)
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, box_score_thresh=0.012)
    model, images = model.to(DEVICE).eval(), pictures((300, 400), (500, 400))
    # With the statistics of these images, the untrained features do not vanish.
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.train().momentum = 1.0
    model(images)

    fast = trtcore.compile(model.eval(), (images,), cache=False)
    parts = ["backbone", "rpn.head", "roi_heads.box_head", "roi_heads.box_predictor"]
    assert {*parts} <= {each.module for each in fast.report.engines}
    assert {"", "rpn", "roi_heads"} <= {each.module for each in fast.report.fallbacks}
    assert flops_in_torch(fast, images) <= 0.1 * flops_in_torch(model, images)
    for got, want in zip(fast(images), model(images), strict=True):
        assert relative_error(got["scores"][:5], want["scores"][:5]) < 0.02


class Finder(nn.Module):
    """A detector in small, whose Python branches on how many boxes there are."""

    def __init__(self):
        super().__init__()
        self.shift, self.head = nn.Linear(4, 4), nn.Linear(4, 2)
        self.threshold, self.most, self.steps = 0.5, None, [10]
        self.sizes = ((1, 2),) * 2

    def suppress(self, boxes, scores):
        return batched_nms(boxes, scores, torch.zeros_like(scores), 0.5)

    def forward(self, boxes, scores):
        self.most, self.steps = self.most or 6, list(self.steps)
        boxes = boxes + self.shift(boxes).tanh() / self.steps[0]
        (likely,) = torch.where(scores > self.threshold)
        kept = boxes[likely][self.suppress(boxes[likely], scores[likely])[: self.most]]
        return kept, self.head(kept) + torch.ones(len(kept), 1, device=boxes.device)


class ExportableFinder(Finder):
    def forward(self, boxes, scores):
        (likely,) = torch.where(scores > self.threshold)
        return self.head(boxes[likely][nms(boxes[likely], scores[likely], 0.5)[:6]])


def candidates(likely, total=24):
    """Pairs of equal boxes, of which the first `likely` have high scores."""
    corners = torch.arange(total).div(2, rounding_mode="floor")[:, None] * 3.0
    return corners + torch.tensor([0, 0, 2, 2]), torch.linspace(0.4, 0.1, total) + (torch.arange(total) < likely) / 2


def assert_finds_the_same(fast, model, *inputs):
    torch.testing.assert_close(fast(*on_device(inputs)), model(*inputs), rtol=0.01, atol=0.05, check_device=False)


@torch.no_grad()
def test_suppression_may_keep_any_number_of_boxes_for_the_engine_after_it():
    fast = trtcore.compile(model := ExportableFinder().eval(), candidates(8), cache=False)
    assert any(each.module == "head" for each in fast.report.operations)
    for likely in (0, 1, 2, 3, 24):
        assert_finds_the_same(fast, model, *candidates(likely))


@pytest.fixture
def takes_shortcut(shortcut_answers):
    """Gives a function that compares one call and says whether a shortcut answered."""

    def compare(fast, model, *sizes):
        shortcut_answers.clear()
        assert_finds_the_same(fast, model, *candidates(*sizes))
        return any(shortcut_answers)

    return compare


@torch.no_grad()
def test_a_model_that_branches_on_counts_is_one_program_while_they_are_ordinary(takes_shortcut):
    fast = trtcore.compile(model := Finder().eval(), candidates(8), cache=False)
    is_short = functools.partial(takes_shortcut, fast, model)
    assert {"", "shift", "head"} == {each.module for each in fast.report.engines}
    # The first call fills the model's cache.
    assert not is_short(8) and all(map(is_short, (8, 1, 24)))
    assert not is_short(0) and not is_short(5, 10) and is_short(3)
    assert not any(map(is_short, (0, 0, 3))) and is_short(3)
    fast.threshold = model.threshold = 0.8
    assert not is_short(24)
    fast.threshold = model.threshold = 0.5
    assert is_short(24)
    model.head.bias.add_(1)
    fast.load_state_dict(model.state_dict())
    assert not is_short(24) and is_short(24)


@torch.no_grad()
def test_an_accelerated_models_shortcut_follows_its_weights_and_is_saved(takes_shortcut, tmp_path):
    model = Finder().eval()
    own, inputs = copy.deepcopy(model).to(DEVICE), on_device(candidates(8))
    handle = trtcore.accelerate(own, lambda: own(*inputs), cache=False)
    assert takes_shortcut(own, model, 5) and (handle.report.engine_calls, handle.report.missed_calls) == (1, 0)
    for each in (model, own):
        each.head.bias.data.add_(1)
    # The part inside is the first to notice the change.
    own.head(torch.ones(2, 4, device=DEVICE))
    assert not takes_shortcut(own, model, 5)
    handle.update()
    assert takes_shortcut(own, model, 5)
    with torch.enable_grad():
        assert own(*inputs)[1].requires_grad

    trtcore.save(handle, tmp_path / "finder.trtcore")
    handle.restore()
    assert not takes_shortcut(own, model, 5)
    trtcore.load(tmp_path / "finder.trtcore", into=own)
    assert takes_shortcut(own, model, 5)
