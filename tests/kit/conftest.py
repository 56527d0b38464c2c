"""A backend for the CPU key, whose kernels are Python functions that the gate can call too."""

import ctypes
from types import SimpleNamespace

import pytest
import toy_ops

from native_core.kit import table
from native_core.kit.kernels import Kernel, KernelMemo
from native_core.plugin import Backend, KernelUnavailable
from native_core.routing.startup import active_registry
from native_core.torch_private.tensors import address


class Argument(ctypes.Structure):
    _fields_ = [("type", ctypes.c_int32), ("padding", ctypes.c_int32), ("value", ctypes.c_int64)]

    def read(self):
        word = ctypes.c_int64(self.value)
        return ctypes.c_double.from_buffer(word).value if self.type == 3 else word.value


LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(Argument), ctypes.c_int32)


class Simulated(Backend):
    """`execute(spec, arguments)` stands for a launch. If it returns True, the launch has failed."""

    def __init__(self, name, execute, device=None):
        self.name, self.execute, self.device = name, execute, device
        self.memo = KernelMemo(name, lambda index: None, self.load)
        self.callbacks = []

    def describe(self, index):
        return self.device

    def kernels(self):
        return self.memo

    def load(self, spec, place):
        def launch(index, *arguments):
            if self.execute(spec, list(arguments)):
                raise KernelUnavailable("the launch failed")

        @LAUNCH
        def from_gate(_, arguments, count):
            return bool(self.execute(spec, [a.read() for a in arguments[: count - 1]]))  # no stream

        self.callbacks.append(from_gate)
        return Kernel(launch, address, ctypes.cast(from_gate, ctypes.c_void_p).value)


@pytest.fixture
def free_slots():
    """All keys share a composite's slot, so the installed packages must leave it to the test."""
    installed = active_registry()
    routes = [route for route in installed.routes.values() if route.composite and route.library]
    for route in routes:
        route.uninstall()
    yield
    if routes:
        installed.refresh()


@pytest.fixture
def simulate(registry, gate):
    """`simulate(ops, execute)` registers ops at the CPU key, and returns their backend."""

    def install(ops, execute, name="toy", device=None):
        registry.backends[name] = backend = Simulated(name, execute, device)
        table.register(ops, "CPU")
        return backend

    return install


@pytest.fixture
def toy_backend():
    """It runs the kernels of toy_ops.py. No op is registered, and no gate is asked for."""
    return Simulated("toy", lambda spec, arguments: getattr(toy_ops, spec.name)(*arguments))


@pytest.fixture
def toy(simulate):
    """The ops of toy_ops.py. `launches` lists the kernels run, and those in `failing` fail."""
    toy = SimpleNamespace(launches=[], failing=set(), plans=toy_ops.PLANS, ops=toy_ops.OPS)
    toy.plans.clear()

    def execute(spec, arguments):
        toy.launches.append(spec.name)
        return spec.name in toy.failing or getattr(toy_ops, spec.name)(*arguments)

    toy.backend = simulate(toy_ops.OPS, execute)
    return toy
