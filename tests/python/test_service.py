"""What a long-running service does to a module. `python tools/soak.py` runs the trials at full size."""

import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import soak
import torch

import trtcore
from support import DEVICE, assert_close, compile_unchecked
from trtcore._engines import building as engine
from trtcore._hybrid.parts.module import PartialModule


@pytest.fixture(scope="module")
def served():
    model = soak.new_model(64)
    return soak.compiled(model), soak.cases_of(model)


def test_sixteen_threads_with_bad_calls_among_them(served):
    fast, cases = served
    assert len(fast.report.engines) == 2
    assert soak.call_from_threads(fast, cases, threads=16, calls=2000) == 0


def test_the_trial_notices_another_calls_result(served):
    fast, cases = served
    swapped = [(cases[0][0], cases[1][1])]
    assert soak.call_from_threads(fast, swapped, threads=2, calls=10) == 10


@pytest.mark.alone
def test_dropped_modules_give_their_memory_back():
    # With a GPU, engines are built in several threads.
    if soak.ON_GPU:
        soak.keep_no_free_memory()
    # Each number of rows loads kernels once, PyTorch's for the expected result among them.
    assert soak.load_call_and_drop(soak.MOST_ROWS) == 0
    before = soak.memory_mib()
    assert soak.load_call_and_drop(40) == 0
    assert max(soak.growth_since(before)) < soak.MOST_GROWTH_MIB


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_changes_of_shape_keep_no_memory(cuda_graphs):
    model = soak.new_model(64)
    spec = trtcore.Input(min_shape=(1, 64), opt_shape=(8, 64), max_shape=(soak.MOST_ROWS, 64))
    fast, cases = trtcore.compile(model, spec, cuda_graphs=cuda_graphs), soak.cases_of(model)
    assert soak.call_from_threads(fast, cases, threads=1, calls=1000) == 0
    before = soak.memory_mib()
    assert soak.call_from_threads(fast, cases, threads=1, calls=30_000) == 0
    assert max(soak.growth_since(before)) < soak.MOST_GROWTH_MIB


def test_an_engine_may_be_freed_at_any_step_of_a_build():
    """Python frees engines between any two bytecodes, those of TensorRT's callbacks too."""
    script = """if True:
        import sys, torch, trtcore
        tensorrt = trtcore._engines.tensorrt.find()

        def free_a_runtime(frame, event, argument):
            if event == "call" and frame.f_code.co_filename == trtcore._engines.building.__file__:
                tensorrt.api.Runtime(tensorrt.logger)

        sys.setprofile(free_a_runtime)
        print(len(trtcore.compile(torch.sin, torch.ones(3), cache=False).report.engines))
    """
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=150).stdout == "1\n"


@pytest.mark.gpu
def test_first_calls_go_on_while_another_thread_builds():
    """A first call selects a profile, which logs while it holds the GIL. A deadlock ends the process after a time."""
    script = """if True:
        import copy, faulthandler, torch, trtcore
        from concurrent.futures import ThreadPoolExecutor
        faulthandler.dump_traceback_later(150, exit=True)
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(30))).cuda().eval()
        spec = trtcore.Input(min_shape=(1, 8), opt_shape=(4, 8), max_shape=(64, 8))
        build = lambda: trtcore.compile(model, spec, cache=False, verify=False, specialize=True)
        fast, worst = build(), 0
        with ThreadPoolExecutor(1) as pool, torch.no_grad():
            builds = pool.submit(lambda: [build() for _ in range(3)])
            while not builds.done():
                fresh = copy.deepcopy(fast)
                for x in torch.ones(13, 8).cuda().split([1, 4, 8]):
                    worst = max(worst, (fresh(x) - model(x)).abs().max().item())
        print(len(builds.result()), worst < 1e-3)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "3 True\n", done.stderr


def test_weights_are_swapped_and_modules_dropped_while_others_call():
    assert soak.replace_while_called(rounds=2, threads=4) == 0


def test_the_callers_modes_change_nothing(served):
    fast, cases = served
    x, expected = cases[9]
    with torch.inference_mode(), torch.autocast(DEVICE.type):
        assert_close(fast(x.clone()), expected)


def answer(fast, x):
    return fast(x.to(DEVICE)).tolist()


def in_worker(method, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return torch.tensor(pool.submit(*arguments).result(300))


def test_a_spawned_worker_takes_a_module(served):
    fast, cases = served
    assert_close(in_worker("spawn", answer, fast, cases[9][0].cpu()), cases[9][1])


@pytest.mark.gpu
def test_a_forked_child_is_told_to_spawn(served):
    fast, cases = served
    fast(cases[0][0])
    if (child := os.fork()) == 0:
        try:
            fast(cases[0][0])
        except trtcore.Error as error:
            os._exit("spawn" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_the_interpreter_exits_cleanly_with_calls_in_flight():
    script = """
        import sys, threading
        sys.path[:0] = sys.argv[1:]
        import soak
        fast, started = soak.compiled(soak.new_model(64)), threading.Barrier(9)
        x = soak.torch.ones(3, 64, device=soak.DEVICE)
        def serve():
            fast(x)
            started.wait()
            while True:
                fast(x)
        for _ in range(8):
            threading.Thread(target=serve, daemon=True).start()
        started.wait()
    """
    command = [sys.executable, "-c", textwrap.dedent(script), os.path.dirname(soak.__file__)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")


def test_ctrl_c_stops_the_builder_and_leaves_the_cache_sound(monkeypatch, tmp_path):
    original, built = engine._Draft.__init__, []

    class Interrupted:
        def __init__(self, builder):
            self.builder = builder

        def __getattr__(self, name):
            return getattr(self.builder, name)

        def build_serialized_network(self, *arguments):
            signal.raise_signal(signal.SIGINT)
            built.append(self.builder.build_serialized_network(*arguments))
            return built[-1]

    def interrupted(draft, *arguments):
        original(draft, *arguments)
        draft._builder = Interrupted(draft._builder)

    model, x = soak.new_model(8), torch.randn(2, 8, device=DEVICE)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine._Draft, "__init__", interrupted)
        compile_unchecked(model, x, cache=tmp_path)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert built == [None] and not list(tmp_path.glob("*.engine"))
    assert_close(compile_unchecked(model, x, cache=tmp_path)(x), model(x))


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = soak.new_model(8)

    def forward(self, x):
        return self.inner(x) if x.sum() > 0 else x


def test_threads_compile_side_by_side_while_others_call():
    """While it traces, PyTorch sets flags and patches nn.Module for the whole process."""
    x, stop, call = torch.ones(2, 8, device=DEVICE), threading.Event(), torch.nn.Module.__call__
    models = [soak.new_model(8), Branching().eval(), soak.new_model(8)]
    modules = [compile_unchecked(models[0], x), compile_unchecked(models[1], x), soak.compiled(models[2])]

    def serve(fast, expected):
        with torch.autocast(DEVICE.type, enabled=not isinstance(fast, PartialModule)):
            while not stop.wait(0.001):
                assert_close(fast(x), expected)

    def compile_and_call(seed):
        model = soak.new_model(8)
        assert_close(soak.compiled(model)(x), model(x))

    with ThreadPoolExecutor(6) as pool:
        callers = [pool.submit(serve, fast, model(x)) for fast, model in zip(modules, models, strict=True)]
        try:
            list(pool.map(compile_and_call, range(9)))
        finally:
            stop.set()
        for each in callers:
            each.result()
    assert torch.nn.Module.__call__ is call and not torch.compiler.is_compiling() and torch.backends.cudnn.enabled
