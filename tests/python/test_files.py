import collections
import dataclasses
import enum
import errno
import hashlib
import json
import os
import resource
import signal
import struct
import sys
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import trtcore
from shipping import KINDS, Counting, assert_like_model, compiled, start_python
from support import DEVICE, assert_close, compile_unchecked, on_device, ranged
from trtcore._engines import tensorrt as _tensorrt
from trtcore._engines.plan import Plan
from trtcore._files.archive import Writer, reading


@pytest.fixture
def saved(tmp_path):
    trtcore.save(compiled("split")[1], tmp_path / "model.trtcore")
    return tmp_path / "model.trtcore"


def round_trip(fast, folder, **options):
    trtcore.save(fast, folder / "m.trtcore", **options)
    return trtcore.load(folder / "m.trtcore")


def edit_manifest(path, change):
    """Writes the archive again, as docs/file-format.md describes it."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    change(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = bytes(64)
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)
    body = path.read_bytes()[:-64]
    path.write_bytes(body + hashlib.sha256(body).hexdigest().encode())


@pytest.mark.parametrize("kind", KINDS)
def test_round_trip(kind, tmp_path):
    _, fast, inputs = compiled(kind)
    loaded = round_trip(round_trip(fast, tmp_path), tmp_path)
    assert (loaded.report, loaded.device, loaded.dtype) == (fast.report, DEVICE, torch.float32)
    assert_like_model(loaded.warmup(), kind)
    assert_close(loaded(x=on_device(inputs[0])), fast(on_device(inputs[0])))
    with pytest.raises(trtcore.InputError, match="input 'x' must have shape"):
        loaded(torch.zeros(9, 4, device=DEVICE))


@pytest.mark.parametrize("as_path", [str, Path])
def test_paths_with_spaces_and_accents(as_path, tmp_path):
    (tmp_path / "mes modèles").mkdir()
    path = as_path(tmp_path / "mes modèles" / "réseau 1.trtcore")
    trtcore.save(compiled("whole")[1], path)
    assert_like_model(trtcore.load(path), "whole")
    assert os.listdir(tmp_path / "mes modèles") == ["réseau 1.trtcore"]


def test_any_placement_loads_onto_any_other(tmp_path):
    model, fast, (x,) = compiled("split")
    trtcore.save(compile_unchecked(model, x, device="cpu", executor="reference"), tmp_path / "cpu")
    loaded = trtcore.load(tmp_path / "cpu")
    assert (loaded.report.executor, loaded(on_device(x))[1].device) == (fast.report.executor, DEVICE)
    assert_like_model(loaded, "split")
    trtcore.save(fast, tmp_path / "here")
    assert_close(trtcore.load(tmp_path / "here", "cpu", "reference")(x), model(x))


def test_without_networks(tmp_path):
    loaded = round_trip(compiled("split")[1], tmp_path, portable=False)
    if DEVICE.type == "cuda":
        assert_like_model(loaded, "split")
    else:
        with pytest.raises(trtcore.LoadError, match="portable=False"):
            loaded(torch.zeros(2, 4))
    with pytest.raises(trtcore.LoadError, match=r"m\.trtcore.*reference executor runs networks"):
        trtcore.load(tmp_path / "m.trtcore", executor="reference")
    with pytest.raises(trtcore.UnsupportedError, match="save it with portable=False"):
        trtcore.save(loaded, tmp_path / "again")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_size(dtype, tmp_path):
    model = nn.Sequential(nn.Conv2d(64, 256, 3), nn.BatchNorm2d(256), nn.Flatten(), nn.Linear(1024, 2048))
    fast = compile_unchecked(model.eval().to(dtype), torch.randn(1, 64, 4, 4, dtype=dtype))
    weights = sum(each.nbytes for each in model.parameters())
    for portable, bound in ((True, 2.2), (False, 1.2)):
        trtcore.save(fast, tmp_path / "m", portable=portable)
        assert (tmp_path / "m").stat().st_size <= bound * weights


class Paths(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.linear = nn.Embedding(8192, 64), nn.Linear(64, 8192)
        self.linear.weight = self.embed.weight

    def forward(self, ids):
        scores = self.linear(self.embed(ids))
        return scores.relu() if ids.shape[0] > 2 else scores.tanh()


@pytest.mark.skipif(not _tensorrt.find().is_rtx, reason="classic TensorRT changes the layout of weights")
def test_weights_are_stored_once_for_all_engines(tmp_path):
    model, ids = Paths().eval(), torch.tensor([5, 1, 7, 2])
    fast = compile_unchecked(model, ranged((1,), (2,), (4,), example=ids))
    assert len(fast.report.engines) > 1
    for portable in (False, True):
        loaded = round_trip(fast, tmp_path, portable=portable)
        assert (tmp_path / "m.trtcore").stat().st_size <= 1.2 * model.embed.weight.nbytes
        for plans in zip(fast._programs.buffers(), loaded._programs.buffers(), strict=True):
            assert len({bytes(Plan.unpack(each).engine) for each in plans}) == 1
    assert_close(loaded(on_device(ids[:2])), model(ids[:2]))


def test_state_is_saved_as_it_is(tmp_path):
    model, x = Counting().eval(), torch.randn(2, 4)
    fast = compile_unchecked(model, x)
    assert_close(fast(on_device(x)), model(x))
    loaded = round_trip(fast, tmp_path)
    for _ in range(2):
        assert_close(loaded(on_device(x)), model(x))


def test_control_flow_and_numbers_from_data(tmp_path):
    phase = torch.tensor([1j, 2, -1j])

    def model(x):
        count = (x > 0).sum().item()
        chosen = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.clamp(max=float("inf")), (x,))
        return chosen, x[x > 0], count + 1, (x * phase.to(x.device)).abs()

    loaded = round_trip(compile_unchecked(model, torch.randn(3)), tmp_path)
    for x in (torch.tensor([1.0, 2, -1]), torch.tensor([1.0, -2, -1])):
        assert_close(loaded(on_device(x)), model(x))


def test_sparse_constants(tmp_path):
    class Sparse(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("links", torch.randn(3, 3).relu().to_sparse())

        def forward(self, x):
            return torch.sparse.mm(self.links, x + 1)

    model, x = Sparse(), torch.randn(3, 2)
    assert_close(round_trip(compile_unchecked(model, x), tmp_path)(on_device(x)), model(x))


Known = collections.namedtuple("Known", "value extra")


def test_structures_and_baked_values(tmp_path):
    Local = collections.namedtuple("Local", "a b")
    Box = dataclasses.make_dataclass("Box", ["x"])
    Mode = enum.Enum("Mode", "FAST SLOW")
    baked = [None, float("-inf"), 2j, b"\xff", range(3), torch.half, np.float32(2), {1, 2}, Known, "é\n"]

    def model(box, mode, table, hook=lambda x: x):
        return Known(Local(box.x + 1, Box(box.x * table[1])), baked), box.x.max(0)

    x, table = torch.randn(3), np.array([1.0, 2.0])
    loaded = round_trip(compile_unchecked(model, (Box(x), Mode.FAST, table)), tmp_path)
    known, top = loaded(Box(on_device(x)), Mode.FAST, table)
    assert (type(known), known.extra, type(top)) == (Known, baked, torch.return_types.max)
    assert_close([known.value.a, known.value.b.x], [x + 1, x * 2])
    with pytest.raises(trtcore.InputError, match="'mode'"):
        loaded(Box(on_device(x)), Mode.SLOW, table)
    with pytest.raises(trtcore.InputError, match="'hook'"):
        loaded(Box(on_device(x)), Mode.FAST, table, abs)
    with pytest.raises(trtcore.UnsupportedError, match="'f' cannot be saved"):
        trtcore.save(compile_unchecked(lambda x, f: f(x), (x, lambda x: x + 1)), tmp_path / "m")


def test_transformers_outputs_and_config(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 5, 2]])
    loaded = round_trip(compile_unchecked(model, None, {"input_ids": ids}), tmp_path)
    got, want = loaded(input_ids=on_device(ids)), model(ids)
    assert (type(got), type(got.past_key_values)) == (type(want), type(want.past_key_values))
    assert_close(got.logits, want.logits)
    assert_close(got.past_key_values.layers[0].keys, want.past_key_values.layers[0].keys)
    assert (type(loaded.config), loaded.config.to_dict()) == (type(config), model.config.to_dict())


def built_by_another_release(manifest):
    for tensor in manifest["tensors"]:
        if tensor["role"] == "plan":
            tensor["about"]["builder"] = "TensorRT 0.1"


def test_rebuilding_is_announced_once(saved):
    edit_manifest(saved, built_by_another_release)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            loaded = trtcore.load(saved)
            assert_like_model(loaded, "split")
    assert (len(loaded.report.engines), loaded.report.builder) == (2, _tensorrt.find().name)
    assert sum("was built by TensorRT 0.1" in str(each.message) for each in caught) == 1


def test_a_stale_file_without_networks_says_why(saved):
    trtcore.save(compiled("whole")[1], saved, portable=False)
    edit_manifest(saved, built_by_another_release)
    with pytest.raises(trtcore.LoadError, match=r"model\.trtcore.*built by TensorRT 0\.1.*portable=True"):
        trtcore.load(saved)


def test_truncated_or_altered(saved):
    data = saved.read_bytes()
    places = sorted({*range(0, 80, 3), *range(0, len(data), len(data) // 60), *range(len(data) - 200, len(data), 3)})
    for place in places:
        for damaged in (data[:place], data[:place] + bytes([data[place] ^ 0x10]) + data[place + 1 :]):
            saved.write_bytes(damaged)
            with pytest.raises(trtcore.LoadError, match=r"model\.trtcore.*(damaged|empty|not a file from)"):
                trtcore.load(saved)


def test_foreign_missing_or_newer(saved, tmp_path):
    edit_manifest(saved, lambda manifest: manifest.update(version=2))
    torch.save({"a": torch.zeros(1)}, tmp_path / "weights.pt")
    (tmp_path / "m.engine").write_text("no engine")
    causes = {
        saved: "version 2.*upgrade trtcore",
        tmp_path / "weights.pt": "one for torch.load",
        tmp_path / "m.engine": "not a file from trtcore.save",
        tmp_path / "absent": "No such file",
        tmp_path: "Is a directory",
    }
    for path, cause in causes.items():
        with pytest.raises(trtcore.LoadError, match=f"{path.name}': .*{cause}"):
            trtcore.load(path)


def test_claimed_sizes_are_not_allocated(saved):
    whole = saved.read_bytes()
    data = bytearray(whole)
    struct.pack_into("<II", data, zipfile.ZipFile(saved).start_dir + 20, 2**31, 2**31)
    saved.write_bytes(data)
    tracemalloc.start()
    with pytest.raises(trtcore.LoadError, match="larger than the file"):
        trtcore.load(saved)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 22
    saved.write_bytes(whole)
    edit_manifest(saved, lambda manifest: manifest["tensors"][0].update(shape=[1 << 40]))
    with pytest.raises(trtcore.LoadError, match="malformed"):
        trtcore.load(saved)


def first_plan(manifest):
    return next(each for each in manifest["tensors"] if each["role"] == "plan")


def with_hollow_rows(manifest):
    nothing = {"data": manifest["tensors"][0]["data"], "dtype": {"torch": "uint8"}}
    parts = {"indices": nothing | {"shape": [1, 1]}, "values": nothing | {"shape": [1]}}
    manifest["tensors"][0] |= parts | {"shape": [1 << 40], "layout": {"torch": "sparse_csr"}, "block": None}


def with_signature(line):
    return lambda manifest: manifest["programs"][0].update(signature=f"{manifest['signature']}\n{line}")


PAST_A_LIMIT = {
    "one blob again and again": (
        lambda m: first_plan(m)["engine"].update(inserts=[[0, first_plan(m)["engine"]["rest"]]] * 100_000),
        "expand past",
    ),
    "one plan again and again": (lambda m: m["tensors"].extend([first_plan(m)] * 5000), "expand past"),
    "range": (lambda m: m["attributes"].update(dtype={"constant": {"tuple": {"range": [0, 1 << 40, 1]}}}), "a range"),
    "rows": (with_hollow_rows, "expand past"),
    "rank": (with_signature("input float32 1 1000000000 1"), "axes"),
    "nesting": (with_signature("guard " + "add(1," * 100_000), "nested"),
    "terms": (
        with_signature("guard " + "".join(f"mul(add(1,n{at})," for at in range(60)) + "1" + ")" * 60),
        "too large",
    ),
    "inputs": (with_signature("input float32 1 0 x\n" * 300_000), "longer than"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_within_a_cap_on_memory(saved, name):
    change, cause = PAST_A_LIMIT[name]
    edit_manifest(saved, change)
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (1 << 30), limits[1]))
    try:
        with pytest.raises(trtcore.LoadError, match=cause):
            trtcore.load(saved, executor="reference")
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def test_what_is_saved_keeps_within_the_limit_on_expansion(tmp_path):
    writer, blob = Writer(), bytes(1 << 20)
    numbers = [writer.add(blob) for _ in range(300)]
    writer.write(tmp_path / "zeros", {})
    with reading(tmp_path / "zeros") as reader:
        assert all(reader.blob(number) == blob for number in numbers)
    assert len(set(numbers)) == 4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"target": "builtins.print"}, "trtcore does not write"),
        ({"target": "aten::from_file.default"}, "trtcore does not write"),
        ({"kwargs": {"a=print(), b": 1}}, "trtcore does not write"),
        ({"args": [{"named": "builtins:print"}]}, "trtcore does not write"),
        ({"target": "absent::op.default"}, "import the library that defines it"),
    ],
)
def test_a_graph_holds_operators_only(saved, change, cause):
    def edit(manifest):
        [node for node in manifest["programs"][0]["graph"] if node["op"] == "call"][1].update(change)

    edit_manifest(saved, edit)
    with pytest.raises(trtcore.LoadError, match=cause):
        trtcore.load(saved)


@pytest.mark.parametrize("name", ["unimported:Result", "builtins:print", "builtins:set"])
def test_a_named_class_is_neither_imported_nor_called(saved, name, monkeypatch):
    (saved.parent / "unimported.py").write_text("class Result(tuple): pass")
    monkeypatch.syspath_prepend(saved.parent)
    edit_manifest(saved, lambda manifest: manifest["programs"][0]["result"].update({"class": name}))
    assert isinstance(trtcore.load(saved)(torch.zeros(2, 4, device=DEVICE)), tuple)
    assert "unimported" not in sys.modules


@pytest.mark.parametrize("save", [trtcore.save, trtcore.save_engine])
def test_a_full_disk_leaves_the_old_file(saved, save):
    before, fast = saved.read_bytes(), compiled("whole")[1]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"model\.trtcore") as raised:
            save(fast, saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert (saved.read_bytes(), os.listdir(saved.parent)) == (before, [saved.name])


def test_a_killed_save_leaves_the_old_file(saved):
    before = saved.read_bytes()
    code = """
        import os, signal, sys, zipfile, trtcore
        fast = trtcore.load(sys.argv[1], "cpu", "reference")
        zipfile.ZipFile.close = lambda self: os.kill(os.getpid(), signal.SIGKILL)
        trtcore.save(fast, sys.argv[1], portable=False)
    """
    process = start_python(code, saved)
    _, errors = process.communicate()
    assert process.returncode == -signal.SIGKILL, errors
    assert saved.read_bytes() == before
    assert len(list(saved.parent.glob("*.partial"))) == 1


def test_arguments_in_the_wrong_order(tmp_path):
    with pytest.raises(trtcore.InputError, match=r"save\(module, path\)"):
        trtcore.save(tmp_path / "m", compiled("whole")[1])


def test_save_engine_refuses_what_is_not_one_engine(tmp_path):
    with pytest.raises(trtcore.UnsupportedError, match=r"(?s)run in PyTorch.*aten\.(mm|matmul).*float64"):
        trtcore.save_engine(compiled("split")[1], tmp_path / "m")
    with pytest.raises(trtcore.UnsupportedError, match="paths over its range"):
        trtcore.save_engine(compiled("branching")[1], tmp_path / "m")
    with pytest.raises(trtcore.UnsupportedError, match="in place"):
        trtcore.save_engine(compile_unchecked(Counting().eval(), torch.randn(2, 4)), tmp_path / "m")
    assert not (tmp_path / "m").exists()


@pytest.mark.gpu
def test_tensorrt_itself_runs_a_saved_engine(tmp_path):
    image, bias = torch.randn(2, 4, device=DEVICE), torch.randn(4, device=DEVICE)
    trtcore.save_engine(compile_unchecked(lambda image, bias: (image + bias).relu(), (image, bias)), tmp_path / "m")
    tensorrt = _tensorrt.find()
    runtime = tensorrt.api.Runtime(tensorrt.logger)
    engine = runtime.deserialize_cuda_engine((tmp_path / "m").read_bytes())
    tensors = {"image": image, "bias": bias, "output": torch.empty_like(image)}
    assert [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)] == list(tensors)
    context = engine.create_execution_context()
    for name, tensor in tensors.items():
        assert context.set_tensor_address(name, tensor.data_ptr())
    assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    assert_close(tensors["output"], (image + bias).relu())
    del context, engine
