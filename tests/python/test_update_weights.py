import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn

import trtcore
from support import DEVICE, assert_close, compile_unchecked, on_device, ranged, relative_error


class Model(nn.Module):
    """Its batch norm is folded, one weight is tied, one is computed and one is never read."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(4, 8, 1), nn.BatchNorm1d(8)
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.second.weight = self.first.weight
        self.gain = nn.Parameter(torch.rand(6))
        self.unused = nn.Linear(2, 2)
        self.norm(torch.randn(3, 8, 6) * 2 + 1)
        self.eval()

    def forward(self, x):
        return self.second(self.first(self.norm(self.convolution(x))).relu()) * self.gain.exp()


X = torch.randn(2, 4, 6)


def same(fast, model, x=X):
    assert_close(fast(on_device(x)), model(x).detach())


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [X, ranged((1, 4, 6), (2, 4, 6), (5, 4, 6))], ids=["static", "dynamic"])
def test_later_updates_refit(spec, caplog, recwarn, tmp_path):
    def make():
        model = nn.TransformerEncoderLayer(6, 2, 16, batch_first=True).eval()
        nn.init.normal_(model.norm1.weight)
        return model

    caplog.set_level("INFO", "trtcore")
    fast = trtcore.compile(make(), spec)
    for refits in range(3):
        same(fast.update_weights((model := make()).state_dict(), refit=refits == 0), model)
        if any("CUDA error 222" in str(each.message) for each in recwarn):
            pytest.skip("the GPU's driver is too old for the kernels with which this TensorRT refits")
        assert caplog.text.count("Refitted") == refits, caplog.text
    trtcore.save(fast, tmp_path / "refitted.trtcore")
    same(trtcore.load(tmp_path / "refitted.trtcore"), model)


@pytest.fixture
def compiled(monkeypatch):
    model = Model()
    fast = trtcore.compile(model, X)
    monkeypatch.delattr(torch.export, "export")
    return fast, model


def test_a_whole_checkpoint(compiled):
    fast, model = compiled
    before, other = copy.deepcopy(model), Model()
    fast.update_weights(other.state_dict())
    same(fast, other)
    assert_close(dict(model.state_dict()), dict(before.state_dict()))


@pytest.mark.parametrize("key", ["norm.running_var", "convolution.weight", "first.weight", "second.weight", "gain"])
def test_one_key(compiled, key):
    fast, model = compiled
    change = {key: torch.rand_like(model.state_dict()[key]) + 0.1}
    model.load_state_dict(change, strict=False)
    fast.update_weights({key: change[key].double()})
    same(fast, model)


def test_updates_add_up_and_the_models_own_changes_do_not_count(compiled):
    fast, model = compiled
    expected = copy.deepcopy(model)
    model.convolution.weight.data.zero_()
    for key in ("gain", "first.bias"):
        change = {key: torch.randn(6)}
        expected.load_state_dict(change, strict=False)
        fast.update_weights(change)
        change[key].zero_()
    same(fast, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gian": torch.ones(6)}, "no weight 'gian'. Did you mean 'gain'"),
        ({"first.lora_A.weight": torch.ones(6)}, "Merge a LoRA"),
        ({"gain": torch.ones(5)}, r"\(6,\) in the model, not \(5,\)"),
        ({"gain": [1.0] * 6}, "must be a tensor"),
        ({"gain": torch.ones(6, dtype=torch.long)}, "torch.int64"),
        ({"unused.bias": torch.ones(2)}, "'unused.bias' cannot take effect"),
        ({"first.weight": torch.ones(6, 6), "second.weight": torch.zeros(6, 6)}, "are tied"),
    ],
)
def test_an_error_leaves_the_module_as_it_was(compiled, change, message):
    fast, model = compiled
    with pytest.raises(trtcore.InputError, match=message):
        fast.update_weights({"first.bias": torch.ones(6)} | change)
    same(fast, model)
    same(fast.update_weights({}), model)


class Viewing(nn.Linear):
    """A layer that reads its weight through a view, which is no parameter."""

    def __init__(self, branches):
        super().__init__(3, 3)
        self.transposed, self.branches = self.weight.data.t(), branches

    def forward(self, x):
        return x if self.branches and x.sum() > 1e9 else x @ self.transposed


@pytest.mark.filterwarnings("ignore:trtcore. no part")
@pytest.mark.parametrize("branches", [False, True], ids=["whole", "parts"])
def test_a_view_of_a_weight_gets_them(branches):
    model, other, x = Viewing(branches), Viewing(branches), torch.randn(2, 3)
    fast, before = trtcore.compile(model, x), model(x)
    fast.load_state_dict(other.state_dict())
    assert_close([fast(on_device(x)), model(x)], [other(x), before])


def test_every_engine_fallback_and_path_gets_them():
    class Paths(Model):
        def forward(self, x):
            return super().forward(x) if x.shape[0] > 2 else -super().forward(x)

    fast, other = trtcore.compile(Paths(), ranged((1, 4, 6), (2, 4, 6), (5, 4, 6)), run_in_torch="first"), Paths()
    fast.update_weights(other.state_dict())
    for batch in (1, 2, 5):
        same(fast, other, torch.randn(batch, 4, 6))


def test_sizes_that_are_captured_later_get_them():
    class Unrolled(nn.Linear):
        def forward(self, x):
            return sum(super(Unrolled, self).forward(row) for row in x)

    fast, other = trtcore.compile(Unrolled(2, 2), ranged((1, 2), (2, 2), (20, 2)), verify=False), Unrolled(2, 2)
    fast(torch.ones(19, 2, device=DEVICE))
    fast.update_weights(other.state_dict())
    for rows in (2, 19, 20):
        same(fast, other, torch.randn(rows, 2))


def test_state_goes_on_unless_it_is_given():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            return super().forward(x) + self.calls.add_(1)

    model, x = Counting(), torch.randn(2)
    fast = trtcore.compile(model, x)
    for change in ({}, {"bias": torch.ones(2)}, {"calls": torch.tensor(40.0)}, {"bias": torch.zeros(2)}):
        model.load_state_dict(change, strict=False)
        same(fast.update_weights(change), model, x)


def test_new_weights_are_calibrated_again():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), torch.randn(4, 8)
    fast = trtcore.compile(model, x, precision=torch.float16, verify=False)
    model[0].weight.data *= 1e5
    fast.update_weights(model.state_dict())
    assert relative_error(fast(on_device(x)), model(x)) < 3e-3
    assert fast.report.pins


def test_copies_and_files_have_their_own(compiled, tmp_path):
    fast, model = compiled
    clone, other = copy.deepcopy(fast), Model()
    clone.update_weights(other.state_dict())
    trtcore.save(clone, tmp_path / "m.trtcore")
    same(fast, model)
    for restored in (trtcore.load(tmp_path / "m.trtcore"), pickle.loads(pickle.dumps(clone))):
        same(restored, other)
        with pytest.raises(trtcore.UnsupportedError, match="loaded, unpickled"):
            restored.update_weights(model.state_dict())


def test_callers_see_the_old_weights_or_the_new():
    models = [Model(), Model()]
    fast = trtcore.compile(models[0], X, run_in_torch="first")
    wanted, seen, done = [model(X).detach() for model in models], [], threading.Event()

    def call():
        while not done.wait(0.002):
            got = fast(on_device(X))
            seen.append(next((index for index, want in enumerate(wanted) if relative_error(got, want) < 1e-4), None))

    threads = [threading.Thread(target=call) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for index in (1, 0, 1, 0):
            fast.update_weights(models[index].state_dict())
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert set(seen) == {0, 1}


def test_the_module_does_not_keep_the_model_alive():
    model = Model()
    fast, memory = trtcore.compile(model, X), weakref.ref(model.gain.untyped_storage())
    del model
    gc.collect()
    assert memory() is None
    assert fast(on_device(X)).shape == (2, 8, 6)


def test_where_tensorrt_cannot_refit_the_engine_is_built_again():
    fast, model = trtcore.compile(Model(), X, executor="reference"), Model()
    same(fast.update_weights(model.state_dict(), refit=True), model)


@torch.no_grad()
def test_the_copy_of_the_weights_lies_in_the_plan_and_is_never_written():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).eval(), torch.randn(2, 8)
    model[1].load_state_dict(model[0].state_dict())
    fast = compile_unchecked(model, x)
    twin, ((plan, _),) = copy.deepcopy(fast), fast._contents.programs[0].engines()
    assert all(
        0 < each.data_ptr() - plan.data_ptr() < len(plan) for each in fast._contents.rebuilder.weights.tensors.values()
    )
    before, expected = plan.clone(), model(x)

    # Equal weights have not become tied ones.
    fast.update_weights({"1.weight": model[1].weight.mul_(2)})
    assert torch.equal(plan, before)
    assert_close((fast(x.to(DEVICE)), twin(x.to(DEVICE))), (model(x), expected))
