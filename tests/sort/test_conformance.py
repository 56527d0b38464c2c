"""The conformance suite, on each kernel and each op."""

import pytest

from native_core.kit.conformance import Conformance
from native_core.plugin import Workload
from native_ops_sort.ops import OPS

pytestmark = pytest.mark.gpu

_SORT = "aten.sort.stable(x, stable=True, dim={}, descending={})".format


class TestSorts(Conformance):
    ops = OPS
    samples = [
        Workload("counted", (301, 9), "float32", _SORT(1, True)),
        Workload("held", (70, 1027), "bfloat16", _SORT(1, False)),
        Workload("held columns", (197, 40), "int64", _SORT(0, False), high=50),
        Workload("buckets", (2, 40_001), "float32", _SORT(1, True)),
        Workload("onesweep", (2, 40_001), "int32", _SORT(1, True)),
        Workload("default", (70, 300), "int16", "x.sort()"),
        Workload("network", (9, 300), "float16", "x.kthvalue(3, 0)"),
        Workload("narrowing", (70, 1027), "int32", "x.median(1, keepdim=True)"),
        Workload("bracket", (2, 70_001), "float32", "x.nanmedian(1)"),
        Workload("whole", (3, 70_001), "bfloat16", "x.median()"),
        Workload("quantile", (70, 300), "float32", "x.quantile(0.3, 1)"),
        Workload(
            "quantiles",
            (2, 70_001),
            "float32",
            "x.nanquantile(q, 1, interpolation='nearest')",
            setup="q = like(3).sigmoid()",
        ),
    ]
    errors = [
        Workload("", (4, 6), "float32", call)
        for call in (
            "x.sort(2)",
            "x[:, :0].sort(1)",
            "x[:, :1].sort(1)",
            "x[0, 0].sort(0)",
            "x.double().sort(stable=True)",
            "x.cfloat().sort()",
            "torch.sort(x, out=(x.new_empty(0), x.new_empty(0)))",
            "x.kthvalue(0)",
            "x.kthvalue(7)",
            "x.kthvalue(1, 2)",
            "x.bool().kthvalue(1)",
            "x[:, :0].median(1)",
            "x[:0].median()",
            "x[:0].nanmedian(1)",
            "x.median(-3)",
            "x.quantile(1.5)",
            "x.quantile(float('nan'))",
            "x.quantile(0.5, 2)",
            "x.quantile(0.5, interpolation='cubic')",
            "x[:0].quantile(0.5)",
            "x.half().quantile(0.5)",
            "x.quantile(x.sigmoid())",
            "x.quantile(x[0].sigmoid().double())",
            "x.quantile(x[0].sigmoid().cpu())",
            "x.nanquantile(x[0, :0])",
        )
    ]
    opinfo = ["sort", "argsort", "msort", *(op.name for op in OPS[1:])]
