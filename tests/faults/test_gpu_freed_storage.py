"""Tensors whose storage is freed, as FSDP and offloading leave them, on the installed ops."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from native_core.gate import link
from native_core.kit.replaying import accepted, assert_same_bits, in_both, in_gate

pytestmark = pytest.mark.gpu

# Only calls for which aten checks its pointers. The others would end the CUDA context.
CALLS = {
    "layer_norm weight": lambda x, w: (partial(functional.layer_norm, x, w.shape, w), w),
    "log_softmax": lambda x, w: (partial(x.log_softmax, 1), x),
    "cumsum": lambda x, w: (partial(x.cumsum, 1), x),
}


@pytest.mark.parametrize("is_recorded", [False, True], ids=["first call", "after a replay"])
@pytest.mark.parametrize("name", list(CALLS))
def test_a_freed_operand_gets_atens_error(force, name, is_recorded):
    call, tensor = CALLS[name](*(torch.randn(s, device="cuda") for s in ([64, 4096], [4096])))
    values, expected = tensor.clone(), in_both(call)
    if not is_recorded:
        link.forget()
    tensor.untyped_storage().resize_(0)
    before = accepted()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="not allocated|storage"):
            call()
    assert accepted() == before

    tensor.untyped_storage().resize_(values.nbytes)
    tensor.copy_(values)
    assert_same_bits(in_gate(call), expected)
