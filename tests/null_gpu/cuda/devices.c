// Versions, devices and their contexts, for the runtime and the driver alike.
#include <dlfcn.h>

#include "null_gpu.h"

static _Thread_local int current;

int current_device(void) { return current; }

static Status answer(int* result, int value) {
  *result = value;
  return kSuccess;
}

// The cases are those of CUdevice_attribute.
static int device_attribute(int attribute) {
  switch (attribute) {
    case 1:
      return kThreadsPerBlock;
    case 8:
      return kSharedBytesPerBlock;
    case 10:
      return kWarpSize;
    case 12:
    case 82:  // for each multiprocessor
      return kRegistersPerBlock;
    case 13:  // the clock, in kHz
      return 1410000;
    case 16:
      return kMultiprocessors;
    case 36:  // the memory's clock
      return 1593000;
    case 37:
      return kMemoryBusBits;
    case 39:
      return kThreadsPerMultiprocessor;
    case 75:
      return major_version();
    case 81:
      return kSharedBytesPerMultiprocessor;
    case 97:
      return kSharedBytesPerBlockOnRequest;
    default:
      return 0;
  }
}

// A context is a handle that nobody looks into.
static Status context_of(uintptr_t* context, int device) {
  *context = 0x1000 + device;
  return kSuccess;
}

static Status do_nothing(void) { return kSuccess; }

Status cudaDriverGetVersion(int* version) { return answer(version, kCudaVersion); }
Status cudaRuntimeGetVersion(int* version) { return answer(version, kCudaVersion); }
Status cudaGetDeviceCount(int* count) { return answer(count, kDeviceCount); }
Status cudaGetDevice(int* device) { return answer(device, current); }
Status cudaSetDevice(int device) { return answer(&current, device); }
Status cudaDeviceGetAttribute(int* value, int which) { return answer(value, device_attribute(which)); }
Status cudaDeviceCanAccessPeer(int* can) { return answer(can, 0); }
Status cudaDeviceSynchronize(void) { return kSuccess; }
Status cudaGetLastError(void) { return kSuccess; }
Status cudaPeekAtLastError(void) { return kSuccess; }

// PyTorch looks up many more of the driver's functions than it calls.
Status cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, uint64_t, int* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : (void*)do_nothing;
  return status ? answer(status, kSuccess) : kSuccess;
}

Status cuInit(void) { return kSuccess; }
Status cuDriverGetVersion(int* version) { return answer(version, kCudaVersion); }
Status cuDeviceGetCount(int* count) { return answer(count, kDeviceCount); }
Status cuDeviceGet(int* device, int index) { return answer(device, index); }
Status cuDeviceGetAttribute(int* value, int which) { return answer(value, device_attribute(which)); }
Status cuDevicePrimaryCtxRetain(uintptr_t* context, int device) { return context_of(context, device); }
Status cuCtxGetCurrent(uintptr_t* context) { return context_of(context, current); }
Status cuCtxGetDevice(int* device) { return answer(device, current); }
Status cuCtxSetCurrent(void) { return kSuccess; }
Status cuCtxGetLimit(void) { return kSuccess; }
Status cuCtxSetLimit(void) { return kSuccess; }

Status cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, 1);
}

Status cuGetErrorString(int, const char** text) {
  *text = "an error of the null GPU";
  return kSuccess;
}
