"""Whole jobs of real libraries, as their users write them, with small seeded or pretrained models."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from support import DEVICE

# A folder for the settings that Ultralytics would write to the home folder.
SETTINGS = tempfile.TemporaryDirectory()
TEXTS = ["The ferry leaves the harbour at dawn.", "Whisk three eggs with the sugar until they are pale.", "No."]


@dataclasses.dataclass
class Job:
    """`run` gives a tensor of results, and with `other` takes inputs of another size."""

    build: Callable
    run: Callable
    # The paths that must become engines.
    parts: set
    tolerance: float = 1e-3
    # The components that the pipeline does without.
    absent: dict = dataclasses.field(default_factory=dict)


def texts(other):
    return TEXTS[:2] if other else TEXTS


def sentence_model(kind, name):
    return getattr(pytest.importorskip("sentence_transformers"), kind)(name, device=str(DEVICE))


def classify(pipe, other=False):
    results = pipe(texts(not other)[: 1 + 2 * other], top_k=None, function_to_apply="none")
    return torch.tensor([[x["score"] for x in sorted(each, key=lambda x: x["label"])] for each in results])


def with_statistics(model, call):
    """Gives batch norms the statistics of a call, since the features of an untrained model would otherwise vanish."""
    for norm in (each for each in model.eval().modules() if isinstance(each, nn.BatchNorm2d)):
        norm.train().momentum = 1.0
    with torch.no_grad():
        call()
    return model.eval()


def yolo(head):
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    os.environ.setdefault("YOLO_CONFIG_DIR", SETTINGS.name)
    ultralytics = pytest.importorskip("ultralytics")
    layers = "[[-1, 1, Conv, [16, 3, 2]], [-1, 1, Conv, [16, 3, 2]], [-1, 1, C3k2, [16]], [-1, 1, Conv, [16, 3, 2]]]"
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        with open(path := os.path.join(folder, "tiny.yaml"), "w") as file:
            file.write(f"nc: 2\nbackbone: {layers}\nhead: [[[3], 1, {head}]]\n")
        model = ultralytics.YOLO(path, verbose=False)
    with_statistics(model.model, lambda: model.model(torch.rand(2, 3, 64, 64)))
    return model


def predict(model, other=False):
    image = np.random.default_rng(0).integers(0, 255, (64, 32 if other else 64, 3), np.uint8)
    (result,) = model.predict(image, imgsz=64, conf=1e-6, max_det=3, device=DEVICE, verbose=False)
    masks = [] if result.masks is None else [result.masks.data.float().mean((1, 2))[:, None]]
    return torch.cat([result.boxes.xyxyn, result.boxes.conf[:, None].log(), *masks], 1).cpu()


def detector(kind):
    from torchvision.models import detection
    from torchvision.models.detection.backbone_utils import mobilenet_backbone

    torch.manual_seed(0)
    backbone = mobilenet_backbone(backbone_name="mobilenet_v3_small", weights=None, fpn=True, norm_layer=nn.BatchNorm2d)
    anchors = detection.anchor_utils.AnchorGenerator(((16, 32),) * 3, ((1.0,),) * 3)
    sizes = {"min_size": 96, "max_size": 160, "rpn_post_nms_top_n_test": 12, "box_detections_per_img": 3}
    model = getattr(detection, kind)(backbone, 3, rpn_anchor_generator=anchors, box_score_thresh=0.0, **sizes)
    return with_statistics(model, lambda: model([torch.rand(3, 96, 96) for _ in range(4)])).to(DEVICE)


def detect(model, other=False):
    image = torch.rand(3, 96, 150 if other else 96, generator=torch.Generator().manual_seed(0))
    (found,) = model([image.to(DEVICE)])
    masks = [found["masks"].mean((2, 3))] if "masks" in found else []
    return torch.cat([found["boxes"] / 96, found["scores"][:, None], *masks], 1).cpu()


def tokenizer():
    letters = [chr(code) + end for code in range(ord("a"), ord("z") + 1) for end in ("", "</w>")]
    vocabulary = {token: at for at, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=8)


def clip(kind=transformers.CLIPTextModel):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "projection_dim": 8, "max_position_embeddings": 8}
    ids = {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    return kind(transformers.CLIPTextConfig(num_hidden_layers=2, num_attention_heads=1, **sizes, **ids)).eval()


def diffusion(name):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = diffusers.AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=2, shift_factor=0.0, **blocks).eval()
    shared = {"vae": vae, "text_encoder": clip(), "tokenizer": tokenizer(), **JOBS[name].absent}

    def unet(**more):
        blocks = {
            "down_block_types": ("DownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "UpBlock2D"),
            "block_out_channels": (8, 8),
        }
        sizes = {"sample_size": 8, "layers_per_block": 1, "norm_num_groups": 2, "attention_head_dim": 2}
        scheduler = diffusers.DDIMScheduler(clip_sample=False, steps_offset=1, beta_end=0.005)
        return {"unet": diffusers.UNet2DConditionModel(**blocks, **sizes, **more).eval(), "scheduler": scheduler}

    if name == "stable_diffusion":
        parts = unet(cross_attention_dim=8)
        pipe = diffusers.StableDiffusionPipeline(**shared, **parts, requires_safety_checker=False)
    elif name == "sdxl":
        times = {"addition_time_embed_dim": 2, "projection_class_embeddings_input_dim": 20}
        parts = unet(cross_attention_dim=16, addition_embed_type="text_time", **times)
        second = clip(transformers.CLIPTextModelWithProjection)
        pipe = diffusers.StableDiffusionXLPipeline(**shared, **parts, text_encoder_2=second, tokenizer_2=tokenizer())
    else:
        t5 = transformers.T5Config(vocab_size=54, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
        sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 8, "in_channels": 16}
        layers = {"num_layers": 1, "num_single_layers": 1, "pooled_projection_dim": 8, "axes_dims_rope": (2, 2, 4)}
        pipe = diffusers.FluxPipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
            transformer=diffusers.FluxTransformer2DModel(**sizes, **layers).eval(),
            text_encoder_2=transformers.T5EncoderModel(t5).eval(),
            tokenizer_2=tokenizer(),
            **shared,
        )
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(DEVICE)


def paint(pipe, other=False):
    more = {"max_sequence_length": 8} if hasattr(pipe, "transformer") else {}
    sizes = {"height": 24 if other else 16, "width": 16, "num_inference_steps": 3}
    return pipe("a cat", generator=torch.Generator().manual_seed(0), output_type="pt", **sizes, **more).images.cpu()


def lora_for(pipe):
    """Returns a LoRA for the attention of the pipeline's denoiser, as a checkpoint would hold it."""
    name, generator = "unet" if hasattr(pipe, "unet") else "transformer", torch.Generator().manual_seed(0)
    return {
        f"{name}.{path}.lora_{letter}.weight": torch.randn(shape, generator=generator)
        for path, layer in getattr(pipe, name).named_modules()
        if path.endswith("to_v")
        for letter, shape in (("A", (2, layer.in_features)), ("B", (layer.out_features, 2)))
    }


# The libraries that a job needs besides torchvision and transformers.
LIBRARIES = {
    **dict.fromkeys(("sentences", "reranking"), "sentence_transformers"),
    **dict.fromkeys(("yolo_detection", "yolo_segmentation"), "ultralytics"),
    **dict.fromkeys(("stable_diffusion", "sdxl", "flux"), "diffusers"),
}
DETECTOR_PARTS = {"backbone", "rpn.head", "roi_heads.box_head", "roi_heads.box_predictor"}
DIFFUSION_PARTS = {"text_encoder", "vae.decoder"}
JOBS = {
    "sentences": Job(
        functools.partial(sentence_model, "SentenceTransformer", "sentence-transformers/all-MiniLM-L6-v2"),
        lambda model, other=False: torch.from_numpy(model.encode(texts(other))),
        set(),
    ),
    "reranking": Job(
        functools.partial(sentence_model, "CrossEncoder", "cross-encoder/ms-marco-MiniLM-L6-v2"),
        lambda model, other=False: torch.from_numpy(model.predict([("When is the boat?", x) for x in texts(other)])),
        set(),
    ),
    "text_classification": Job(
        lambda: transformers.pipeline(
            "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", device=DEVICE
        ),
        classify,
        {"model"},
    ),
    "yolo_detection": Job(functools.partial(yolo, "Detect, [nc]"), predict, {"predictor.model.backend.model"}),
    "yolo_segmentation": Job(
        functools.partial(yolo, "Segment, [nc, 8, 16]"), predict, {"predictor.model.backend.model"}, 1e-2
    ),
    "faster_rcnn": Job(functools.partial(detector, "FasterRCNN"), detect, DETECTOR_PARTS),
    "mask_rcnn": Job(functools.partial(detector, "MaskRCNN"), detect, {*DETECTOR_PARTS, "roi_heads.mask_head"}),
    "stable_diffusion": Job(
        functools.partial(diffusion, "stable_diffusion"),
        paint,
        {*DIFFUSION_PARTS, "unet"},
        absent={"safety_checker": None, "feature_extractor": None},
    ),
    "sdxl": Job(functools.partial(diffusion, "sdxl"), paint, {*DIFFUSION_PARTS, "unet", "text_encoder_2"}),
    "flux": Job(functools.partial(diffusion, "flux"), paint, {*DIFFUSION_PARTS, "transformer", "text_encoder_2"}),
}
