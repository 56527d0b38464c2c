// The slot of an op that is made of other ops gets the calls of every device, and gets them before
// autograd and tracers have. `torch_private/composites.py` makes the same tests.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace gate {

// Whether the call is for this backend, and only autograd and autocast see who serves it.
inline bool is_plain(c10::DispatchKeySet keys, c10::DispatchKey backend) {
  const c10::DispatchKeySet own(backend), autograd(c10::getAutogradKeyFromBackend(c10::toBackendComponent(backend)));
  return (keys == own || keys == (own | autograd)) &&  // and not inside `__torch_dispatch__`:
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::PythonTLSSnapshot);
}

inline bool autocast_is_on() { return !c10::impl::tls_is_dispatch_keyset_excluded(c10::default_excluded_set); }

// One bit if the tensor needs a gradient, and another if it has a tangent.
inline int64_t derivatives_of(const at::Tensor& tensor) {
  return (c10::GradMode::is_enabled() && tensor.requires_grad()) | tensor._fw_grad(0).defined() << 1;
}

}  // namespace gate
