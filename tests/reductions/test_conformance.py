"""The conformance suite, on each kernel and each number of results."""

import pytest

from native_core.kit.conformance import Conformance
from native_core.plugin import Workload
from native_ops_reductions.ops import OPS

pytestmark = pytest.mark.gpu


class TestReductions(Conformance):
    ops = OPS
    samples = [
        Workload("short", (301, 16), "float32", "x.amax(1)"),
        Workload("staged", (1501, 3), "float32", "torch.linalg.vector_norm(x, dim=1)"),
        Workload("rows", (70, 1027), "bfloat16", "x.max(1, keepdim=True)"),
        Workload("rows+cluster", (9, 100_001), "float32", "x.argmax(1)"),
        Workload("rows+split", (9, 600_001), "float32", "x.var(1, correction=0.5)"),
        Workload("columns", (21, 1024), "bfloat16", "torch.aminmax(x, dim=0)"),
        Workload("columns+split", (40003, 24), "float32", "x.sum(0)"),
    ]
    errors = [
        Workload("", (4, 6), "float32", call)
        for call in (
            "x[:, :0].sum(1)",
            "x[:, :0].amax(1)",
            "x[:0].argmax(1)",
            "x.sum(2)",
            "x.sum((0, -2))",
            "x.long().mean(1)",
            "x.bool().argmax(1)",
            "x.var(1, correction=6)",
            "x.any(())",
            "x.cfloat().sum(1)",
            "torch.linalg.vector_norm(x, 2j)",
            "torch.linalg.vector_norm(x, dtype=torch.float16)",
            "torch.sum(x, 1, out=x.new_empty(4, dtype=torch.float64))",
            "torch.sum(x, 1, out=x.new_empty(8)[::2])",
            "torch.sum(x, 1, out=x.new_empty(5))",
            "torch.sum(x, 1, out=torch.empty(4))",
            "torch.argmax(x, 1, out=x.new_empty(4))",
            "torch.aminmax(x, dim=1, out=(x.new_empty(0),) * 2)[0].shape and x",
        )
    ]
    opinfo = [op.name.replace("linalg_", "linalg.") for op in OPS]
