// The kernels that are compiled into PyTorch, which it launches through the runtime. The log has their names
// and grids. Their arguments are C++ objects of unknown layout, and are left out.
#include "null_gpu.h"

enum { kSlots = 1 << 18 };  // several times the number of kernels that PyTorch's libraries register

typedef struct {
  const void* stub;  // the host function that stands for the kernel
  const char* name;
} Kernel;

// The start of cudaLaunchConfig_t.
typedef struct {
  Dimensions grid;
  Dimensions block;
  size_t shared_bytes;
  Stream* stream;
} Launch;

// The start of cudaFuncAttributes.
typedef struct {
  size_t shared_bytes, constant_bytes, local_bytes;
  int threads_per_block, registers, ptx_version, binary_version;
} KernelAttributes;

static Kernel kernels[kSlots];
static _Thread_local Launch pending;

// The slot that has this kernel, or else the empty one where it belongs.
static Kernel* slot_of(const void* stub) {
  size_t index = ((uintptr_t)stub >> 4) % kSlots;
  while (kernels[index].stub && kernels[index].stub != stub) index = (index + 1) % kSlots;
  return &kernels[index];
}

Status cudaLaunchKernel(const void* stub, Dimensions grid, Dimensions, void**, size_t, Stream* stream) {
  const char* name = slot_of(stub)->name;
  log_request(stream, "aten %s <%u,%u,%u>", name ? name : "?", grid.x, grid.y, grid.z);
  return kSuccess;
}

Status cudaLaunchKernelExC(const Launch* launch, const void* stub) {
  return cudaLaunchKernel(stub, launch->grid, launch->block, NULL, launch->shared_bytes, launch->stream);
}

Status cudaFuncGetAttributes(KernelAttributes* attributes) {
  *attributes = (KernelAttributes){.threads_per_block = kThreadsPerBlock,
                                   .registers = kRegistersPerThread,
                                   .ptx_version = major_version() * 10,
                                   .binary_version = major_version() * 10};
  return kSuccess;
}

Status cudaFuncSetAttribute(void) { return kSuccess; }

Status cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) {
  *blocks = 2;
  return kSuccess;
}

Status cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks);
}

// nvcc generates calls of the rest: when a library is loaded, and for each `kernel<<<...>>>(...)`.
// NOLINTBEGIN(bugprone-reserved-identifier)

void* __cudaRegisterFatBinary(void) {
  static void* handle[8];
  return (void*)handle;
}

void __cudaRegisterFunction(void*, const void* stub, char*, const char* name) {
  *slot_of(stub) = (Kernel){stub, name};
}

void __cudaRegisterVar(void) {}
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}

Status __cudaPushCallConfiguration(Dimensions grid, Dimensions block, size_t shared_bytes, Stream* stream) {
  pending = (Launch){grid, block, shared_bytes, stream};
  return kSuccess;
}

Status __cudaPopCallConfiguration(Dimensions* grid, Dimensions* block, size_t* shared_bytes,
                                  Stream** stream) {
  *grid = pending.grid;
  *block = pending.block;
  *shared_bytes = pending.shared_bytes;
  *stream = pending.stream;
  return kSuccess;
}

Status __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return kSuccess;
}

Status __cudaLaunchKernel(const void* stub, Dimensions grid, Dimensions block, void** arguments,
                          size_t shared_bytes, Stream* stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared_bytes, stream);
}

// NOLINTEND(bugprone-reserved-identifier)
