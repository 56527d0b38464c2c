// All that the host code of a compiled kernel calls, done with the CUDA driver API alone.
//
// build.py links a kernel with `--wrap` for each function below, so a call of `name` arrives at
// `__wrap_name`. No other library's kernels can then bind to this one, nor ours to their runtime.
// The runtime API's attribute numbers and launch configuration are the same as the driver's.

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

// Values of `CUresult`.
enum { kOutOfMemory = 2, kNotInitialised = 3, kInvalidDevice = 101, kInvalidContext = 201 };
enum { kMostDevices = 256 };  // more than torch can number

// The driver.

#define DRIVER_FUNCTIONS(F)                                                                      \
  F(cuCtxGetDevice, int*)                                                                        \
  F(cuCtxGetId, void*, unsigned long long*)                                                      \
  F(cuCtxSetCurrent, void*)                                                                      \
  F(cuDeviceGetAttribute, int*, int, int)                                                        \
  F(cuDevicePrimaryCtxRetain, void**, int)                                                       \
  F(cuGetErrorName, int, const char**)                                                           \
  F(cuKernelGetAttribute, int*, int, void*, int)                                                 \
  F(cuKernelGetFunction, void**, void*)                                                          \
  F(cuKernelSetAttribute, int, int, void*, int)                                                  \
  F(cuLaunchKernelEx, const void*, void*, void**, void**)                                        \
  F(cuLibraryGetKernel, void**, void*, const char*)                                              \
  F(cuLibraryLoadData, void**, const void*, void*, void**, unsigned, void*, void**, unsigned)

#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
DRIVER_FUNCTIONS(DECLARE)

static int has_driver;

// Not done when this library is loaded, since kernels are also linked and loaded without a GPU.
static void find_driver(void) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
#define FIND(name, ...) &&(*(void**)&name = dlsym(driver, #name))
  has_driver = driver DRIVER_FUNCTIONS(FIND);
}

// What each thread remembers.

enum { kFunctionBits = 7 };

typedef struct {
  // The context that was current at this thread's latest call. No two contexts share an id.
  unsigned long long context;
  int device, has_context;
  // Finding a kernel's function anew would slow each launch down. Kernels are never unloaded.
  struct {
    void *kernel, *function;
    unsigned long long context;
  } functions[1 << kFunctionBits];
} Thread;

static _Thread_local Thread this_thread;

// A thread that has never chosen a device has no context. As in the runtime API, it is on device 0.
static int enter_first_device(void) {
  void* primary;
  const int status = cuDevicePrimaryCtxRetain(&primary, 0);
  return status ? status : cuCtxSetCurrent(primary);
}

static int note_context(Thread* thread) {
  if (!thread->has_context) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_driver);
    if (!has_driver) return kNotInitialised;
  }
  unsigned long long context;
  int status = cuCtxGetId(NULL, &context), device;
  if (status == kInvalidContext && !(status = enter_first_device())) status = cuCtxGetId(NULL, &context);
  if (status || (thread->has_context && thread->context == context)) return status;
  if ((status = cuCtxGetDevice(&device))) return status;
  if (device < 0 || device >= kMostDevices) return kInvalidDevice;
  thread->context = context;
  thread->device = device;
  thread->has_context = 1;
  return 0;
}

// Errors. loader.py reads them as it reads those of tvm-ffi, whose C interface has this layout.

typedef struct {
  const char* start;
  size_t length;
} Text;

static _Thread_local struct {
  char header[24];
  Text kind, message;
  char words[400];
} error;

EXPORT void __wrap_TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  error.words[0] = 0;
  for (int part = 0; part < count; ++part) {
    if (parts[part]) strncat(error.words, parts[part], sizeof error.words - strlen(error.words) - 1);
  }
  error.kind = (Text){kind, strlen(kind)};
  error.message = (Text){error.words, strlen(error.words)};
}

EXPORT void __wrap_TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {
  __wrap_TVMFFIErrorSetRaisedFromCStrParts(kind, &message, 1);
}

static int raise_driver_error(int status) {
  const char* name = NULL;
  if (has_driver) cuGetErrorName(status, &name);
  char message[100];
  snprintf(message, sizeof message, "%s (%d)", !has_driver ? "no usable CUDA driver" : name ? name : "CUDA error", status);
  __wrap_TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
  return status;
}

EXPORT void __wrap_CuteDSLRT_TVMFFISetRaisedCudaError(void* setter, int status) { raise_driver_error(status); }

EXPORT void TVMFFIErrorMoveFromRaised(void** result) { *result = &error; }

EXPORT int TVMFFIObjectDecRef(void* object) { return 0; }

// Loading.

typedef struct {
  void* library;
  atomic_bool is_ready[kMostDevices];  // its kernels' attributes are set for that device
} Loaded;

typedef int Load(void** library);
typedef int Prepare(void** library, int device);

static int load_under_lock(_Atomic(Loaded*)* state, Load* load, Prepare* prepare, int device) {
  if (!*state) *state = calloc(1, sizeof(Loaded));
  Loaded* loaded = *state;
  if (!loaded) return kOutOfMemory;
  int status = 0;
  if (!loaded->library && (status = load(&loaded->library))) loaded->library = NULL;
  if (!status && !loaded->is_ready[device]) status = prepare(&loaded->library, device);
  if (!status) loaded->is_ready[device] = 1;
  return status;
}

// Every call of a kernel starts here. `state` is a word of its own, at first zero. A failure is not
// remembered, since a later call may find the memory that this one lacked.
EXPORT int __wrap_cuda_dialect_init_library_once(_Atomic(Loaded*)* state, Load* load, Prepare* prepare, void* setter) {
  Thread* thread = &this_thread;
  int status = note_context(thread);
  if (status) return raise_driver_error(status);
  const Loaded* loaded = *state;
  if (loaded && loaded->is_ready[thread->device]) return 0;

  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  status = load_under_lock(state, load, prepare, thread->device);
  pthread_mutex_unlock(&lock);
  return status ? raise_driver_error(status) : 0;
}

// This comes as the process exits, when the driver may have gone, and other threads may still launch.
EXPORT void __wrap_cuda_dialect_unload_library_once(void* state) {}

EXPORT int __wrap__cudaLibraryLoadData(void** library, const void* code, void* jit_options, void** jit_values,
                                       unsigned jit_count, void* options, void** values, unsigned count) {
  return cuLibraryLoadData(library, code, jit_options, jit_values, jit_count, options, values, count);
}

EXPORT int __wrap__cudaLibraryGetKernel(void** kernel, void* library, const char* name) {
  return cuLibraryGetKernel(kernel, library, name);
}

EXPORT int __wrap__cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}

EXPORT int __wrap__cuKernelGetAttribute(int* value, int attribute, void* kernel, int device) {
  return cuKernelGetAttribute(value, attribute, kernel, device);
}

EXPORT int __wrap__cudaKernelSetAttributeForDevice(void* kernel, int attribute, int value, int device) {
  return cuKernelSetAttribute(attribute, value, kernel, device);
}

// Launching.

static void* function_in_context(Thread* thread, void* kernel) {
  const uint64_t hash = (uint64_t)kernel * 0x9e3779b97f4a7c15;
  __auto_type known = &thread->functions[hash >> (64 - kFunctionBits)];
  if (known->kernel != kernel || known->context != thread->context) {
    void* function;
    if (cuKernelGetFunction(&function, kernel)) return NULL;
    known->kernel = kernel;
    known->function = function;
    known->context = thread->context;
  }
  return known->function;
}

EXPORT int __wrap__cudaLaunchKernelEx(const void* config, void* kernel, void** arguments) {
  void* function = function_in_context(&this_thread, kernel);
  if (function && cuLaunchKernelEx(config, function, arguments, NULL) == 0) return 0;
  // The stream may belong to another context than the current one. Given the kernel itself, the
  // driver takes the stream's.
  return cuLaunchKernelEx(config, kernel, arguments, NULL);
}
