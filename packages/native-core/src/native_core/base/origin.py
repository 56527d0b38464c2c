"""The command that installs another of our packages from wherever native-core came from.

Our names are on no index, so a command gives a location for native-core too: an installer that
did not like the installed version would otherwise look the name up.
"""

import json
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from shlex import quote
from urllib.parse import unquote, urlsplit

# No prebuilt kernels come with the source, so the NVIDIA backend needs its compiler.
_EXTRAS = {"native-cutedsl": "[compiler]"}


def install_command(package: str) -> str:
    """What to type to add `package`, which needs no sibling but native-core."""
    core = metadata.distribution("native-core")
    by_uv = (core.read_text("INSTALLER") or "").strip() == "uv"
    origin = json.loads(core.read_text("direct_url.json") or "{}")
    names = "native-core", package
    url = urlsplit(origin.get("url", ""))
    folder = Path(unquote(url.path)).parent
    extras = [_EXTRAS.get(name, "") for name in names]

    def with_extras(places: Iterable[object]) -> list[str]:
        return [quote(f"{place}{extra}") for place, extra in zip(places, extras, strict=True)]

    if vcs := origin.get("vcs_info"):
        repository = f"git+{origin['url']}@{vcs['commit_id']}"
        places = [
            quote(f"{name}{extra} @ {repository}#subdirectory=packages/{name}")
            for name, extra in zip(names, extras, strict=True)
        ]
    elif "dir_info" in origin and (folder / package).is_dir():
        # uv would refuse an editable native-core that a sibling's sources call a plain one.
        editable = origin["dir_info"].get("editable")
        places = ["--no-sources"] if editable and by_uv else []
        places += [("-e " if editable else "") + p for p in with_extras(folder / n for n in names)]
    elif url.scheme == "file" and (wheels := _newest_wheels(folder, names)):
        places = with_extras(wheels)
    else:
        places = [*with_extras(f"./packages/{n}" for n in names), " # in a clone of native-ops"]
    return " ".join(["uv pip install" if by_uv else "pip install", *places])


def _newest_wheels(folder: Path, names: tuple[str, ...]) -> list[Path]:
    """One wheel for each name, or none at all if one is missing."""
    from packaging.utils import parse_wheel_filename

    found = [list(folder.glob(f"{name.replace('-', '_')}-*.whl")) for name in names]
    if not all(found):
        return []
    return [max(wheels, key=lambda wheel: parse_wheel_filename(wheel.name)[1]) for wheels in found]
