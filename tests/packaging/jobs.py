"""What test_install.py runs inside an install: `python jobs.py NAME` prints a result as JSON.

Without a GPU, a job goes as far as planning a call and compiling its kernel.
"""

import contextlib
import json
import sys
import tempfile
import warnings
from array import array
from pathlib import Path

import torch


def dispatch_table():
    return "".join(torch._C._dispatch_dump(f"aten::{op}") for op in ("topk", "sum.dim_IntList"))


def warnings_of_gpu_calls():
    from native_core import activate

    activate()  # without a GPU, CUDA never starts and installs the routers
    x = torch.randn(8, device="cuda" if torch.cuda.is_available() else "cpu")
    gpu = torch.DispatchKeySet(torch.DispatchKey.CUDA)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            # Our kernel declines, and without a GPU the stock one then raises.
            with contextlib.suppress(*([] if x.is_cuda else [RuntimeError])):
                torch.ops.aten.topk.default.redispatch(gpu, x, 2)
    return [str(warning.message) for warning in caught if "native-ops" in str(warning.message)]


def _on_nvidia(call):
    """The ops that are overridden, and how many kernels `call` left in an empty cache."""
    assert "native_core" in sys.modules, "importing torch did not start native-ops"
    import native_core
    from native_core.kit.common import plans_of
    from native_core.plugin import settings
    from native_core.runtime import compiling
    from native_cutedsl.cache import KernelCache
    from native_cutedsl.device import H100

    assert Path(native_core.__file__).is_relative_to(sys.prefix)
    assert native_core.available_dsls == ["cutedsl"]
    with tempfile.TemporaryDirectory() as cache, compiling.wait_for_optional():
        settings.cache_dir, settings.force = Path(cache), True
        (plan,) = plans_of(call, torch.empty(4096, 256, device="meta"), "cutedsl", H100, force=True)
        KernelCache().find(plan.launches[0].spec, "sm_90")
        kernels = len(list(settings.cache_dir.glob("cutedsl/*.so")))
        if torch.cuda.is_available():
            x = torch.randn(4096, 256)
            assert native_core.explain(call, x.cuda())[0].backend == "cutedsl"
            torch.testing.assert_close(call(x.cuda()).cpu(), call(x), rtol=1e-4, atol=1e-4)
    return {"ops": native_core.get_dsl_operations("cutedsl"), "kernels": kernels}


def topk_on_nvidia():
    return _on_nvidia(lambda x: x.topk(8).values)


def sum_on_nvidia():
    from native_core import activate

    activate()
    return _on_nvidia(lambda x: x.sum(1)) | {"table": dispatch_table()}


def softmax_on_nvidia():
    return _on_nvidia(lambda x: x.softmax(1))


def sort_on_nvidia():
    return _on_nvidia(lambda x: x.sort(1).values)


def scan_on_nvidia():
    return _on_nvidia(lambda x: x.cumsum(1))


def index_on_nvidia():
    return _on_nvidia(lambda x: x.flip(1))


def image_on_nvidia():
    return _on_nvidia(lambda x: torch.nn.functional.avg_pool2d(x.view(1, 16, len(x), -1), 2))


def pointwise_on_nvidia():
    return _with_the_gate(lambda x: x * x[0])


def optim_on_nvidia():
    return _with_the_gate(lambda x: torch._foreach_norm([x])[0])


def _with_the_gate(call):
    """For ops that are installed only with it."""
    if torch.cuda.is_available():
        from native_core.gate.build import build

        build([])
        torch.cuda.init()
    return _on_nvidia(call)


def launch_prebuilt():
    """Call each op package's first prebuilt kernel, with the arguments that its own error names."""
    import re
    from importlib import import_module
    from importlib.util import find_spec

    from native_core.kit.common import listed_specs
    from native_core.kit.replaying import has_gate
    from native_cutedsl import archives
    from native_cutedsl.cache import KernelCache
    from native_cutedsl.device import H100

    table, packages = array("q", [1] * 1024), [path.stem for path in archives.installed()]
    for package in packages:
        assert Path(import_module(package).__file__).is_relative_to(sys.prefix)
        specs = listed_specs(import_module(f"{package}.ops").OPS, "cutedsl", H100)
        spec = min(specs, key=repr)
        assert KernelCache().find(spec, "sm_90").address
        launch = archives.load(spec, "sm_90").function
        try:
            launch()
        except RuntimeError as error:
            kinds = re.findall(r"\w+: (\w+)", str(error).partition("(")[2])
        # Only the table of sizes is read on the host, and any address may stand for a tensor.
        numbers = {"int64": table.buffer_info()[0], "int32": 1, "float32": 1.0, "float64": 1.0}
        launch(*(numbers[kind] for kind in kinds[:-1]), 77)
    return {
        "packages": [package.replace("_", "-") for package in packages],
        "gate": has_gate(),
        "compilers": [name for name in ("cutlass", "tvm_ffi") if find_spec(name)],
    }


def topk_on_amd():
    """Compiling needs ROCm's linker, so this stops at building the kernel in FlyDSL."""
    from native_core.kit.common import plans_of
    from native_flydsl.device import MI355X

    x = torch.empty(4096, 1024, device="meta")
    (chosen,) = plans_of(lambda x: x.topk(8), x, "flydsl", MI355X)
    chosen.launches[0].spec.build()
    return chosen.kernel


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
