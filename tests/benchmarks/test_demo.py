"""The README's demo, as it runs without a GPU. Other tests compile and emulate its kernels."""

import pytest
import torch

from native_core.kit.workloads import installed_workloads


@pytest.mark.any_torch
def test_it_plans_two_calls_of_each_family(monkeypatch, capsys):
    import demo

    compiled = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(demo, "precompile", lambda specs, arch: compiled.extend(specs))
    monkeypatch.setattr(demo, "find_spec", lambda name: None)
    monkeypatch.setenv("COLUMNS", "400")
    demo.main()
    shown = capsys.readouterr().out
    for family in {family for family, _ in installed_workloads()} - {"loss"}:
        assert shown.count(f"│ {family} ") == 2, family
    assert compiled and f"Their {len(compiled)} kernels were ready" in shown
