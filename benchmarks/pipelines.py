"""Times three whole jobs, as their users call them: in eager PyTorch, with torch.compile, and with accelerate.

The models have their full sizes and seeded weights. Stable Diffusion needs diffusers, and YOLO needs Ultralytics.
"""

import argparse
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import harness
import trtcore
from detector import seeded

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 30
# The modes of torch.compile that are timed.
MODES = {"torch.compile": "default", "torch.compile, CUDA graphs": "reduce-overhead"}
COLUMNS = ["eager", *MODES, "trtcore"]


@dataclasses.dataclass
class Job:
    """An object, the call that a user makes of it, and the modules that one would give to torch.compile.

    `figures` turns the call's result into a tensor that can be compared.
    """

    target: Any
    run: Callable[[], Any]
    heavy: Callable[[], Sequence[torch.nn.Module]]
    figures: Callable[[Any], torch.Tensor]
    repeats: int = harness.TIMED_CALLS
    # Whether torch.compile gets the whole object where it needs no CUDA graphs, graph breaks and all.
    compiles_whole: bool = False


def stable_diffusion() -> Job:
    """Stable Diffusion 1.5 in float16: one 512x512 picture from a prompt, with guidance."""
    import diffusers
    import transformers

    tokens = [chr(code) + end for code in range(ord("a"), ord("z") + 1) for end in ("", "</w>")]
    vocabulary = {token: at for at, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    text = transformers.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12, eos_token_id=2)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    with torch.device(DEVICE):
        modules = {
            "text_encoder": transformers.CLIPTextModel(text),
            "unet": diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
            "vae": diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks),
        }
    pipe = diffusers.StableDiffusionPipeline(
        **{name: each.half().eval() for name, each in modules.items()},
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77),
        scheduler=diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1, **betas),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)

    def run() -> Any:
        generator = torch.Generator().manual_seed(0)
        return pipe("a cat", height=512, width=512, num_inference_steps=STEPS, generator=generator).images[0]

    return Job(pipe, run, lambda: [pipe.unet, pipe.vae.decoder], lambda image: torch.tensor(np.array(image)), 5)


def yolo() -> Job:
    """YOLO11n in float32: `predict` on one 640x480 picture, with its preparation and non-maximum suppression."""
    os.environ["YOLO_OFFLINE"] = "true"
    import ultralytics

    model = ultralytics.YOLO("yolo11n.yaml")
    image = np.random.default_rng(0).integers(0, 255, (480, 640, 3), np.uint8)
    # Untrained features vanish unless the batch norms have real statistics.
    for norm in (each for each in model.model.eval().modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.train().momentum = 1.0
    model.model(pixels := torch.tensor(image).permute(2, 0, 1).flip(0)[None] / 255)
    scores = model.model.eval()(pixels)[0][0, 4:].amax(0)
    # About as many candidates pass as on a photograph.
    confidence = float(scores.topk(100).values[-1])

    def run() -> Any:
        return model.predict(image, conf=confidence, device=DEVICE, verbose=False)[0]

    return Job(model, run, lambda: [model.predictor.model.backend.model], lambda result: result.boxes.conf[:5])


def faster_rcnn() -> Job:
    """Faster R-CNN with MobileNetV3 in float32, on two pictures."""
    images = [torch.rand(3, 300, 400).to(DEVICE), torch.rand(3, 500, 400).to(DEVICE)]
    model = seeded("fasterrcnn_mobilenet_v3_large_320_fpn", images)
    heavy = [model.backbone, model.rpn.head, model.roi_heads.box_head, model.roi_heads.box_predictor]

    def run() -> Any:
        # Otherwise the CUDA graph of each module would overwrite the results of the one before.
        torch.compiler.cudagraph_mark_step_begin()
        return model(images)

    return Job(model, run, lambda: heavy, lambda found: found[0]["scores"][:5], compiles_whole=True)


JOBS = {"Stable Diffusion 1.5": stable_diffusion, "YOLO11n": yolo, "Faster R-CNN": faster_rcnn}


def prepare(row: str, column: str) -> Callable[[], harness.Figures]:
    torch.manual_seed(0)
    job = JOBS[row]()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = job.figures(job.run()).float()
    start, handle = time.perf_counter(), None
    if column == "trtcore":
        harness.make_trtcore_time_alone()
        handle = trtcore.accelerate(job.target, job.run)
    if column == "torch.compile" and job.compiles_whole:
        job.target.compile()
    elif column in MODES:
        for module in job.heavy():
            module.compile(mode=MODES[column])
    results = [job.figures(job.run()).float() for _ in range(3)]
    figures = {"error": harness.relative_error(results[-1], expected), "seconds": time.perf_counter() - start}

    def measure() -> harness.Figures:
        timed = figures | {"ms": harness.median_milliseconds(job.run, job.repeats, job.repeats // 5)}
        if handle is not None:
            print(handle.report, file=sys.stderr)
        return timed

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--peers", nargs="+", choices=COLUMNS, default=COLUMNS)
    harness.add_arguments(parser)
    arguments = parser.parse_args()
    table = harness.measure(prepare, arguments.jobs, arguments.peers, arguments), arguments.jobs, arguments.peers
    harness.print_table("Milliseconds for the whole job, median", *table, "ms", ".2f")
    harness.print_table(
        "Relative L2 error of the picture or the best scores, against eager without TF32", *table, "error", ".4f"
    )
    harness.print_table("Seconds to compile, beside the other entries", *table, "seconds", ".0f")


if __name__ == "__main__":
    main()
