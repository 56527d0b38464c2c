"""PyTorch's own samples for these ops and for top-k, with the speed gates off."""

import pytest
import torch

import native_core
from native_core.plugin import settings
from native_ops_reductions.overrides import OPS

pytestmark = pytest.mark.gpu

NAMES = [op.replace("linalg_", "linalg.") for op in OPS] + ["topk"]


@pytest.fixture(scope="module")
def op_db():
    pytest.importorskip("expecttest")
    # Importing it freezes torch.backends' flags for the rest of the process, unless bracketed.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def infos(op_db, name):
    found = [i for i in op_db if i.name == name and i.variant_test_name != "binary"]
    assert found
    return found


@pytest.mark.parametrize("name", NAMES)
def test_samples(name, op_db, force, monkeypatch):
    if name == "topk":
        pytest.importorskip("native_ops_topk")
    monkeypatch.setattr(settings, "check", True)  # so an accepted call raises if it is wrong
    records = []
    for info in infos(op_db, name):
        for dtype in {torch.float32, torch.bfloat16} & info.supported_dtypes("cuda"):
            for sample in info.sample_inputs("cuda", dtype):
                for form in (sample, sample.noncontiguous())[: 1 + (dtype == torch.float32)]:
                    records += native_core.explain(info.op, form.input, *form.args, **form.kwargs)
    assert any(record.kernel for record in records)
    assert not [r for r in records if "raised" in str(r.reason) or "compile" in str(r.reason)]


def test_error_inputs_still_raise(op_db, force):
    cases = [
        (info, case)
        for name in NAMES
        for info in infos(op_db, name)
        if info.error_inputs_func
        for case in info.error_inputs("cuda")
    ]
    assert cases
    for info, case in cases:
        sample = case.sample_input
        with pytest.raises(case.error_type, match=case.error_regex or None):
            info.op(sample.input, *sample.args, **sample.kwargs)
