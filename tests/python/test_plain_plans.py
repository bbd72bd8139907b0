"""`trtcore.load` of plain plans that other tools have built. TensorRT opens an engine only on a GPU."""

import json
import types
from unittest import mock

import onnx.parser
import pytest
import torch

import trtcore
from support import DEVICE, assert_close
from trtcore._base.kinds import Kind, kind_of, start_of_plain_plan
from trtcore._engines import tensorrt as _tensorrt
from trtcore._files.plain import signature_of
from trtcore._runtime.drivers.any_profile import AnyProfile

MODEL = """<ir_version: 8, opset_import: ["": 17]>
g (float[n, 4] x, float[n, 4] y) => (float[n, 4] total, float[m, 4] both) {
    e = Exp(x)  total = Add(e, y)  both = Concat<axis = 0>(x, y) }"""
ROWS = [(1, 2, 4), (8, 16, 32)]


@pytest.fixture
def plan(tmp_path):
    """A plan with two profiles, from TensorRT's own parser and builder."""
    tensorrt = _tensorrt.find()
    builder = tensorrt.create_builder()
    network, config = tensorrt.create_network(builder), builder.create_builder_config()
    parser = tensorrt.api.OnnxParser(network, tensorrt.logger)
    assert parser.parse(onnx.parser.parse_model(MODEL).SerializeToString())
    for rows in ROWS:
        profile = builder.create_optimization_profile()
        for name in "xy":
            profile.set_shape(name, *([each, 4] for each in rows))
        config.add_optimization_profile(profile)
    tensorrt.configure(config, tensorrt.default_target(DEVICE))
    (tmp_path / "model.engine").write_bytes(builder.build_serialized_network(network, config))
    return tmp_path / "model.engine"


def with_metadata(plan):
    """The plan as Ultralytics saves it."""
    text, path = json.dumps({"names": {"0": "cat"}}).encode(), plan.with_name("yolo.engine")
    path.write_bytes(len(text).to_bytes(4, "little") + text + plan.read_bytes())
    return path


def test_a_plan_is_recognised_by_its_content(plan):
    assert start_of_plain_plan(plan) == 0 and start_of_plain_plan(plan.parent) is None
    yolo = with_metadata(plan)
    assert kind_of(yolo) is Kind.ENGINE and yolo.read_bytes()[start_of_plain_plan(yolo) :] == plan.read_bytes()
    with pytest.raises(trtcore.LoadError, match="on a GPU only"):
        trtcore.load(yolo, executor="reference")
    with pytest.raises(trtcore.LoadError, match="Leave out into="):
        trtcore.load(plan, into=torch.nn.ReLU())


def test_the_signature_covers_every_profile():
    tensorrt = _tensorrt.find()
    tensors = {"x:0": ("INPUT", "HALF", (-1, 3)), "y": ("OUTPUT", "INT64", (-1,))}
    engine = types.SimpleNamespace(
        num_io_tensors=2,
        num_optimization_profiles=2,
        get_tensor_name=list(tensors).__getitem__,
        get_tensor_mode=lambda name: getattr(tensorrt.api.TensorIOMode, tensors[name][0]),
        get_tensor_dtype=lambda name: getattr(tensorrt.api.DataType, tensors[name][1]),
        get_tensor_shape=lambda name: tensors[name][2],
        get_tensor_format=lambda name: tensorrt.api.TensorFormat.LINEAR,
        get_tensor_profile_shape=lambda name, profile: [(rows, 3) for rows in ROWS[profile]],
        is_shape_inference_io=lambda name: False,
    )
    assert signature_of(tensorrt, engine).describe_engine() == (["float16[1..32, 3]"], ["int64[?]"])
    engine.get_tensor_format = lambda name: tensorrt.api.TensorFormat.CHW4
    with pytest.raises(trtcore.LoadError, match="'x:0' is HALF in the format CHW4"):
        signature_of(tensorrt, engine)


def test_a_call_goes_to_the_nearest_profile_that_takes_it():
    profiles = [{"x": [[low], [optimal], [high]]} for low, optimal, high in [*ROWS, (8, 9, 20)]]
    context = AnyProfile(profiles, lambda profile: mock.Mock(profile=profile), 0)
    for rows, profile in {4: 0, 10: 2, 15: 1, 32: 1}.items():
        context.bind([("x", [rows], 0)], [], 0)
        assert context.profile == profile
    with pytest.raises(trtcore.InputError, match=r"\[1\] to \[4\], or \[8\] to \[32\]"):
        context.bind([("x", [5], 0)], [], 0)


@pytest.mark.gpu
def test_a_plan_from_the_parser_runs_as_a_module(plan, tmp_path):
    fast = trtcore.load(plan)
    trtcore.save(fast, tmp_path / "model.trtcore", portable=False)
    for module in fast, trtcore.load(with_metadata(plan)), trtcore.load(tmp_path / "model.trtcore"):
        for rows in [2, 20] * 10 + [1, 32, 4]:
            x, y = torch.randn(2, rows, 4, device=DEVICE)
            got = module(x, y=y)
            assert_close([got["total"], got["both"]], [x.exp() + y, torch.cat([x, y])])
    ones = torch.ones(40, 4, device=DEVICE)
    for x, y in (ones[:6], ones[:6]), (ones, ones), (ones[:2], ones[:3]), (ones[:2].half(), ones[:2]):
        with pytest.raises(trtcore.InputError):
            fast(x, y)
    assert_close(fast(ones[:3], ones[:3])["both"], ones[:6])


@pytest.mark.gpu
def test_a_plan_that_is_cut_off_is_refused(plan):
    plan.write_bytes(plan.read_bytes()[:1000])
    with pytest.raises(trtcore.LoadError, match="refuses it"):
        trtcore.load(plan)
