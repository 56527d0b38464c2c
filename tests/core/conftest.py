import os
import subprocess
import sys
import textwrap
import types

import pytest
import torch

from native_core import activation, warn
from native_core.plugin import register_op_override
from native_core.registry import Registry


@pytest.fixture
def registry(monkeypatch):
    """An empty registry behind the public API. Tests use the CPU key, which the real one leaves."""
    fresh = Registry()
    monkeypatch.setattr(activation, "_registry", fresh)
    monkeypatch.setattr(warn, "_issued", {})
    yield fresh
    fresh.uninstall()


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


@pytest.fixture
def python(tmp_path):
    """Run a fresh interpreter, which sees the plug-ins made by `python.plugin`."""
    site = tmp_path / "site"
    site.mkdir()

    def run(*argv, returncode=0, **variables):
        env = {k: v for k, v in os.environ.items() if not k.startswith("NATIVE_OPS_")}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), env.get("PYTHONPATH")]))
        done = subprocess.run(
            [sys.executable, *map(str, argv)],
            env=env | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == returncode, done.stdout + done.stderr
        return done

    def code(source, *argv, **options):
        return run("-c", textwrap.dedent(source), *argv, **options)

    def plugin(name, source, **groups):
        """Install a module, with entry points such as `ops="register"`."""
        (site / f"{name}.py").write_text(textwrap.dedent(source))
        info = site / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        sections = (f"[native_ops.{g}]\n{name} = {name}:{attr}\n" for g, attr in groups.items())
        (info / "entry_points.txt").write_text("".join(sections))

    return types.SimpleNamespace(run=run, code=code, plugin=plugin, site=site)
