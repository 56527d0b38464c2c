"""Kernels compile for each generation of GPU, with none present."""

import re

import pytest

from native_core.kit.plan import Context
from native_cutedsl.build import compile_spec, find_linker, save
from native_cutedsl.device import A100, B200, H100
from native_ops_norm.ops import OPS
from native_ops_norm.variants import variants

pytestmark = pytest.mark.compiles


@pytest.mark.parametrize("number", range(len(OPS)), ids=lambda number: OPS[number].name)
@pytest.mark.parametrize("device", [A100, H100, B200], ids=lambda device: device.arch)
def test_a_share_of_each_ops_kernels(number, device):
    """The shares differ, so that between them the ops cover every kind of kernel."""
    specs = list(variants(Context(OPS[number].name, device)))
    for spec in specs[(number + device.sms) % 11 :: 11]:
        assert compile_spec(spec, device.arch) is not None


def test_each_launch_has_a_short_name_of_its_own(tmp_path):
    spec = next(s for s in variants(Context("_softmax", H100)) if s.finish == "split")
    save(compile_spec(spec, H100.arch), tmp_path / "kernel.so", find_linker(), None)
    names = set(re.findall(rb"\.text\.(\w+)_\d+\0", (tmp_path / "kernel.so").read_bytes()))
    steps = b"summarise", b"combine", b"write"
    assert names == {b"native_ops_norm_rows_%s_splits" % step for step in steps}
