// A stand-in for libcuda.so.1, which prints what it is asked to load and launch, and runs nothing.
// Context N is on device N - 1. A kernel's function in context N is the kernel's handle plus N.

#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

char failing[64];  // the name of a function that is to fail
static _Thread_local intptr_t current;
static _Atomic intptr_t libraries;

#define MAY_FAIL if (!strcmp(failing, __func__)) return 2
#define NEEDS_CONTEXT if (!current) return 201

int cuInit(unsigned flags) { return 100; }  // torch is to see no GPU
int cuDriverGetVersion(int* version) { *version = 12080; return 0; }
int cuGetErrorName(int status, const char** name) { *name = "CUDA_ERROR_OUT_OF_MEMORY"; return 0; }

int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { MAY_FAIL; *context = device + 1; return 0; }
int cuCtxSetCurrent(intptr_t context) { MAY_FAIL; current = context; return 0; }
int cuCtxGetId(void* context, unsigned long long* id) { NEEDS_CONTEXT; MAY_FAIL; *id = current; return 0; }
int cuCtxGetDevice(int* device) { NEEDS_CONTEXT; MAY_FAIL; *device = current - 1; return 0; }

int cuDeviceGetAttribute(int* value, int attribute, int device) { MAY_FAIL; *value = 1000 + device; return 0; }
int cuKernelGetAttribute(int* value, int attribute, void* kernel, int device) { MAY_FAIL; *value = 0; return 0; }

int cuKernelSetAttribute(int attribute, int value, void* kernel, int device) {
  MAY_FAIL;
  if (attribute == 8) dprintf(1, "allow %d bytes on device %d\n", value, device);
  return 0;
}

int cuLibraryLoadData(intptr_t* library, const uint32_t* code) {
  MAY_FAIL;
  if (*code != 0xba55ed50) return 200;  // how a fat binary starts
  if (!libraries) usleep(20000);        // long enough for another thread to arrive
  dprintf(1, "load\n");
  *library = 1000 * ++libraries;
  return 0;
}

int cuLibraryGetKernel(intptr_t* kernel, intptr_t library, const char* name) { MAY_FAIL; *kernel = library; return 0; }
int cuKernelGetFunction(intptr_t* function, intptr_t kernel) { NEEDS_CONTEXT; MAY_FAIL; *function = kernel + current; return 0; }

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  intptr_t stream;
} Config;

int cuLaunchKernelEx(const Config* config, intptr_t function, long** arguments, void** extra) {
  MAY_FAIL;
  dprintf(1, "launch %ld: %u blocks of %u on stream %ld\n", function, config->grid[0], config->block[0], config->stream);
  return 0;
}
