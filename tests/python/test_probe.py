"""An engine that was built without a GPU, or rebuilt, is checked against its probe when TensorRT first loads it."""

import json
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn, randn

import trtcore
from support import DEVICE, TF32_BOUND, ranged, relative_error
from trtcore._base.cache import Cache
from trtcore._engines.layers import Replay
from trtcore._engines.network import Network, deserialize
from trtcore._engines.plan import Plan
from trtcore._runtime.drivers.interpreter import run_network
from trtcore._runtime.drivers.probes import checking
from trtcore._runtime.drivers.probes.making import make_trial

SAVED = Path(__file__).parent / "saved"


def unrun(model, inputs, **options):
    return trtcore.compile(model, inputs, executor="reference", **options)


def small():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 8))


def plan_in(module):
    return Plan.unpack(module._contents.programs[0].engines()[0][0])


def network_of(plan):
    return deserialize(bytes(plan.network), bytes(plan.weights))


class Engine:
    """A double for TensorRT. It runs a plan's network, and passes the first result through a fault."""

    def __init__(self, plan, fault=lambda y: y):
        self.network, self.fault, self.calls = network_of(plan), fault, []

    def __call__(self, call):
        self.calls.append(call)
        if isinstance(self.network, Network):
            first, *others = run_network(self.network, call.tensors())
        else:
            from trtcore._runtime.drivers.onnx_runtime import Session

            first, *others = Session(self.network).run(call.tensors())
        return [self.fault(first), *others]


def assert_checked(plan, source):
    """The plan passes with the network of `source` as its engine, in one trial, and fails with a wrong one."""
    checking.check(plan, Cache(None), sound := Engine(source))
    assert [each.optimum for each in sound.calls] == [*range(len(sound.network.inputs[0].optimal))]
    with pytest.raises(trtcore.AccuracyError, match="Compile the model again on this machine"):
        checking.check(plan, Cache(None), Engine(source, lambda y: y.flip(-1)))


def through_file(module, path, **options):
    trtcore.save(module, path / "m.trtcore", **options)
    return trtcore.load(path / "m.trtcore")


@pytest.mark.parametrize("way", ["portable", "engines", "pickle"])
def test_every_file_keeps_a_probe(way, tmp_path):
    fast = unrun(small(), ranged((1, 16), (4, 16), (9, 16)))
    loaded = (
        pickle.loads(pickle.dumps(fast))
        if way == "pickle"
        else through_file(fast, tmp_path, portable=way == "portable")
    )
    calls = [call for trial in plan_in(loaded).facts["probe"] for call in trial if call["optimum"] == 0]
    assert calls and len(json.dumps(calls)) < 4000
    assert_checked(plan_in(loaded), plan_in(fast))


@pytest.mark.parametrize("portable", [True, False])
def test_an_onnx_engine(portable, tmp_path):
    from onnx_support import model_of

    fast = unrun(model_of("(float[4, 40] x) => (float[4, 40] y) { y = MatMul (x, w) }", w=randn(40, 40).numpy()), None)
    assert_checked(plan_in(through_file(fast, tmp_path, portable=portable)), plan_in(fast))


@pytest.mark.parametrize("precision", [None, torch.half])
def test_an_engine_from_the_parser(precision):
    from onnx_support import model_of

    text = """(float[t, 2, 16, 4] x) => (float[t, 1, 2, 64] y) {
        near = Conv <pads = [1, 1, 1, 1]> (x, mix)  rows = Reshape (near, shape)
        y = GRU <hidden_size = 64> (rows, w, r)
    }"""
    shapes = {"mix": (2, 2, 3, 3), "w": (1, 192, 64), "r": (1, 192, 64)}
    model = model_of(text, shape=[-1, 2, 64], **{name: randn(shape).numpy() / 8 for name, shape in shapes.items()})
    plan = plan_in(unrun(model, None, dims={"t": (1, 4, 200)}, precision=precision))
    assert not isinstance(network_of(plan), Network)
    assert_checked(plan, plan)


@pytest.mark.parametrize("fault", [lambda y: y * 1.03, lambda y: y * torch.nan, lambda y: y[:1], torch.zeros_like])
def test_faults(fault):
    plan = plan_in(unrun(small(), randn(64, 16)))
    with pytest.raises(trtcore.AccuracyError, match="'output' differs"):
        checking.check(plan, Cache(None), Engine(plan, fault))


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (lambda x: x.log().cumsum(0), torch.rand(64)),
        (nn.Embedding(9, 8), torch.arange(8)),
        (lambda a, x: x * (6 // a), (torch.arange(1, 9), randn(8))),
        (lambda x: x.float().cumsum(0), torch.arange(64).byte()),
    ],
    ids=["domain", "tokens", "divisors", "bytes"],
)
def test_inputs_are_found_that_the_network_takes(model, inputs):
    plan = plan_in(unrun(model, inputs))
    assert_checked(plan, plan)


def test_each_optimum_is_tried():
    plan = plan_in(unrun(small(), ranged((1, 16), [(1, 16), (6, 16)], (9, 16))))
    with pytest.raises(trtcore.AccuracyError):
        checking.check(plan, Cache(None), Engine(plan, lambda y: -y if len(y) == 6 else y))


def test_rounding_in_a_sum_that_cancels_is_no_fault():
    plan = plan_in(unrun(lambda x: (x - x.mean(1, keepdim=True)).sum(1), randn(32, 100)))
    checking.check(plan, Cache(None), engine := Engine(plan, lambda y: y + 1e-5))
    assert len(engine.calls) == 2


def test_one_unlucky_trial_is_no_fault():
    plan = plan_in(unrun(small(), randn(4, 16)))
    engine = Engine(plan, lambda y: -y if len(engine.calls) < 3 else y)
    checking.check(plan, Cache(None), engine)
    assert len(engine.calls) == 3


def test_either_of_two_writes_may_win():
    plan = plan_in(unrun(lambda x, at: x.index_copy(0, at, x * 2), (randn(64, 4), torch.arange(64))))
    (call,) = make_trial(network_of(plan), 1)
    x, at = call.tensors()
    assert not call.objections(lambda call: [x.index_copy(0, at.flip(0), x.flip(0) * 2), torch.tensor(-1).int()])


def test_a_network_that_is_too_large_for_the_cpu_gets_no_trial():
    network = network_of(plan_in(unrun(small(), randn(4, 16))))
    assert make_trial(network, 0, 2000) and not make_trial(network, 0, 1000)


def test_without_verify_there_is_no_check(tmp_path):
    plan = plan_in(through_file(unrun(small(), randn(4, 16), verify=False), tmp_path))
    checking.check(plan, Cache(None), engine := Engine(plan, torch.neg))
    assert not engine.calls and "probe" not in plan.facts


@pytest.mark.filterwarnings("ignore:.*rebuilding")
@pytest.mark.parametrize("name", ["v1-rtx1.6.1-portable", "v1-rtx1.7.1-portable"])
def test_a_file_of_the_first_release_is_probed_against_its_network(name):
    plan = plan_in(trtcore.load(SAVED / f"{name}.trtcore"))
    assert_checked(plan, plan)


def test_a_file_does_not_depend_on_the_example(tmp_path):
    model, members = nn.Sequential(nn.Embedding(999, 16), small()), []
    for ids in torch.randint(999, (2, 4, 32)):
        trtcore.save(unrun(model, ids, cache=False), tmp_path / "m.trtcore")
        with zipfile.ZipFile(tmp_path / "m.trtcore") as archive:
            members.append([archive.read(name) for name in archive.namelist()])
    assert members[0] == members[1]


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.register_buffer("last", torch.zeros(4, 64))

    def forward(self, x):
        y = super().forward(x + self.last)
        self.last.copy_(x)
        return y


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_no_kind_of_file_holds_a_number_of_the_example(tmp_path):
    x, other = randn(2, 4, 64)
    fast = unrun(Remembering(), x, quantize="int8_weights", calibration=[other])
    trtcore.save(fast, tmp_path / "m.trtcore")
    torch.jit.save(torch.jit.script(fast), tmp_path / "m.ts")
    pairs = [pair.numpy().tobytes() for pair in torch.cat([x, other]).view(-1, 2)]
    for data in (pickle.dumps(fast), *(path.read_bytes() for path in tmp_path.glob("m.*"))):
        assert not any(pair in data for pair in pairs)


@pytest.fixture
def wrong_tanh(monkeypatch):
    right = Replay.activation
    monkeypatch.setattr(Replay, "activation", lambda self, x, function, **rest: right(self, x, function="RELU", **rest))


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [True, False])
def test_a_wrong_engine_is_refused_on_the_gpu(wrong_tanh, portable, tmp_path):
    loaded = through_file(unrun(small(), randn(4, 16), cache=False), tmp_path, portable=portable)
    for _ in range(2):
        with pytest.raises(trtcore.AccuracyError, match="fails its check"):
            loaded(randn(4, 16, device=DEVICE))


@pytest.mark.gpu
def test_an_engine_that_is_rebuilt_wrongly_is_refused(request):
    plan = plan_in(fast := trtcore.compile(small().to(DEVICE), randn(4, 16, device=DEVICE)))
    assert "check" not in plan.facts
    request.getfixturevalue("wrong_tanh")
    stale = plan.with_facts(builder="TensorRT 0.1").pack(Cache(None))
    signature = fast._contents.programs[0].signature.replace(lane="stale").text()
    with pytest.warns(match="rebuilding"), pytest.raises(RuntimeError, match="fails its check"):
        torch.ops.trtcore.execute(stale, signature, [randn(4, 16, device=DEVICE)], [])


@pytest.mark.gpu
def test_the_first_use_may_be_in_the_callers_capture(tmp_path):
    model, x = small(), randn(4, 16, device=DEVICE)
    loaded = through_file(unrun(model, x.cpu()), tmp_path)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = loaded(x)
    graph.replay()
    assert relative_error(result, model(x.cpu())) < TF32_BOUND
