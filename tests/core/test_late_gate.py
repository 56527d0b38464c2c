"""Whole programs that start CUDA without a gate: the notice, the background build, and adoption."""

import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import native_core
from native_core.gate import files
from native_core.kit.table import Op
from native_core.plugin import Backend, Decline, Obstacle, settings
from native_core.routing import late_gate
from native_core.routing.override import Override

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")

PRELUDE = """
import contextlib, os, pathlib, sys, threading, time, torch, native_core
from native_core.gate import files

registry = native_core.active_registry()

def slot(op):
    return registry.routes["aten", op, "CUDA"]

def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)

def let_the_build_end():
    pathlib.Path("compiler.may_end").touch()
    until(files.library_path().exists)

def is_adopted():
    return not registry.lacks_gate
"""


@pytest.fixture
def program(python, built, tmp_path):
    """Runs with an empty cache, and a compiler that copies the session's gate once it is let."""
    for package in ("topk", "reductions", "pointwise"):
        pytest.importorskip(f"native_ops_{package}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(settings, "cache_dir", built)
        library = files.library_path()
    compiler = tmp_path / "compiler"
    compiler.write_text(f"""#!/bin/sh
        case "$*" in *gate.cpp*) ;; *) exec c++ "$@";; esac
        echo >> $0.runs
        for _ in $(seq 2400); do [ -e $0.may_end ] && break; sleep 0.05; done
        while [ "$1" != -o ]; do shift; done
        cp {library} "$2"
    """)
    compiler.chmod(0o700)
    python.hide_prebuilt()

    def run(source, *flags, **variables):
        variables |= {"CXX": str(compiler), "NATIVE_OPS_CACHE_DIR": str(tmp_path / "cache")}
        return python.run(*flags, "-c", PRELUDE + textwrap.dedent(source), **variables)

    return run


def test_two_programs_share_one_build_and_each_says_so_once(program, tmp_path):
    """Under `-W error`, with no routed call. The second is deterministic."""
    source = """
        warnings.simplefilter("error")
        native_core.activate()
        assert threading.active_count() == 1 and not files.library_path().parent.exists()
        torch.use_deterministic_algorithms(is_deterministic)
        import start_cuda
        assert slot("topk").layers == 1 and not slot("copy_").layers
        assert slot("sum.dim_IntList").layers == is_deterministic

        pathlib.Path(f"started{is_deterministic}").touch()
        until(pathlib.Path(f"started{not is_deterministic}").exists)

        from torch._C._dynamo.eval_frame import set_eval_frame
        from torch._dynamo.types import ConvertFrameReturn

        offered, last = [], [route for route in registry.routes.values() if route.lacks_gate][-1]
        pathlib.Path("compiler.may_end").touch()
        # As inside a compiled function, Dynamo is offered every frame that starts.
        before = set_eval_frame(lambda frame, *_: offered.append(frame) or ConvertFrameReturn())
        for _ in range(12000):
            if last.lacks_gate:
                time.sleep(0.01)
        set_eval_frame(before)
        assert is_adopted() and not offered
        assert slot("topk").gate and slot("copy_").gate
        assert slot("sum.dim_IntList").layers == 2 * is_deterministic

        gpu = torch.DispatchKeySet(torch.DispatchKey.CUDA)
        for _ in range(3):
            with contextlib.suppress(RuntimeError):  # aten's, once we have declined
                torch.ops.aten.topk.default.redispatch(gpu, torch.ones(3).double(), 2)
        assert registry.ledger.declined["topk"].by_gate() == 2
    """
    sources = [
        f"import warnings; is_deterministic = {mode}" + textwrap.dedent(source)
        for mode in (False, True)
    ]
    with ThreadPoolExecutor(2) as pool:
        usual, deterministic = (done.stderr for done in pool.map(program, sources))
    assert (tmp_path / "compiler.runs").read_text() == "\n"
    for text in usual, deterministic:
        assert text.count("\n") == 1 and "not built yet" in text and "in the background" in text
        assert "native-core-gate" in text and "`native-ops warm`" in text
    assert "only the ops that gain most" in usual and "through Python" in deterministic


def test_the_dispatcher_is_changed_only_in_a_lull(program):
    source = """
        import queue, signal, start_cuda
        from native_core.routing import lull

        def stays_out():
            time.sleep(0.01)
            asked, deadline = len(attempts), time.monotonic() + 120
            while len(attempts) < asked + 2:
                assert time.monotonic() < deadline and not slot("topk").gate
                time.sleep(0.01)
            assert not slot("topk").gate

        attempts, is_busy, test = [], True, lull._Attempt.__bool__
        lull._Attempt.__bool__ = lambda self: attempts.append(1) or test(self)

        def work():
            while is_busy:
                torch.ones(9).topk(2)
            queue.Queue().get()

        threading.Thread(target=work, daemon=True).start()
        let_the_build_end()
        stays_out()

        if (child := os.fork()) == 0:
            sys.exit(threading.active_count() - 1)
        assert os.waitpid(child, 0)[1] == 0

        def in_backward(grad):
            global is_busy
            is_busy = False
            stays_out()
            lull.is_now = interrupted

        def interrupted(is_now=lull.is_now):
            lull.is_now = is_now
            signal.raise_signal(signal.SIGINT)

        x = torch.ones((), requires_grad=True)
        x.register_hook(in_backward)
        try:
            x.backward()
            until(lambda: False)
        except KeyboardInterrupt:
            print("interrupted")
        until(is_adopted)
    """
    done = program(source, "-W", "ignore:This process:DeprecationWarning")
    assert done.stdout == "interrupted\n" and done.stderr.count("NativeOpsWarning") == 1


class Gpu(Backend):
    name = "gpu"


@pytest.mark.parametrize(
    "change, builds, words",
    [
        ({}, True, "because it is not built yet. So"),
        ({"CXX": "no-such-compiler"}, True, "there is no compiler `no-such-compiler`"),
        ({"failed": True}, True, "it did not compile; see"),
        ({"compile": "never"}, False, "`native-ops warm`"),
        ({"needs_gate": False}, True, None),
        ({"gate": False}, False, None),
        ({"platform": "rocm"}, False, None),
        ({"obstacle": lambda: Obstacle("too old", "upgrade")}, False, None),
        ({"describe": lambda index: Decline("too old")}, False, None),
        ({"off": True}, False, None),
    ],
    ids=lambda value: next(iter(value), "usual") if isinstance(value, dict) else "",
)
def test_when_cuda_starts(registry, reload, tmp_path, monkeypatch, change, builds, words):
    started = []
    monkeypatch.setattr(late_gate, "start", lambda ops, adopt: started.append(adopt))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("CXX", change.get("CXX", "sh"))
    for name in change.keys() & {"gate", "compile"}:
        monkeypatch.setattr(settings, name, change[name])
    reload(tmp_path)
    if "failed" in change:
        files.library_path().parent.mkdir()
        files.failure_log(files.library_path()).touch()
        reload(tmp_path)
    registry.backends["gpu"] = backend = Gpu()
    vars(backend).update(change)
    native_core.gpu.enabled = "off" not in change
    override = Override(
        "gpu", print, print, op=Op("", {}, needs_gate=change.get("needs_gate", True))
    )
    registry.add("aten", "mode", "CUDA", override)
    assert not started

    with warnings.catch_warnings(record=True, action="always") as caught:
        registry.cuda_started()
        native_core.activate()
    assert len(started) == builds
    assert [words in str(warning.message) for warning in caught] == [True] * bool(words)


@pytest.mark.gpu
def test_on_a_gpu_no_result_changes_when_the_gate_comes(program):
    source = """
        from native_core.runtime import compiling
        from native_core.kit import replaying

        x = torch.randn(16384, 256, device="cuda")

        def step():
            return x.topk(8), x.mean(-1), x.softmax(-1), x.cumsum(-1), x * x[0]

        first = step()
        assert set(native_core.stats()["accepted"]) == {"topk"}
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            let_the_build_end()
            until(is_adopted)
            captured = step()
        graph.replay()
        replaying.assert_same_bits(captured, first)

        replaying.in_gate(lambda: x.topk(8))
        with compiling.wait_for_optional():
            replaying.assert_same_bits(step(), first)
        assert set(native_core.stats()["accepted"]) <= {"topk", "mul.Tensor", "copy_"}
        assert slot("mul.Tensor").gate and not slot("mean.dim").layers
    """
    assert program(source).stderr.count("there is no C++ gate") == 1


@pytest.mark.gpu
def test_on_a_gpu_a_deterministic_programs_first_run_equals_its_second(program):
    source = """
        torch.use_deterministic_algorithms(True)
        torch.manual_seed(0)
        x = torch.randn(64, 4096, device="cuda")
        print(replaying.in_python(lambda: x.softmax(-1)).cpu().view(torch.int32).sum())
        let_the_build_end()
    """
    source = "from native_core.kit import replaying" + textwrap.dedent(source)
    first, second = program(source), program(source)
    assert first.stdout == second.stdout
    assert "no C++ gate" in first.stderr and "no C++ gate" not in second.stderr
