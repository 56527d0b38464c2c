"""Which calls benchmarks/cliffs.py allows the wider slack."""

import runpy
from pathlib import Path

import pytest

from native_core.plugin import Workload

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
CUDNN = "aten.cudnn_batch_norm(x, w, w, w, w, {}, 0.1, 1e-5)"
BACKWARD = "aten.native_batch_norm_backward(x, x, *[w] * 5, {}, 1e-5, [{}, True, True])"


@pytest.mark.parametrize(
    "family, shape, call, slack",
    [
        ("softmax", (4, 8), "x.softmax(1)", 1.0),
        ("scan", (8,), "x.cumsum(0)", 1.0),
        ("scan", (8,), "x.long().cumsum(0)", 0.3),
        ("scan", (4, 8), "x.cumsum(1)", 0.3),
        ("batchnorm", (4, 8, 5), "F.instance_norm(x)", 1.0),
        ("batchnorm", (4, 8, 5), "F.batch_norm(x, w, w, w, w, True)", 0.3),
        ("batchnorm", (4, 8, 5), "F.batch_norm(x, w, w, w, w, False)", 0.3),
        ("batchnorm", (1, 5, 8), "F.batch_norm(x.mT, w, w, w, w, True)", 0.3),
        ("batchnorm", (4, 8, 5), CUDNN.format(True), 0.3),
        ("batchnorm", (4, 8, 5), CUDNN.format(False), 1.0),
        ("batchnorm", (4, 8, 5), "aten.cudnn_batch_norm_backward(x, x, *[w] * 5, 1e-5, w)", 0.3),
        ("batchnorm", (1, 8, 5), BACKWARD.format(True, True), 1.0),
        ("batchnorm", (4, 8, 5), BACKWARD.format(True, True), 0.3),
        ("batchnorm", (4, 8, 5), BACKWARD.format(False, True), 1.0),
        ("batchnorm", (4, 8, 5), BACKWARD.format(False, False), 0.3),
    ],
)
def test_slack(monkeypatch, family, shape, call, slack):
    monkeypatch.syspath_prepend(BENCHMARKS)
    slack_us = runpy.run_path(str(BENCHMARKS / "cliffs.py"))["slack_us"]
    case = Workload("", shape, "float32", call, setup="w = like(8)")
    assert slack_us(family, *case.prepare("meta")) == slack
