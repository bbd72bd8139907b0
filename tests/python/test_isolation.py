"""Compiling leaves the model, other threads and the process as they were."""

import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn

import trtcore
from support import DEVICE, assert_close, on_device
from trtcore._frontends.pytorch.isolation import private_copy


class Spoiling(nn.Module):
    """Changes all that it can, and may then fail."""

    def __init__(self, fails):
        super().__init__()
        self.layer, self.norm = nn.Linear(2, 2), nn.BatchNorm1d(2).eval()
        self.log, self.fails = [], fails

    def forward(self, x):
        self.log.append(x)
        self.last = x * 2
        self.layer.weight.data.mul_(2)
        self.norm.running_mean += 1
        self.register_forward_hook(lambda *_: None)
        if self.fails:
            raise KeyError("as it should")
        return self.norm(self.layer(x))


def everything(model):
    tables = [(dict(vars(each)), dict(each._forward_hooks), dict(each._buffers)) for each in model.modules()]
    identities = [[[(key, id(value)) for key, value in table.items()] for table in each] for each in tables]
    return identities, [each.tolist() for each in model.state_dict().values()], len(model.log)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "closure"])
def test_the_model_is_as_it_was_whether_compiling_succeeds_or_fails(wrap, fails):
    model = Spoiling(fails).to(DEVICE)
    before = everything(model)
    if fails:
        with pytest.raises(trtcore.InputError, match=r"model itself fails.*as it should"):
            trtcore.compile(wrap(model), on_device(randn(3, 2)))
    else:
        trtcore.explain(wrap(model), on_device(randn(3, 2)))
    assert everything(model) == before


def test_a_function_that_calls_a_training_module_is_refused():
    norm = nn.BatchNorm1d(2)
    with pytest.raises(trtcore.InputError, match=r"\.eval\(\)"):
        trtcore.compile(lambda x: norm(x), randn(3, 2))
    assert norm.num_batches_tracked == 0


class Pausing(nn.Linear):
    """Lets another thread act in the middle of each call that trtcore makes."""

    def forward(self, x):
        (thread := threading.Thread(target=Pausing.other)).start()
        thread.join()
        return super().forward(x) + torch.rand_like(x)


def test_other_threads_keep_their_model_their_random_numbers_and_their_warnings(monkeypatch):
    model, seen = Pausing(2, 2), []

    def other():
        warnings.filterwarnings("ignore", message=f"filter {len(seen)}")
        with pytest.raises(UserWarning):
            warnings.warn("loud", stacklevel=1)
        seen.append((type(model.weight), int(torch.randint(1 << 60, ()))))

    monkeypatch.setattr(
        Pausing,
        "other",
        type("Hidden", (trtcore._frontends.pytorch.state.opaque.Opaque,), {"__call__": staticmethod(other)})(),
        False,
    )
    warnings.filterwarnings("error", message="loud")
    state = torch.get_rng_state()
    trtcore.compile(model, torch.ones(2))
    kinds, numbers = zip(*seen, strict=True)
    torch.set_rng_state(state)
    assert set(kinds) == {nn.Parameter} and list(numbers) == [int(torch.randint(1 << 60, ())) for _ in seen]
    patterns = {getattr(each[1], "pattern", None) for each in warnings.filters}
    assert {f"filter {index}" for index in range(len(seen))} <= patterns


def test_the_models_tensors_can_still_be_swapped():
    """`Module.to` and `load_state_dict` swap quantised weights, which fails if a weak reference to one is left."""
    model, new = nn.Linear(2, 2), nn.Parameter(torch.ones(2, 2))
    fast = trtcore.compile(model, randn(3, 2))
    torch.utils.swap_tensors(model.weight, new)
    assert model.weight.eq(1).all() and fast.report.engines


def test_a_model_that_cannot_be_copied_compiles():
    model, x = nn.Linear(2, 2), randn(2)
    model.lock = threading.Lock()
    assert_close(trtcore.compile(model, x)(on_device(x)), model(x))


def test_an_unforeseen_failure_has_a_name(monkeypatch):
    monkeypatch.setattr("trtcore._frontends.pytorch.recipe.cover", lambda *_: {}["missing"])
    with pytest.raises(trtcore.BuildError, match="failed while compiling: KeyError: 'missing'"):
        trtcore.compile(nn.Linear(2, 2), randn(2))


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (nn.LazyLinear(2), randn(2), "call it once"),
        (nn.Linear(2, 2), randn(2).double(), "model itself fails"),
        (nn.Embedding(3, 2), torch.tensor([3]), "model itself fails"),
    ],
)
def test_an_example_that_the_model_refuses_is_explained(model, example, message):
    with pytest.raises(trtcore.InputError, match=message):
        trtcore.compile(model.to(DEVICE), example.to(DEVICE))
    assert torch.ones(1, device=DEVICE).item() == 1


def test_a_model_that_was_made_under_inference_mode_is_compiled_whole():
    with torch.inference_mode():
        model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval(), randn(3, 2)
        fast = trtcore.compile(model, x, fallback=False)
        assert_close(fast(on_device(x)), model(x))


def test_a_moved_copy_takes_plain_tensors_along_and_keeps_views():
    model = nn.Linear(2, 2)
    model.rows = [model.weight.data[1]]
    moved = private_copy(model, parameters=True, move=(torch.device("cpu"), torch.device("meta")))
    assert isinstance(moved.weight, nn.Parameter) and moved.rows[0].is_meta and not model.weight.is_meta
    assert moved.rows[0].untyped_storage() is moved.weight.untyped_storage()


def test_dividing_a_function_does_not_repeat_other_threads_random_numbers():
    with ThreadPoolExecutor(1) as pool:
        compiling, seen = pool.submit(trtcore.compile, lambda x: x * 2 if x.sum() > 0 else x, on_device(randn(2))), []
        while not compiling.done():
            seen += [int(torch.randint(1 << 62, ())), random.random()]
            time.sleep(0.001)
    assert compiling.result().report.engines and len(seen) == len(set(seen))
