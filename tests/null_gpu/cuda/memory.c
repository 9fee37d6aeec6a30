// Device memory is one range of host addresses. None is used twice, and a page costs nothing until a copy
// writes to it.
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#include "null_gpu.h"

enum { kPageBytes = 4096, kSegmentBytes = 2 << 20, kLargestFill = 4 << 20 };
enum { kUnregisteredMemory, kPinnedMemory, kDeviceMemory };  // cudaMemoryType
enum { kDeviceToDevice = 3 };                                // cudaMemcpyKind
enum { kMemoryTypeAttribute = 2, kAddressAttribute = 3 };    // CUpointer_attribute

typedef struct {
  int type;
  int device;
  void* on_device;
  void* on_host;
} PointerAttributes;

static char* const kFirstAddress = (char*)0x200000000000;
static atomic_size_t used;
static char* const kFirstPinnedAddress = (char*)0x300000000000;
static atomic_size_t pinned;

bool is_device_address(uintptr_t address) { return address - (uintptr_t)kFirstAddress < used; }

static Status allocate(void** address, size_t size, char* first, atomic_size_t* taken, size_t unit) {
  const size_t rounded = (size + unit - 1) / unit * unit;
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
  *address = mmap(first + atomic_fetch_add(taken, rounded), rounded, PROT_READ | PROT_WRITE, flags, -1, 0);
  return *address == MAP_FAILED ? kOutOfMemory : kSuccess;
}

Status cudaMalloc(void** address, size_t size) {
  return allocate(address, size, kFirstAddress, &used, kSegmentBytes);
}

Status cudaMallocHost(void** address, size_t size) {
  return allocate(address, size ? size : 1, kFirstPinnedAddress, &pinned, kPageBytes);
}

Status cudaHostAlloc(void** address, size_t size) { return cudaMallocHost(address, size); }
Status cudaFree(void) { return kSuccess; }
Status cudaFreeHost(void) { return kSuccess; }
Status cudaHostRegister(void) { return kSuccess; }
Status cudaHostUnregister(void) { return kSuccess; }

Status cudaMemGetInfo(size_t* available, size_t* total) {
  *available = *total = kDeviceBytes;
  return kSuccess;
}

Status cudaMemcpy(void* target, const void* source, size_t size) {
  memmove(target, source, size);
  return kSuccess;
}

// Host addresses differ from one process to the next, so the log leaves them out.
Status cudaMemcpyAsync(void* target, const void* source, size_t size, int kind, Stream* stream) {
  if (kind == kDeviceToDevice) {
    log_request(stream, "copy @%lx @%lx %zu", (uintptr_t)target, (uintptr_t)source, size);
  } else {
    log_request(stream, "copy kind%d %zu", kind, size);
  }
  return cudaMemcpy(target, source, size);
}

Status cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t size, Stream* stream) {
  return cudaMemcpyAsync(target, source, size, kDeviceToDevice, stream);
}

// A large fill would take real memory, for values that no kernel reads.
Status cudaMemset(void* target, int value, size_t size) {
  if (size < kLargestFill) memset(target, value, size);
  return kSuccess;
}

Status cudaMemsetAsync(void* target, int value, size_t size, Stream* stream) {
  log_request(stream, "fill @%lx %zu", (uintptr_t)target, size);
  return cudaMemset(target, value, size);
}

Status cudaPointerGetAttributes(PointerAttributes* attributes, uintptr_t address) {
  *attributes = (PointerAttributes){.type = is_device_address(address) ? kDeviceMemory : kUnregisteredMemory};
  if (address - (uintptr_t)kFirstPinnedAddress < pinned) attributes->type = kPinnedMemory;
  return kSuccess;
}

Status cuPointerGetAttribute(void* value, int attribute, uintptr_t address) {
  if (attribute == kAddressAttribute) {
    *(uintptr_t*)value = address;
  } else {
    *(int*)value = attribute == kMemoryTypeAttribute ? kDeviceMemory : 0;
  }
  return kSuccess;
}

Status cuPointerGetAttributes(void) { return kSuccess; }
