from native_core.kit.conformance import Conformance
from native_core.plugin import Workload
from native_ops_example.tril.ops import OPS


class TestTril(Conformance):
    ops = OPS
    samples = [
        Workload("batch", (3, 70, 25), "float32", "x.tril(-2)", setup="x = x.repeat(1, 1, 4)")
    ]
    errors = [Workload("vector", (8,), "float32", "x.tril()")]
