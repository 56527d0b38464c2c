"""What runs at `import torch`: offer top-k to each installed backend."""

from native_core.plugin import installed_backends, torch_platform, warn_if_no_backend

_TARGETS = {"cutedsl": "native_ops_topk.cuda.target", "flydsl": "native_ops_topk.rocm.target"}
_BACKEND_FOR_PLATFORM = {"cuda": "cutedsl", "rocm": "flydsl"}


def installed_targets() -> dict[str, str]:
    """The module of kernels for each installed backend."""
    installed = installed_backends()
    return {backend: module for backend, module in _TARGETS.items() if backend in installed}


def register() -> None:
    from native_ops_topk.frontend import Frontend

    targets, platform = installed_targets(), torch_platform()
    for backend, module in targets.items():
        Frontend(module).register(backend, "CUDA")  # ROCm builds use the CUDA key too
    if platform in _BACKEND_FOR_PLATFORM and _BACKEND_FOR_PLATFORM[platform] not in targets:
        for op in ("topk", "topk.values"):
            warn_if_no_backend("aten", op, "CUDA", _install_hint)


def _install_hint() -> str:
    from native_core.origin import install_command

    backend = _BACKEND_FOR_PLATFORM[str(torch_platform())]
    return (
        "torch.topk is not accelerated, because native-ops has no backend for this GPU. "
        f"To fix it: {install_command(f'native-{backend}')}"
    )
