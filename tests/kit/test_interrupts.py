"""What a signal handler raises inside our code reaches the program, and leaves us usable."""

import itertools
import signal
import sys
from functools import partial, wraps
from types import SimpleNamespace

import pytest
import torch
import toy_ops

import native_core
from native_core.gate import link
from native_core.kit.replaying import in_gate, in_python
from native_core.plugin import KernelUnavailable, NativeOpsWarning, register_op_override
from native_core.routing.startup import OPS

pytestmark = pytest.mark.filterwarnings("error::native_core.plugin.NativeOpsWarning")

SIGNAL = signal.SIGUSR1
X = torch.ones(2, 4)


class Preempted(Exception):
    pass


def scan():
    assert X.cumsum(1).tolist() == [[1, 2, 3, 4]] * 2


def preempt(number=None, frame=None, kind=Preempted):
    raise kind("the program's own")


def restoring(number, frame):
    signal.signal(number, signal.SIG_IGN)
    preempt()


def deleting(number, frame):
    del number, frame
    preempt()


def translating(number, frame):
    try:
        raise KeyError(number)
    except KeyError as error:
        raise Preempted from error


def decorated(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Job:
    def stop(self, number, frame):
        restoring(number, None)

    def __call__(self, number, frame):
        del frame
        preempt()


HANDLERS = {
    "a function": preempt,
    "a lambda": lambda *_: preempt(),
    "a method": Job().stop,
    "a callable object": Job(),
    "a partial": partial(lambda job, number, frame: restoring(number, None), "job"),
    "a partial that deletes its arguments": partial(deleting),
    "a decorated function": decorated(deleting),
    "one that restores the old handler": restoring,
    "one that raises from another exception": translating,
}


@pytest.fixture
def handle():
    earlier = signal.getsignal(SIGNAL)
    yield partial(signal.signal, SIGNAL)
    signal.signal(SIGNAL, earlier)


def signalled_once(function, wrap_in=None):
    """`function`, but a signal arrives in its first call."""
    pending = [SIGNAL]

    def interrupted(*args, **kwargs):
        try:
            if pending:
                signal.raise_signal(pending.pop())
        except Exception as error:
            if wrap_in:
                raise wrap_in("it failed") from error
            raise
        return function(*args, **kwargs)

    return interrupted


@pytest.fixture(params=["planning", "compiling", "recording"])
def interrupt(request, toy, monkeypatch):
    """`interrupt()` makes a signal arrive at one stage of the next call."""
    owner, name = {
        "planning": (toy_ops, "plan_cumsum"),
        "compiling": (toy.backend.memo, "_load"),
        "recording": (toy.backend.memo, "peek"),
    }[request.param]
    function = getattr(owner, name)
    return lambda **how: monkeypatch.setattr(owner, name, signalled_once(function, **how))


@pytest.mark.parametrize("name", list(HANDLERS))
def test_any_handlers_exception_passes_through(handle, interrupt, name):
    handle(HANDLERS[name])
    interrupt()
    with pytest.raises(Preempted):
        scan()
    in_gate(scan)


@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, ValueError, AssertionError])
def test_an_exception_of_any_type_passes_through(handle, interrupt, kind):
    handle(partial(preempt, kind=kind))
    interrupt()
    with pytest.raises(kind, match="the program's own"):
        scan()
    in_gate(scan)


@pytest.mark.parametrize("wrap_in", [RuntimeError, KernelUnavailable])
def test_one_that_a_compiler_or_a_plug_in_wraps_is_unwrapped(handle, interrupt, wrap_in):
    handle(preempt)
    interrupt(wrap_in=wrap_in)
    with pytest.raises(Preempted):
        scan()
    in_gate(scan)


def test_an_interrupted_initialiser_runs_again(handle, registry):
    handle(preempt)
    hooks = lambda x: True, lambda x: x * 0
    start = signalled_once(lambda: True)
    register_op_override("mydsl", "aten", "neg", "CPU", *hooks, try_initialize_runtime=start)
    with pytest.raises(Preempted):
        X.neg()
    assert not X.neg().any()


def test_an_interrupted_plug_in_is_not_taken_for_a_broken_one(handle, registry):
    handle(preempt)
    load = signalled_once(lambda: lambda: None)
    entry = SimpleNamespace(name="slow", value="slow:register", module="slow", group=OPS, load=load)
    registry.postponed_plugins.append(entry)
    with pytest.raises(Preempted):
        native_core.activate()
    assert not registry.broken_plugins


@pytest.mark.parametrize("place", ["inside the handler", "while its exception is handled"])
def test_our_own_fault_still_falls_back(handle, toy, monkeypatch, place):
    """As when a job saves a checkpoint on being pre-empted."""
    monkeypatch.setattr(toy.backend.memo, "_load", lambda *_: 1 / 0)
    handle((lambda *_: scan()) if place == "inside the handler" else preempt)
    with pytest.warns(NativeOpsWarning, match="could not compile"):
        try:
            signal.raise_signal(SIGNAL)
        except Preempted:
            scan()


def test_a_fault_under_a_handlers_decorator_still_falls_back(handle, toy, monkeypatch):
    handle(decorated(preempt))
    monkeypatch.setattr(toy.backend.memo, "_load", decorated(lambda *_: signal.Signals(-1)))
    with pytest.warns(NativeOpsWarning, match="could not compile"):
        scan()


def interrupted_at(step, call):
    """Whether `call` made so many calls of its own, at the last of which a signal arrived."""
    steps = itertools.count()

    def count(frame, event, argument):
        # Python looks for signals as a function starts, and after it has called one in C.
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith("native_core"):
            # Python drops an exception that is raised while it frees a generator.
            if frame.f_code.co_name != "<genexpr>" and next(steps) == step:
                sys.setprofile(None)
                signal.raise_signal(SIGNAL)

    sys.setprofile(count)
    try:
        call()
    except Preempted:
        return True
    finally:
        sys.setprofile(None)
    assert next(steps) <= step, "the exception was swallowed"
    return False


@pytest.mark.parametrize("path", ["recording", "Python alone", "a condition"])
def test_a_signal_may_arrive_anywhere_in_the_router(handle, toy, path):
    handle(preempt)
    register_op_override("mydsl", "aten", "sin", "CPU", lambda x: True, lambda x: x * 0)
    call = {"recording": scan, "Python alone": partial(in_python, scan), "a condition": X.sin}[path]
    call()
    for step in itertools.count():
        link.forget()
        if not interrupted_at(step, call):
            break
        in_gate(scan)
        assert not X.sin().any()
    assert step > 10
