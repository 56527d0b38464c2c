// Launches an NVIDIA kernel through the driver, for a backend whose kernels would call a CUDA runtime
// of their own. Nothing else in a program keeps that runtime's code in the CPU's caches, and it has
// the driver find the kernel's function anew for each launch.

#pragma once

#include <cstdint>

namespace gate {

struct Driver {
  // A `cudaLaunchConfig_t` reads as a `CUlaunchConfig` does, and a `cudaKernel_t` is a `CUkernel`.
  int (*runtime_launch)(const void* config, void* kernel, void** arguments);
  int (*context_id)(void* context, unsigned long long* id);
  int (*function_of)(void** function, void* kernel);
  int (*launch)(const void* config, void* function, void** arguments, void** extra);
};

inline Driver driver;

// Null if this thread has no context yet. Kernels are never unloaded, and no two contexts share an id.
inline void* function_here(void* kernel) {
  struct Known {
    void *kernel, *function;
    unsigned long long context;
  };
  constexpr int kBits = 7;
  thread_local Known table[1 << kBits];

  Known now{kernel};
  if (driver.context_id(nullptr, &now.context) != 0) return nullptr;
  Known& known = table[reinterpret_cast<uint64_t>(kernel) * 0x9e3779b97f4a7c15 >> (64 - kBits)];
  if (known.kernel != kernel || known.context != now.context) {
    if (driver.function_of(&now.function, kernel) != 0) return nullptr;
    known = now;
  }
  return known.function;
}

// Stands in for `cudaLaunchKernelExC`, which still gets whatever the driver refuses.
inline int launch_directly(const void* config, void* kernel, void** arguments) {
  void* function = function_here(kernel);
  if (function && driver.launch(config, function, arguments, nullptr) == 0) return 0;
  return driver.runtime_launch(config, kernel, arguments);
}

}  // namespace gate
