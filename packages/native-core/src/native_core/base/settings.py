"""The NATIVE_OPS_* environment variables."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

from native_core.base.spelling import did_you_mean, nearest, unquoted, words, yes_or_no

CompilePolicy = Literal["allow", "warn", "background", "never"]

_PREFIX = "NATIVE_OPS_"
_POLICIES: dict[str, CompilePolicy] = {policy: policy for policy in get_args(CompilePolicy)}
_EVERYTHING = "all", "*"
#: The folder of NATIVE_OPS_REPORT=1, in the working folder.
_DEFAULT_REPORT_DIR = "native-ops-report"


class Settings:
    """The variables as read at start-up. Assigning to an attribute takes effect at once."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        #: Called after each assignment.
        self.observers: list[Callable[[], None]] = []
        given = {name: value for name, value in environ.items() if value}
        self.variables = {name: value for name, value in given.items() if name.startswith(_PREFIX)}
        #: What was not understood; the start-up turns each into a warning.
        self.complaints: list[str] = []
        self._known: list[str] = []

        self.force = self._flag("FORCE", False)
        self.check = self._flag("CHECK", False)
        #: Only the start-up value: `native_core.set_batch_invariant` is the switch.
        self.starts_invariant = self._flag("BATCH_INVARIANT", False)
        self.skip_version_check = self._flag("SKIP_VERSION_CHECK", False)
        self.gate = self._flag("GATE", True)
        self.compile = self._compile_policy()
        self.report_dir = self._report_dir()
        self._chosen_cache_dir = self._folder("CACHE_DIR")

        listed = words(self._text("DISABLE"))
        self.disable_all = any(yes_or_no(word) or word.lower() in _EVERYTHING for word in listed)
        #: The backends, ops and dispatch keys that start switched off, as they were typed.
        self.disable = tuple(
            word for word in listed if yes_or_no(word) is None and word.lower() not in _EVERYTHING
        )
        for name in given:
            if name not in self._known:
                self._complain_if_meant_for_us(name)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        for observer in self.observers:
            observer()

    @cached_property
    def cache_dir(self) -> Path:
        if self._chosen_cache_dir:
            return self._chosen_cache_dir
        # Torch's own cache folder: this runs during `import torch`, which has no time for imports.
        from torch.hub import get_dir

        return Path(get_dir()).parent / "native-ops"

    def _text(self, name: str) -> str:
        """A variable's value, or "". Every variable that is not read here counts as misspelt."""
        self._known.append(_PREFIX + name)
        return unquoted(self.variables.get(_PREFIX + name, ""))

    def _flag(self, name: str, default: bool) -> bool:
        text = self._text(name)
        answer = yes_or_no(text)
        if text and answer is None:
            self._ignore(name, "1 or 0, true or false, yes or no, or on or off")
        return default if answer is None else answer

    def _compile_policy(self) -> CompilePolicy:
        text = self._text("COMPILE").lower() or "allow"
        if (answer := yes_or_no(text)) is not None:
            return "allow" if answer else "never"
        if text not in _POLICIES:
            hint = did_you_mean(nearest(text, _POLICIES))
            self._ignore("COMPILE", f"one of {', '.join(_POLICIES)}{hint}")
        return _POLICIES.get(text, "allow")

    def _report_dir(self) -> Path | None:
        if (answer := yes_or_no(self._text("REPORT"))) is None:
            return self._folder("REPORT")
        return Path(_DEFAULT_REPORT_DIR) if answer else None

    def _folder(self, name: str) -> Path | None:
        text = self._text(name)
        if yes_or_no(text) is not None:
            self._ignore(name, f"a folder; for one of that name, write ./{text}")
            return None
        # As in the shell, the `~name` of an unknown user stays as it is.
        return Path(os.path.expanduser(text)) if text else None

    def _ignore(self, name: str, expected: str) -> None:
        value = self.variables[_PREFIX + name]
        self.complaints.append(f"ignoring {_PREFIX}{name}={value!r}: expected {expected}")

    def _complain_if_meant_for_us(self, name: str) -> None:
        """It was, if it has our prefix, or if it is nearly one of our variables."""
        upper = name.upper()
        if f"{upper}_".startswith(_PREFIX):
            # Compared without the prefix, which would make any two names look alike.
            ends = {known.removeprefix(_PREFIX): known for known in self._known}
            meant = ends.get(nearest(upper.removeprefix(_PREFIX), ends) or "")
            hint = did_you_mean(meant) or f" (ours are {', '.join(sorted(ends.values()))})"
        elif "NATIVE" in upper or "_OPS_" in upper:  # which spares others the slow comparison
            hint = did_you_mean(nearest(upper, self._known, cutoff=0.85))
        else:
            return
        if hint:
            self.complaints.append(f"ignoring {name}: there is no such variable{hint}")


settings = Settings(os.environ)
