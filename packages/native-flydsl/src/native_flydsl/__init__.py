"""The AMD backend of native-ops.

Host side, free of the DSL: `backend`, `device`, `cache`.
Importing the DSL: `launch`, and the kernel primitives `control`, `memory`, `wave`, `block`,
`order`. `testing` runs kernels without a GPU.
"""

from native_flydsl.backend import version_is_ok
from native_flydsl.device import fits_int32_buffer_span, is_supported_arch, resolve_rocm_arch

__all__ = ["fits_int32_buffer_span", "is_supported_arch", "resolve_rocm_arch", "version_is_ok"]
