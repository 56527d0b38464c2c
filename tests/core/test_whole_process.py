"""A program from `import torch` to its exit. `hatch run torch-range:test` adds the torch releases
that the rest of the suite does not run on."""

import pytest


def test_a_program_that_only_imports_torch_is_silent(python):
    done = python.code("import sys, torch; print('native_core' in sys.modules)")
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_program_with_routed_calls_is_right_and_silent(python):
    source = """
        import torch, native_core, start_cuda
        from native_core.routing.startup import active_registry

        routes = active_registry().routes.values()
        taken = [r for r in routes if not (r.is_only_for_gate or r.overrides[0].op.needs_gate)]
        assert taken and taken == [route for route in routes if route.library]
        native_core.set_batch_invariant(True)
        covered = [route for route in routes if route.overrides[0].op.invariant]
        assert any(route not in taken for route in covered)
        assert all(route.library for route in covered)

        native_core.register_op_override("mine", "aten", "neg", "CPU", torch.is_tensor, torch.abs)
        native_core.register_op_override("mine", "aten", "add.Tensor", "CPU", print, print)
        x = torch.ones(())
        assert -x == 1
        # Each of these two uses an op that we define, and that torch removes at exit.
        assert x + 1.5 == 2.5
        assert torch.ops._native_ops.aten__neg__default(x) == 1
        print(native_core.stats()["accepted"])
    """
    done = python.code(source, NATIVE_OPS_GATE="0")
    assert (done.stdout, done.stderr) == ("{'neg': {'abs': 2}}\n", "")


@pytest.mark.parametrize(
    "source",
    [
        "import atexit; atexit.register(lambda: 1 / 0)",
        "import threading; threading.Thread(target=lambda: 1 / 0).start()",
    ],
    ids=["at exit", "in a thread"],
)
def test_the_python_fixture_fails_on_a_traceback_that_leaves_the_status_at_zero(python, source):
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        python.code(source)
    assert "ZeroDivisionError" in python.code(source, traceback=True).stderr
