"""What to tell a user who switches a name that nothing answers to."""

from collections.abc import Collection

from native_core.base.spelling import did_you_mean, nearest
from native_core.routing.names import Kind, Name, canonical
from native_core.routing.registry import Registry

_NOUNS: dict[Kind, str] = {"backend": "backend", "op": "overridden op", "key": "dispatch key"}
_SWITCHES: dict[Kind, str] = {
    "backend": "its own enable() and disable()",
    "op": "enable_operations and disable_operations",
    "key": "enable_dispatch_keys and disable_dispatch_keys",
}


def complaints(registry: Registry, words: Collection[str], kinds: Collection[Kind]) -> list[str]:
    """A message about each word that names nothing of one of these kinds."""
    known = _known(registry)
    return [message for word in words if (message := _complaint(known, word, kinds))]


def _complaint(known: dict[Name, str], typed: str, kinds: Collection[Kind]) -> str | None:
    matching = [kind for kind in _NOUNS if canonical(kind, typed) in known]
    if any(kind in kinds for kind in matching):
        return None
    problem = f"{typed!r} matches no {' or '.join(_NOUNS[kind] for kind in kinds)}"
    if matching:
        return f"{problem}. The {_NOUNS[matching[0]]} of that name takes {_SWITCHES[matching[0]]}"
    # A function is compared without its namespace, which would make any two of them look alike.
    shown = {name: text for (kind, name), text in known.items() if kind in kinds}
    word = canonical("op", typed)[1].removeprefix("torch.")
    near = nearest(word, (name for name in shown if not name.startswith("torch.")))
    return (
        f"{problem}{did_you_mean(near and shown[near])}. It still applies to a plug-in that "
        "registers that name later. `native-ops doctor` lists what is installed"
    )


def _known(registry: Registry) -> dict[Name, str]:
    with registry.lock:
        keys = "CPU", "CUDA", *(target.key for target in registry.routes)
        return (
            registry.op_names.known()
            | {canonical("backend", name): name for name in registry.backend_names()}
            | {canonical("key", key): key for key in keys}
        )
