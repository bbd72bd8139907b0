import copy
import os
import types
from unittest import mock

import pytest
import torch

import trtcore
from shipping import Whole, finish, start_python
from support import DEVICE, assert_close, compile_unchecked, on_device
from trtcore._base.cache import Cache
from trtcore._engines import plan
from trtcore._engines import tensorrt as _tensorrt
from trtcore._engines.plan import Plan
from trtcore._runtime.drivers.kernels import Kernels
from trtcore._runtime.drivers.tensorrt import TensorRTDriver

X = torch.linspace(-1, 1, 8).view(2, 4)


@pytest.fixture
def builds(monkeypatch):
    """The networks that TensorRT was asked to build."""
    networks, build = [], plan.build_engine
    monkeypatch.setattr(plan, "build_engine", lambda *arguments: networks.append(arguments[1]) or build(*arguments))
    return networks


def test_on_by_default_in_the_user_s_cache_folder(builds, tmp_path):
    model = Whole().eval()
    compile_unchecked(model, X, cache=False)(on_device(X))
    assert not (tmp_path / "user-cache" / "trtcore").exists()
    for each in (model, copy.deepcopy(model)):
        assert_close(trtcore.compile(each, X)(on_device(X)), model(X))
    assert len(builds) == 2
    assert len(list((tmp_path / "user-cache" / "trtcore").glob("*.engine"))) == 1


def test_everything_that_changes_an_engine_is_in_the_key(builds, tmp_path, monkeypatch):
    model = Whole().eval()

    def misses(model=model, x=X, **options):
        before = len(builds)
        compile_unchecked(model, x, cache=tmp_path, **options)
        return len(builds) > before

    assert misses()
    assert not misses(cuda_graphs=False)
    assert misses(torch.nn.Sequential(model, torch.nn.Tanh()))
    assert misses(x=X[:1])
    assert misses(optimization_level=1)
    assert not _tensorrt.find().is_rtx or misses(target="8.9")
    model.second.weight.data[2, 7] += 1e-3
    assert misses()
    monkeypatch.setattr("trtcore._engines.plan.__version__", "0")
    assert misses()
    monkeypatch.setattr(_tensorrt.TensorRT, "name", "TensorRT 0")
    assert misses()


def test_a_damaged_entry_is_rebuilt(builds, tmp_path):
    model = Whole().eval()
    compile_unchecked(model, X, cache=tmp_path)
    (entry,) = tmp_path.glob("*.engine")
    data = entry.read_bytes()
    for damaged in (b"", data[:-1] + bytes([data[-1] ^ 1])):
        entry.write_bytes(damaged)
        assert_close(compile_unchecked(model, X, cache=tmp_path)(on_device(X)), model(X))
    compile_unchecked(model, X, cache=tmp_path)
    assert len(builds) == 3


def test_the_entries_used_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTCORE_CACHE_BYTES", "2500")
    (tmp_path / "mine.engine").write_bytes(bytes(5000))
    cache, (a, b, c, d) = Cache.of(tmp_path), (f"{digit * 64}.engine" for digit in "abcd")
    for age, name in enumerate((a, b)):
        cache.write(name, bytes(1000))
        os.utime(tmp_path / name, (age, age))
    cache.read(a)
    cache.write(c, bytes(1000))
    cache.write(d, bytes(3000))
    assert sorted(os.listdir(tmp_path)) == [a, c, "mine.engine"]


def test_an_unusable_folder_is_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="the cache in '.*file' is not used"):
        fast = compile_unchecked(lambda x: x + 1, X, cache=tmp_path / "file")
    assert_close(fast(on_device(X)), X + 1)
    with pytest.raises(trtcore.InputError, match="cache must be"):
        compile_unchecked(lambda x: x + 1, X, cache=3)


def test_processes_that_compile_at_once_build_once(tmp_path):
    code = """
        import os, pathlib, sys, time, torch, trtcore
        from trtcore._engines import plan
        folder, fetch, build = pathlib.Path(sys.argv[1]), plan.Cache.fetch, plan.build_engine

        def fetch_together(*arguments):
            (folder / f"{os.getpid()}.ready").touch()
            deadline = time.monotonic() + 120
            while len(list(folder.glob("*.ready"))) < 2 and time.monotonic() < deadline:
                time.sleep(0.01)
            return fetch(*arguments)

        plan.Cache.fetch = fetch_together
        plan.build_engine = lambda *arguments: print("built") or time.sleep(0.3) or build(*arguments)
        trtcore.compile(lambda x: x.relu() + 1, torch.ones(3), cache=folder)
    """
    processes = [start_python(code, tmp_path) for _ in range(2)]
    assert "".join(map(finish, processes)).split() == ["built"]


@pytest.mark.gpu
def test_compiled_kernels_are_kept(tmp_path, caplog):
    if not _tensorrt.find().is_rtx:
        pytest.skip("classic engines hold their kernels")
    model, x = torch.nn.Conv2d(3, 8, 3).to(DEVICE), torch.randn(1, 3, 8, 8, device=DEVICE)
    compile_unchecked(model, x, cache=tmp_path)(x)
    (entry,) = tmp_path.glob("*.kernels")
    # Another signature, so that the engine is loaded anew.
    with caplog.at_level("INFO", "trtcore"):
        assert_close(compile_unchecked(model, x, cache=tmp_path, cast_inputs=True)(x), model(x))
    assert f"Found {entry.name}" in caplog.text


def test_kernels_are_shared_by_weights_of_one_network_and_kept_for_a_plain_engine(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")

    def new_process():
        def create(device):
            return mock.Mock(**{"serialize.return_value": memoryview(b"compiled")})

        return mock.Mock(create_kernel_store=create)

    def kernels_of(plan, tensorrt, cache=False, purpose=""):
        tensorrt.name = "a release"
        return Kernels(tensorrt, plan, DEVICE, Cache.of(cache), purpose)

    first, second, other = (
        Plan.unpack(compile_unchecked(torch.nn.Linear(4, width), torch.ones(4))._contents.programs[0].engines()[0][0])
        for width in (4, 4, 5)
    )
    tensorrt = new_process()
    store = kernels_of(first, tensorrt).store
    assert kernels_of(second, tensorrt).store is store
    assert kernels_of(other, tensorrt).store is not store
    assert kernels_of(first, tensorrt, purpose="graphs").store is not store

    plain = Plan.of(b'{"builder": "a release"}', b"engine", b"", b"")
    kernels = kernels_of(plain, tensorrt, tmp_path)
    kernels.store.deserialize.assert_not_called()
    kernels.note("a context")
    kernels.keep()
    kernels_of(plain, new_process(), tmp_path).store.deserialize.assert_called_once_with(b"compiled")

    # Serialising leaks, so only what is new to the process may lead to it.
    again = kernels_of(plain, tensorrt, tmp_path)
    for occasion, times in ("a context", 1), ("a shape", 2), ("a shape", 2):
        again.note(occasion)
        again.keep()
        assert again.store.serialize.call_count == times


@pytest.mark.parametrize(("use", "occasions"), [("STAGED", 1 + 7), ("CAPTURED", 1 + 100)])
def test_a_context_that_repeats_another_gives_no_occasion_to_serialise(use, occasions):
    driver, noted = mock.MagicMock(), set()
    driver.engine.num_optimization_profiles, driver.engine.num_aux_streams = 1, 0
    driver._signature = trtcore._base._C.Signature([])
    driver._plain_profiles = None
    driver._create_context = types.MethodType(TensorRTDriver._create_context, driver)
    driver._kernels.get.return_value.note = noted.add
    driver.tensorrt.create_context.return_value = mock.MagicMock(), None
    for _ in range(2):
        context = TensorRTDriver.create_context(driver, 0, getattr(trtcore._base._C.Use, use), 0)
        for rows in range(1, 101):
            context.bind([("x", [rows, 64], 0)], [], 0)
            context.enqueue(0)
        assert len(noted) == occasions
