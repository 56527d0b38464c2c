import pytest

from native_cutedsl.device import H100
from native_cutedsl.warm import typical_device

SCRIPT = """
import sys
from native_core.plugin import KernelUnavailable
from native_cutedsl.cache import KernelCache
from native_ops_topk.cuda.spec import RegisterSpec
try:
    KernelCache().find(RegisterSpec("float32", True, 4, 2, 2, 1), sys.argv[1])
    print("found")
except KernelUnavailable:
    print("fell back")
sys.exit(0)
"""


def test_an_arch_stands_for_a_typical_device():
    assert typical_device("sm_90") == typical_device("sm_90a") == H100
    assert typical_device("sm_120")[:2] == ("sm_120", 120)


@pytest.mark.parametrize("arch, why", [("sm_75", "older than"), ("hopper", "not an arch")])
def test_other_arches_are_refused(arch, why):
    with pytest.raises(ValueError, match=why):
        typical_device(arch)


@pytest.mark.compiles
def test_warm_compiles_what_a_script_uses(python, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    options = {"NATIVE_OPS_CACHE_DIR": str(tmp_path / "cache"), "NATIVE_OPS_GATE": "0"}
    assert (
        "fell back"
        in python.run("-m", "native_core", "warm", "script.py", "sm_80", **options).stdout
    )
    assert "found" in python.run("script.py", "sm_80", NATIVE_OPS_COMPILE="never", **options).stdout


@pytest.mark.compiles
def test_warm_compiles_the_common_set_for_an_arch(python, tmp_path):
    python.code(
        """
        from native_core.plugin import settings
        from native_core.tools.cli import main
        from native_cutedsl import warm
        common = sorted(warm.common_specs("cutedsl", warm.PREBUILT["sm_100"]), key=repr)
        assert "native_ops_topk" in {type(spec).__module__.partition(".")[0] for spec in common}
        warm.common_specs = lambda backend, device: common[:1]
        assert main(["warm", "--arch", "sm_100"]) == 0
        assert len(list(settings.cache_dir.glob("cutedsl/*.so"))) == 1
        warm.all_specs = lambda backend, device: common[:2]
        assert main(["warm", "--all", "--arch", "sm_100"]) == 0
        assert len(list(settings.cache_dir.glob("cutedsl/*.so"))) == 2
        assert main(["warm", "--arch", "sm_70"]) == 1
        assert main(["warm", "--arch", "sm_999"]) == 1
        """,
        NATIVE_OPS_CACHE_DIR=str(tmp_path / "cache"),
        NATIVE_OPS_GATE="0",
    )
