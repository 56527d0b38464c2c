"""`native-ops doctor`: what is installed and on, and for whatever is off, why and the fix."""

import platform
from collections.abc import Iterator
from importlib import metadata

import torch
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from native_core.base import prebuilt
from native_core.base.origin import install_command
from native_core.base.settings import settings
from native_core.gate import files, link
from native_core.routing import neighbours
from native_core.routing.gateless import LEFT_OUT
from native_core.routing.registry import Registry
from native_core.routing.route import Route
from native_core.routing.startup import BACKENDS, OPS, active_registry, complaints_about_settings
from native_core.runtime.backend import OWN_BACKENDS, Backend, Obstacle, torch_platform
from native_core.torch_private import modes, native

_SWITCH_ON = "unset NATIVE_OPS_DISABLE"


def examine() -> Iterator[str]:
    registry = active_registry()
    registry.gateless.is_managed = True  # listing the devices starts CUDA
    sections = {"Versions": _versions(), "Devices": _devices()}
    if registry.obstacle:
        sections["Ops"] = _off("every op", registry.obstacle)
    else:
        sections["Backends"] = _backends(registry)
        sections["Ops"] = _ops(registry)
        sections["Router"] = _router()
        sections["Settings"] = _settings(registry)
    for title, lines in sections.items():
        yield title
        yield from (f"  {line}" for line in _as_far_as_possible(lines))


def _as_far_as_possible(lines: Iterator[str]) -> Iterator[str]:
    """People run doctor because something is broken, so one section's error must not end it."""
    try:
        yield from lines
    except Exception as error:
        yield f"this check could not finish: {error!r}"
        fix = "reinstall torch and native-ops"
        if variables := ", ".join(f"{k}={v}" for k, v in sorted(settings.variables.items())):
            fix = f"correct or unset {variables}; failing that, {fix}"
        yield f"  fix: {fix}"


def _off(subject: str, obstacle: Obstacle) -> Iterator[str]:
    yield f"{subject}: off, because {obstacle.why}"
    yield f"  fix: {obstacle.fix}"


def _versions() -> Iterator[str]:
    runtime = torch.version.hip or torch.version.cuda or "only"
    yield f"python {platform.python_version()}"
    yield f"torch {torch.__version__} ({torch_platform()} {runtime})"
    yield f"native-core {metadata.version('native-core')}"
    owners = (
        entry.dist for group in (BACKENDS, OPS) for entry in metadata.entry_points(group=group)
    )
    yield from sorted({f"{dist.name} {dist.version}" for dist in owners if dist})


def _devices() -> Iterator[str]:
    if torch_platform() == "cpu":
        yield from _off(
            "GPU", Obstacle("this torch is a CPU build", "install a GPU build of torch")
        )
    elif not torch.cuda.is_available():
        tool = "rocm-smi" if torch_platform() == "rocm" else "nvidia-smi"
        fix = f"check the driver with `{tool}`, and that CUDA_VISIBLE_DEVICES hides nothing"
        yield from _off("GPU", Obstacle("torch sees no GPU", fix))
    else:
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            yield f"cuda:{index} {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"


def _backends(registry: Registry) -> Iterator[str]:
    for name in registry.backend_names():
        try:
            yield from _backend(registry, name)
        except Exception as error:
            yield from _off(name, Obstacle(f"it raised {error!r}", "reinstall its package"))


def _backend(registry: Registry, name: str) -> Iterator[str]:
    backend = registry.backends.get(name)
    needs = backend.platform if backend else OWN_BACKENDS.get(name)
    version = backend and backend.version()
    subject = f"{name} {version}" if version else name
    if needs not in (None, torch_platform()):
        yield f"{subject}: not used, because it is for {needs} builds of torch"
    elif not registry.fits(name):
        fix = install_command(f"native-{name}")
        yield from _off(subject, Obstacle(f"native-{name} is not installed", fix))
    elif backend and (obstacle := backend.obstacle()):
        yield from _off(subject, obstacle)
    elif not registry.switches.backend_is_on(name):
        yield from _off(subject, Obstacle("it is disabled", _SWITCH_ON))
    else:
        yield f"{subject}: on"
        yield from (f"  {line}" for line in (backend.devices() if backend else ()))
    if backend and registry.fits(name):
        yield from (f"  {line}" for line in backend.inventory())
    if backend and version and registry.fits(name):
        if obstacle := _obstacle_to_torchs_kernels(backend, str(version)):
            yield from _off(f"torch's own {name} kernels", obstacle)


def _obstacle_to_torchs_kernels(backend: Backend, version: str) -> Obstacle | None:
    """Torch shares the DSL with us, and silently drops its kernels on a version it has not met."""
    accepted = sorted(native.accepted_versions(backend.name), key=_first_release)
    if not accepted or any(SpecifierSet(f"=={v}").contains(version, False) for v in accepted):
        return None
    ours = Requirement(backend.requirement or backend.name)
    if shared := [v for v in accepted if _first_release(v) in ours.specifier]:
        ours.specifier = SpecifierSet(f"=={shared[-1]}")
        fix = f'pip install "{ours}"'
    else:
        fix = (
            "no version suits both this torch and native-ops, so use a later torch, "
            "or have it try this one with TORCH_NATIVE_SKIP_VERSION_CHECK=1"
        )
    return Obstacle(f"this torch accepts only {', '.join(accepted)}", fix)


def _first_release(versions: str) -> Version:
    return Version(versions.removesuffix(".*"))


def _ops(registry: Registry) -> Iterator[str]:
    if not registry.routes:
        fix = install_command("native-ops-topk")
        yield from _off("every op", Obstacle("no op package is installed", fix))
    packages: dict[str, list[Route]] = {}
    for route in registry.routes.values():
        for owner in {e.dist.name if e and e.dist else "no package" for e in route.plugins}:
            packages.setdefault(owner, []).append(route)
    for owner, routes in sorted(packages.items()):
        yield owner
        yield from (f"  {line}" for line in _by_state(registry, routes))


def _by_state(registry: Registry, routes: list[Route]) -> Iterator[str]:
    """An op is named without its overloads where they are all alike."""
    ops: dict[tuple[str, str], dict[str, str | Obstacle]] = {}
    for route in routes:
        label = route.target.label
        overloads = ops.setdefault((route.target.key, label.partition(".")[0]), {})
        overloads[label if "." in label else f"{label}.default"] = _op_state(registry, route)
    states: dict[tuple[str, str | Obstacle], list[str]] = {}
    for (key, op), overloads in ops.items():
        are_alike = len(set(overloads.values())) == 1
        for overload, state in overloads.items():
            states.setdefault((key, state), []).append(op if are_alike else overload)
    for (key, state), names in states.items():
        subject = f"{', '.join(sorted(set(names)))} ({key})"
        yield from _off(subject, state) if isinstance(state, Obstacle) else [f"{subject}: {state}"]


def _op_state(registry: Registry, route: Route) -> str | Obstacle:
    names = [o.backend for o in route.overrides if o.backend and registry.can_run(o.backend)]
    if not names:
        return Obstacle("no backend with kernels for it can run", "see Backends above")
    on = [o for o in registry.enabled_overrides(route) if o.backend in names]
    if not on:
        return Obstacle(registry.switches.why_off(names[0], route.target) or "", _SWITCH_ON)
    if neighbours.has_stranger(route):
        return Obstacle("another library overrides it", "switch that library's override off")
    if route.is_only_for_gate and (route.lacks_gate or isinstance(link.library(), str)):
        return Obstacle("it runs only with the C++ gate", "see Router below")
    if not (on := [override for override in on if not registry.leaves_out(override)]):
        return Obstacle(LEFT_OUT, "see Router below")
    state = f"on, with {', '.join(dict.fromkeys(str(override.backend) for override in on))}"
    if native.has_router(route.target):
        state += ", for the calls that torch's own override leaves"
        if route.supersedes:
            state += " (NATIVE_OPS_FORCE=1 takes them all)"
    return state


def _router() -> Iterator[str]:
    why = link.library()
    if prebuilt.files(files.FOLDER, "*.so") and not prebuilt.holds(files.library_path()):
        yield "the prebuilt gates are ignored: none is for this torch and this native-core"
    if not isinstance(why, str):
        origin = "prebuilt" if prebuilt.holds(files.library_path()) else "built here"
        yield f"C++ gate: on, so repeated calls stay out of Python ({origin})"
        return
    fix = link.CURE if settings.gate else "unset NATIVE_OPS_GATE"
    yield from _off("C++ gate", Obstacle(why, fix))
    yield (
        "until then every call of an op that is on passes through Python, which adds microseconds "
        "to a small one and tens of them to one that we run, so only the ops that gain most are on"
    )


def _settings(registry: Registry) -> Iterator[str]:
    yield from (f"{name}={value}" for name, value in sorted(settings.variables.items()))
    yield from complaints_about_settings(registry)
    if not modes.autoload_is_enabled():
        fix = "unset TORCH_DEVICE_BACKEND_AUTOLOAD, or call native_core.activate()"
        yield from _off("start at `import torch`", Obstacle("torch's autoload is disabled", fix))
    for plugin, error in registry.broken_plugins.items():
        yield from _off(plugin, Obstacle(f"it raised {error}", "reinstall or remove its package"))
    yield f"kernel cache: {settings.cache_dir}"
