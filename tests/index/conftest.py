import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def ours(ours):
    """As the shared fixture, and no call is left to aten while its kernel compiles."""
    from native_core.runtime import compiling

    with compiling.wait_for_optional():
        yield ours
