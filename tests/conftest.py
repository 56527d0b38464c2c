import contextlib
import ctypes
import functools
import gc
import importlib
import inspect
import os
import re
import signal
import struct
import subprocess
import sys
import textwrap
import time
import types
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from native_core import controls
from native_core.base import prebuilt, warn
from native_core.gate import build, link
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.replaying import assert_same_bits, in_gate, in_python
from native_core.kit.table import Op
from native_core.plugin import installed_backends, settings, torch_platform
from native_core.routing import startup
from native_core.routing.registry import Registry

hypothesis_settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
hypothesis_settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would its children. Some tests wait for one.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Importing both CuTeDSL and FlyDSL aborts the process. Where both are installed, the AMD tests run
# only when they are named on the command line.
collect_ignore = ["flydsl", "topk_rocm"] if find_spec("cutlass") and find_spec("flydsl") else []

# The ops whose signatures the gate takes unboxed.
INSTALLED = list(startup.active_registry().ops)
ONLY_IN_TESTS = [
    *(Op(name, {}) for name in ("cross_entropy_loss", "upsample_nearest1d")),
    Op("_foreach_neg_", {}),
]

# What plans know of other GPUs: compute capability, SMs, and KiB of shared memory for a block.
OTHER_GPUS = {"A100": (80, 108, 163), "RTX4090": (89, 128, 99), "RTX5090": (120, 170, 99)}


def pytest_addoption(parser):
    parser.addoption("--plans-of", choices=OTHER_GPUS, help="run this GPU's plans on the one here")


def plan_for(gpu):
    """The kernels are still compiled for the GPU at hand, which must be able to run them all."""
    from native_cutedsl import device

    resolve, (capability, sms, kib) = device.resolve, OTHER_GPUS[gpu]
    device.resolve = lambda *real: device.Device(resolve(*real).arch, capability, sms, kib * 1024)
    device.describe.cache_clear()


def pytest_collection_modifyitems(config, items):
    """Skipping thousands of tests one by one would take half a minute."""
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[it for it in items if it.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks torch, the DSL and thousands of tests


def pytest_report_header():
    lines = [f"tests/{name} runs only when named, without the rest" for name in collect_ignore]
    return lines if torch.cuda.is_available() else [*lines, "no GPU, so its tests are left out"]


@functools.cache
def missing_for_gpu_tests(plans_of):
    if torch_platform() != "cuda" or not torch.cuda.is_available():
        return "needs an NVIDIA GPU"
    backend = installed_backends().get("cutedsl")
    if backend is None:
        return "needs native-cutedsl"
    if obstacle := backend.obstacle():
        return f"needs a usable CuTeDSL: {obstacle.why}"
    if plans_of:
        plan_for(plans_of)
    torch.compiler.config.force_cudagraph_gc = True  # a graph freed in a capture would spoil it
    build.build(INSTALLED)  # every GPU test covers the gate's replay too
    torch.cuda.init()  # which looks for the gate, so before a fixture moves the cache
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        plans_of = item.config.getoption("plans_of")
        if missing := missing_for_gpu_tests(plans_of):
            pytest.skip(missing)
        if plans_of and "python" in item.fixturenames:
            pytest.skip("starts a process, which --plans-of does not reach")


@pytest.fixture(autouse=True)
def pointwise_is_off(request):
    """A GPU test accounts for every routed call, and would hear of its own copies and casts."""
    ops = startup.active_registry().ops if request.node.get_closest_marker("gpu") else ()
    names = [op.name for op in ops if op.screens_below]
    with controls.operations_disabled(*names) if names else contextlib.nullcontext():
        yield


@pytest.fixture
def registry(monkeypatch):
    """An empty registry behind the public API. Tests use the CPU key, which the real one leaves."""
    fresh = Registry()
    monkeypatch.setattr(startup, "_registry", fresh)
    monkeypatch.setattr(warn, "_issued", {})
    yield fresh
    fresh.uninstall()


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A cache folder that holds the gate. Parallel workers share it."""
    shared = tmp_path_factory.getbasetemp()
    folder = (shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared) / "gate-cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(settings, "cache_dir", folder)
        build.build([*INSTALLED, *ONLY_IN_TESTS])
    return folder


@pytest.fixture
def reload(monkeypatch):
    """Look for the gate in a cache folder, as a new process would."""

    def look_in(folder):
        monkeypatch.setattr(settings, "cache_dir", folder)
        monkeypatch.setattr(link, "library", functools.cache(link.library.__wrapped__))
        return link.library()

    yield look_in
    # A program loads the gate once. Left to pile up, these make each change of a setting quadratic.
    link._loaded[:] = {code._handle: code for code in link._loaded}.values()
    settings.observers[:] = dict.fromkeys(settings.observers)


@pytest.fixture
def gate(built, reload):
    """Routers that are installed from now on get a gate."""
    assert isinstance(reload(built), ctypes.CDLL)


@pytest.fixture
def fresh_dynamo():
    from torch._inductor import config

    torch._dynamo.reset()
    # Worker processes, probing for vector instructions and precompiling headers take most of a
    # minute, and repay none of it on kernels this small.
    quick = {"compile_threads": 1, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    with config.patch(quick):
        yield
    torch._dynamo.reset()


@pytest.fixture
def force(monkeypatch):
    """Ignore the speed thresholds, as NATIVE_OPS_FORCE=1 does."""
    monkeypatch.setattr(settings, "force", True)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def ours(force, monkeypatch):
    """`op(*args)`, having asserted that it keeps the promise, and that our kernel computed it,
    with the same bits from Python and from the gate."""

    def run(op, *args, **kwargs):
        call = functools.partial(op, *args, **kwargs)
        with monkeypatch.context() as patch:
            patch.setattr(settings, "check", True)
            result = in_python(call)
        assert_same_bits(in_gate(call), result)
        return result

    return run


@pytest.fixture
def race():
    """Run `work` on eight threads, while this one goes in and out of the context `switch()`."""

    def run(work, switch):
        with ThreadPoolExecutor(8) as pool:
            workers = [pool.submit(work) for _ in range(8)]
            while not all(worker.done() for worker in workers):
                with switch():
                    time.sleep(0.002)
                time.sleep(0.02)
        for worker in workers:
            worker.result()

    return run


@pytest.fixture
def python(tmp_path):
    """Run a fresh interpreter, which sees the plug-ins made by `python.plugin`.

    A finaliser or a thread that raises leaves the exit status at 0, so stderr is checked too. A
    traceback is expected only with `traceback=True`, or from a process that ends with an error.
    """
    site = tmp_path / "site"
    site.mkdir()

    def run(*argv, returncode=0, traceback=False, **variables):
        env = {k: v for k, v in os.environ.items() if not k.startswith("NATIVE_OPS_")}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), env.get("PYTHONPATH")]))
        done = subprocess.run(
            [sys.executable, *map(str, argv)],
            env=env | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == returncode, done.stdout + done.stderr
        if not traceback:
            assert "Exception ignored" not in done.stderr, done.stderr
            assert returncode > 0 or "Traceback (most recent" not in done.stderr, done.stderr
        return done

    def code(source, *argv, **options):
        return run("-c", textwrap.dedent(source), *argv, **options)

    def plugin(name, source, **groups):
        """Install a module, with entry points such as `ops="register"`."""
        (site / f"{name}.py").write_text(textwrap.dedent(source))
        info = site / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        sections = (f"[native_ops.{g}]\n{name} = {name}:{attr}\n" for g, attr in groups.items())
        (info / "entry_points.txt").write_text("".join(sections))

    def hide_prebuilt():
        """From child processes too: a module comes before a namespace package of its name."""
        (site / f"{prebuilt.PACKAGE}.py").touch()

    # `import start_cuda` takes torch through its own start-up of CUDA, with or without a driver.
    (site / "start_cuda.py").write_text(
        "import torch\n"
        "if not torch.cuda.is_available():\n"
        "    torch._C._cuda_init = lambda: None\n"
        "torch.cuda.init()\n"
    )
    return types.SimpleNamespace(
        run=run, code=code, plugin=plugin, hide_prebuilt=hide_prebuilt, site=site
    )


class Cubin:
    """The GPU code that a compiled file holds. `registers` and `stack` are its kernels' most."""

    def __init__(self, path):
        content = path.read_bytes()
        (start,) = [
            m.start() for m in re.finditer(rb"(?s)\x7fELF.{14}\xbe\x00", content)
        ]  # EM_CUDA
        elf = content[start:]
        self.arch = f"sm_{elf[48 if elf[8] < 8 else 49]}"  # version 8 of the ABI moved it

        table, count, names = struct.unpack_from("<Q12xHH", elf, 40)
        headers = [struct.unpack_from("<I20xQQ", elf, table + 64 * i) for i in range(count)]
        self.sections = {
            elf[headers[names][1] + name :].partition(b"\0")[0].decode(): elf[at : at + size]
            for name, at, size in headers
        }
        self.symbols = self.sections[".strtab"].decode().split("\0")
        self.kernels = [name[6:] for name in self.sections if name.startswith(".text.")]
        self.registers, self.stack = self.most(0x2F), self.most(0x11)

    def most(self, attribute):
        """Each record is a format, the attribute, a length, a kernel's symbol and the value."""
        record = b"(?s)" + re.escape(bytes([4, attribute, 8, 0])) + b"....(....)"
        return max(
            int.from_bytes(v, "little") for v in re.findall(record, self.sections[".nv.info"])
        )


@pytest.fixture
def cubin_of():
    return Cubin


@pytest.fixture(scope="session")
def shim_library(tmp_path_factory):
    from native_cutedsl import shim

    shim.build_at(path := tmp_path_factory.mktemp("shim") / "shim.so")
    return path


# Bytes for each thread. A few spilled registers pass, but not an array that has left the registers.
MOST_STACK = 96


@pytest.fixture
def assert_compiles(shim_library, tmp_path):
    """Compile each spec as for a prebuilt wheel, and check its code. Gives the `Cubin`s."""
    from native_cutedsl.build import SHIM_NAME, compile_spec, find_linker, save

    def check(spec, arch):
        save(compile_spec(spec, arch), path := tmp_path / "kernel.so", find_linker(), shim_library)
        assert SHIM_NAME.encode() in path.read_bytes(), f"{spec} needs CuTeDSL's runtime"
        cubin = Cubin(path)
        assert cubin.arch == arch and cubin.kernels, spec
        assert cubin.stack <= MOST_STACK, spec
        return cubin

    def check_all(specs, arch):
        cubins = [check(spec, arch) for spec in specs]
        assert cubins, "there is nothing to compile"
        return cubins

    return check_all


@pytest.fixture
def assert_fits_its_kernel():
    """A plan's launch has the arguments that its kernel takes. Otherwise every call falls back."""

    def check(launch):
        *parameters, _ = inspect.signature(launch.spec.build(), eval_str=True).parameters.values()
        assert len(parameters) == len(launch.arguments), launch
        for parameter, argument in zip(parameters, launch.arguments, strict=True):
            takes = parameter.annotation.__name__
            if isinstance(argument, float):
                assert takes.startswith("Float"), (parameter, launch)
            elif not isinstance(argument, int):
                assert takes == "Int64", (parameter, launch)  # an address

    return check


def fields_of(value, name=None):
    """The name and the value of each field of a spec, however deep it lies."""
    if isinstance(value, tuple) and not hasattr(value, "_asdict"):
        return [(f"len({name})", len(value)), *((name, item) for item in dict.fromkeys(value))]
    fields = value._asdict() if isinstance(value, tuple) else getattr(value, "__dict__", None)
    if fields is None:
        return [(name, value)]
    return [pair for key, inner in fields.items() for pair in fields_of(inner, key)]


def features_of(spec, arch):
    fields = fields_of(spec)
    dtypes = [(name, value) for name, value in fields if value in ITEMSIZE]
    options = [field for field in fields if field not in dtypes]
    sizes = [(name, ITEMSIZE[dtype]) for name, dtype in dtypes]
    of_its_kind = arch, *sizes, *options
    return {*dtypes, *((type(spec), feature) for feature in of_its_kind)}


@pytest.fixture(scope="session")
def covering():
    """A few of the kernels that a package lists for `arch`. Over the three architectures they have
    each dtype, and each kind of kernel has each architecture, element size and option."""
    from native_core.kit.common import listed_specs
    from native_cutedsl.device import A100, B200, H100

    @functools.cache
    def choose(package):
        ops, chosen = importlib.import_module(f"{package}.ops").OPS, []
        new = {
            (spec, gpu.arch): features_of(spec, gpu.arch)
            for gpu in (H100, A100, B200)
            for spec in sorted(listed_specs(ops, "cutedsl", gpu), key=repr)
        }
        while new:
            chosen.append(best := max(new, key=lambda key: len(new[key])))
            new = {key: rest for key, old in new.items() if (rest := old - new[best])}
        return chosen

    return lambda package, arch: [spec for spec, its in choose(package) if its == arch]


@pytest.fixture(scope="session")
def stand_in_driver(tmp_path_factory):
    """A folder for LD_LIBRARY_PATH, whose libcuda.so.1 is built from stand_in_driver.c."""
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).parent / "stand_in_driver.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    return str(folder)
