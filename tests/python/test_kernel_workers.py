"""The processes that compile kernels, with a stand-in for TensorRT whose one kernel for an engine is its bytes."""

import contextlib
import sys

import psutil
import pytest

from trtcore._engines import kernel_workers
from trtcore._engines.kernel_workers import KernelWorkers

STAND_IN = """
import os, sys, time
from unittest.mock import Mock

Logger = ExecutionContextAllocationStrategy = DynamicShapesKernelSpecializationStrategy = Mock()

class Store(set):
    def deserialize(self, kernels):
        self.update(kernels.split())

    def serialize(self):
        return b" ".join(self)

class Config(Mock):
    def create_runtime_cache(self):
        return Store()

class Engine(bytes):
    def create_runtime_config(self):
        return Config()

    def create_execution_context(self, config):
        print("noise", flush=True)
        if self == b"crashes":
            os._exit(1)
        time.sleep(1000 if self == b"hangs" else 0.05)
        surroundings = f"{os.environ['CUDA_VISIBLE_DEVICES']},{'torch' in sys.modules}".encode()
        config.set_runtime_cache.call_args.args[0].add(surroundings if self == b"looks" else bytes(self))
        return None if self == b"fails" else object()

def Runtime(logger):
    return Mock(deserialize_cuda_engine=Engine)
"""
ENGINES = [b"engine%d" % each for each in range(12)]


@pytest.fixture
def start(tmp_path, monkeypatch):
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    with contextlib.ExitStack() as stack:
        yield lambda count, module="stand_in": stack.enter_context(
            contextlib.closing(KernelWorkers(count, module, "GPU-7", bytes(1 << 20)))
        )


def compiled(workers, known, engines):
    stores = []
    with workers.compiling(known, stores.extend) as send:
        for each in engines:
            send(each)
    return stores


def running():
    def is_worker(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return any("kernel_worker.py" in each for each in process.cmdline())

    return list(filter(is_worker, psutil.Process().children()))


def test_each_engine_is_compiled_once_on_top_of_the_known_kernels(start, capfd):
    workers = start(3)
    for known, engines in (b"first", ENGINES), (b"second", ENGINES[:2]):
        stores = [each.split() for each in compiled(workers, known, engines)]
        assert all(known in each and len(each) > 1 for each in stores)
        assert sorted(each for store in stores for each in store if each != known) == sorted(engines)
    assert capfd.readouterr() == ("", "")


def test_a_worker_sees_one_gpu_and_imports_neither_pytorch_nor_the_working_folder(start, tmp_path, monkeypatch):
    (folder := tmp_path / "working").mkdir()
    (folder / "pickle.py").write_text("raise SystemExit")
    monkeypatch.chdir(folder)
    assert compiled(start(1), b"", [b"looks"]) == [b"GPU-7,False"]


@pytest.mark.parametrize("fault", [b"crashes", b"fails", b"hangs"])
def test_the_others_go_on_without_a_worker_that_fails(start, monkeypatch, fault):
    workers = start(2)
    compiled(workers, b"known", [])
    monkeypatch.setattr(kernel_workers, "_SECONDS_TO_START", 4)
    monkeypatch.setattr(kernel_workers, "_SECONDS_FOR_ENGINE", 0)
    (store,) = compiled(workers, b"", [fault, *ENGINES[:3]])
    assert sorted(store.split()) == ENGINES[:3]


def test_a_build_that_raises_waits_for_no_worker(start):
    stores = []
    with pytest.raises(KeyboardInterrupt), start(2).compiling(b"", stores.append) as send:
        send(b"hangs")
        raise KeyboardInterrupt
    assert stores == []


def test_workers_that_cannot_start_give_nothing(start, monkeypatch, tmp_path):
    assert compiled(start(2, "no_such_module"), bytes(1 << 22), ENGINES) == []
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert compiled(start(2), b"", ENGINES) == []


def test_an_application_that_embeds_python_is_not_started_again(start, monkeypatch, tmp_path):
    (application := tmp_path / "server").symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(application))
    assert compiled(start(2), b"", ENGINES) == [] and not running()


@pytest.mark.parametrize("ending", ["closed", "forgotten"])
def test_no_worker_outlives_its_use(start, ending):
    workers = start(2)
    compiled(workers, b"", ENGINES)
    assert len(processes := running()) == 2
    if ending == "forgotten":
        # As when the compiling process is killed.
        for each in workers._workers:
            each._connection.close()
    else:
        workers.close()
    assert psutil.wait_procs(processes, timeout=30)[1] == []
