"""Whatever is wrong with the DSL or the GPU, a call gets aten's result and one clear warning.

Without a GPU, the NVIDIA top-k is registered at the CPU key and told that it has an H100.
"""

import json

import pytest

PROGRAM = """
import json, pathlib, sys, types, warnings
import torch, native_core
from native_cutedsl import compiler as detection
from packaging.version import Version

device = sys.argv[1]
gpu = dict(name="GPU", major=9, minor=0, multi_processor_count=132)
gpu["shared_memory_per_block_optin"] = 227 * 1024
if device == "cpu":
    from native_core.kit import table
    from native_ops_topk.ops import OPS
    table.register(OPS, "CPU")

def version(dsl):
    real = detection.installed_version
    detection.installed_version = lambda name: dsl if "cutlass" in name else real(name)

def compiler(source):
    # A stand-in, which the compiler's process finds too.
    pathlib.Path("site/cutlass.py").write_text(source)
    sys.path.insert(0, str(pathlib.Path("site").resolve()))

x = torch.randperm(40_000, device=device).view(4, -1).float()
torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(**gpu)
{fault}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for k in (5, 5, 2000, 9999):
        assert torch.equal(x.topk(k).values, x.sort(descending=True).values[:, :k])
assert not native_core.stats()["accepted"]
print(json.dumps([str(w.message) for w in caught if "native-ops" in str(w.message)]))
"""

FAULTS = {
    "missing": ("version(None)", "CuTeDSL is not installed. To fix it: pip install"),
    "too old": ("version(Version('3.0'))", "3.0 is outside the supported range"),
    "too new": ("version(Version('99.0'))", "99.0 is outside the supported range"),
    "broken at import": ("compiler('1 / 0')", "could not compile a kernel: ZeroDivisionError"),
    "crashing": ("compiler('import os; os.kill(os.getpid(), 9)')", "compiler's process died"),
    "old GPU": ("gpu.update(major=7, minor=5)", "sm_75 is older than sm_80"),
    "unknown GPU": ("gpu.update(major=99)", "could not compile"),
}


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.compiles), pytest.param("cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("fault, words", FAULTS.values(), ids=FAULTS)
def test_falls_back_with_one_warning(python, tmp_path, device, fault, words):
    options = {"NATIVE_OPS_CACHE_DIR": str(tmp_path / "cache"), "NATIVE_OPS_GATE": "0"}
    python.hide_prebuilt()
    done = python.code(PROGRAM.format(fault=fault), device, **options)
    (warning,) = json.loads(done.stdout.splitlines()[-1])
    assert words in warning


def test_forked_workers_after_import(python):
    python.code(
        """
        import torch
        data = torch.arange(64.0).view(8, 8)
        loader = torch.utils.data.DataLoader(
            data, 4, num_workers=2, multiprocessing_context="fork", timeout=60,
            collate_fn=lambda rows: torch.stack(rows).topk(1).values.sum(),
        )
        assert not torch.cuda.is_initialized()
        assert [int(total) for total in loader] == [76, 204]
        """
    )
