import pytest
import torch

from native_core.plugin import register_op_override


def stable_topk(x, k, dim=-1, largest=True, sorted=True):
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    plain = torch.contiguous_format
    return tuple(t.narrow(dim, 0, k).clone(memory_format=plain) for t in (values, indices))


@pytest.fixture
def override(registry):
    """`override(op)` registers a correct CPU kernel, and returns the list of calls that it got."""

    def register(op="topk", backend="mydsl", cond=lambda *a, **k: True, impl=None, **options):
        packet, _, overload = op.partition(".")
        aten = getattr(getattr(torch.ops.aten, packet), overload or "default")
        impl = impl or (stable_topk if op == "topk" else aten)
        calls = []

        def kernel(*args, **kwargs):
            calls.append((args, kwargs))
            return impl(*args, **kwargs)

        register_op_override(backend, "aten", op, "CPU", cond, kernel, **options)
        return calls

    return register
