"""The NATIVE_OPS_* environment variables."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

CompilePolicy = Literal["allow", "warn", "background", "never"]

_PREFIX = "NATIVE_OPS_"
_POLICIES: dict[str, CompilePolicy] = {policy: policy for policy in get_args(CompilePolicy)}
_FLAGS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


class Settings:
    """The variables as read at start-up. Assigning to an attribute takes effect at once."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        #: Called after each assignment.
        self.observers: list[Callable[[], None]] = []
        self.variables = {k: v for k, v in environ.items() if k.startswith(_PREFIX) and v}
        #: What was not understood; activation turns each into a warning.
        self.complaints: list[str] = []

        self.force = _FLAGS[self._choice("FORCE", _FLAGS, "0")]
        self.check = _FLAGS[self._choice("CHECK", _FLAGS, "0")]
        #: Only the start-up value: `native_core.set_batch_invariant` is the switch.
        self.starts_invariant = _FLAGS[self._choice("BATCH_INVARIANT", _FLAGS, "0")]
        self.skip_version_check = _FLAGS[self._choice("SKIP_VERSION_CHECK", _FLAGS, "0")]
        self.gate = _FLAGS[self._choice("GATE", _FLAGS, "1")]
        self.compile = _POLICIES[self._choice("COMPILE", _POLICIES, "allow")]
        names = self.variables.get(_PREFIX + "DISABLE", "").split(",")
        self.disable = tuple(name.strip() for name in names if name.strip())
        report = self.variables.get(_PREFIX + "REPORT")
        self.report_dir = Path(os.path.expanduser(report)) if report else None

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        for observer in self.observers:
            observer()

    @cached_property
    def cache_dir(self) -> Path:
        if chosen := self.variables.get(_PREFIX + "CACHE_DIR"):
            # As in the shell, the `~name` of an unknown user stays as it is.
            return Path(os.path.expanduser(chosen))
        # Torch's own cache folder: this runs during `import torch`, which has no time for imports.
        from torch.hub import get_dir

        return Path(get_dir()).parent / "native-ops"

    def _choice(self, name: str, choices: Mapping[str, object], default: str) -> str:
        value = self.variables.get(_PREFIX + name, default)
        if (choice := value.strip().lower()) in choices:
            return choice
        self.complaints.append(
            f"ignoring {_PREFIX}{name}={value!r}: expected one of {', '.join(choices)}"
        )
        return default


settings = Settings(os.environ)
