"""`accelerate` on the pipelines of real libraries, each of which is then loaded in a new process.

The file runs as a program for both halves, since Ultralytics patches PyTorch and Pillow for the whole process.
"""

import copy
import importlib.util
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import trtcore
from accelerating import accelerated, calls_of, in_engines, no_capture
from library_jobs import JOBS, LIBRARIES, lora_for
from support import relative_error
from trtcore._hybrid.accelerate import compiling

pytestmark = [pytest.mark.usefixtures("untimed_inference"), pytest.mark.filterwarnings("ignore:trtcore. calls of")]
QUICK = ("yolo_detection",)


def assert_same(job, got, want):
    assert got.shape == want.shape and want.numel() > 0 and relative_error(got, want) < job.tolerance


def all_in_engines(handle, job, target, expected, **changes):
    served, missed = calls_of(handle, lambda: assert_same(job, job.run(target, **changes), expected))
    assert served > 0 and missed == 0, str(handle.report)


def accelerate_and_save(name, folder):
    job = JOBS[name]
    target, twin = job.build(), job.build()
    expected = job.run(twin)
    handle = accelerated(target, lambda: job.run(target))
    assert set(in_engines(handle)) >= job.parts and handle.report.work_share > 0.9, str(handle.report)
    all_in_engines(handle, job, target, expected)
    trtcore.save(handle, folder / "engines.trtcore")
    np.save(folder / "expected.npy", expected.numpy())

    with no_capture():
        assert_same(job, job.run(target, other=True), job.run(twin, other=True))
    all_in_engines(handle.update(), job, target, job.run(twin, other=True), other=True)
    all_in_engines(handle, job, target, expected)


def reload(name, folder):
    job, target = JOBS[name], JOBS[name].build()
    warnings.filterwarnings("error", "trtcore: (?!there is no GPU)")
    with no_capture():
        handle = trtcore.load(folder / "engines.trtcore", into=target, cache=False)
        all_in_engines(handle, job, target, torch.from_numpy(np.load(folder / "expected.npy")))


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in JOBS])
def test_one_line_gives_the_same_results_and_reloads(name, tmp_path):
    if not importlib.util.find_spec(library := LIBRARIES.get(name, "torchvision")):
        pytest.skip(f"there is no {library}")
    for half in (accelerate_and_save, reload):
        subprocess.run([sys.executable, __file__, half.__name__, name, tmp_path], check=True)


@pytest.mark.parametrize(
    "name", ["stable_diffusion", *(pytest.param(x, marks=pytest.mark.slow) for x in ("sdxl", "flux"))]
)
def test_a_diffusion_pipeline_follows_its_scheduler_and_its_lora(name, tmp_path):
    diffusers = pytest.importorskip("diffusers")

    job = JOBS[name]
    pipe, twin = job.build(), job.build()
    handle, results = accelerated(pipe, lambda: job.run(pipe)), [job.run(twin)]

    def follows(change, updating=False, capturing=True):
        change(pipe), change(twin)
        results.append(expected := job.run(twin))
        assert relative_error(expected, results[-2]) > 5 * job.tolerance
        with no_capture():
            assert_same(job, job.run(pipe), expected)
        if updating:
            with no_capture(not capturing):
                all_in_engines(handle.update(), job, pipe, expected)

    pipe.save_pretrained(tmp_path)
    all_in_engines(handle, job, pipe, results[0])
    assert_same(job, job.run(type(pipe).from_pretrained(tmp_path, **job.absent).to(pipe.device)), results[0])

    def fuse(each):
        each.load_lora_weights(copy.deepcopy(lora), adapter_name="fused")
        each.fuse_lora()
        each.unload_lora_weights()

    def swap_scheduler(each):
        kind = diffusers.FlowMatchEulerDiscreteScheduler if name == "flux" else diffusers.EulerDiscreteScheduler
        each.scheduler = kind.from_config(each.scheduler.config, **({"shift": 3.0} if name == "flux" else {}))

    lora = lora_for(twin)
    follows(fuse, updating=True, capturing=False)
    follows(swap_scheduler, updating=True)
    follows(lambda each: each.load_lora_weights(copy.deepcopy(lora), adapter_name="style"), updating=True)
    follows(lambda each: each.set_adapters("style", 0.25))
    follows(lambda each: each.unload_lora_weights())


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad(), mock.patch.object(compiling, "milliseconds", return_value=(0.0, 0.0)):
        globals()[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))
