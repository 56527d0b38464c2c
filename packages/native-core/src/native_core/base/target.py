"""Which kernel of the dispatcher an override replaces."""

from typing import NamedTuple


class Target(NamedTuple):
    """A slot of the dispatcher, such as ("aten", "topk.values", "CUDA")."""

    lib: str
    op: str
    key: str

    @property
    def qualified(self) -> str:
        return f"{self.lib}::{self.op}"

    @property
    def label(self) -> str:
        """The op as users name it in switches and read it in reports."""
        return self.op if self.lib == "aten" else self.qualified
