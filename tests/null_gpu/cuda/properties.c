// The one structure that is too large to declare here.
#include <driver_types.h>

#include "null_gpu.h"

Status cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "Null A100",
      .uuid = {{(char)device}},
      .major = major_version(),
      .totalGlobalMem = kDeviceBytes,
      .multiProcessorCount = kMultiprocessors,
      .warpSize = kWarpSize,
      .maxThreadsPerBlock = kThreadsPerBlock,
      .maxThreadsPerMultiProcessor = kThreadsPerMultiprocessor,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {kThreadsPerBlock, kThreadsPerBlock, 64},
      .maxGridSize = {INT32_MAX, UINT16_MAX, UINT16_MAX},
      .regsPerBlock = kRegistersPerBlock,
      .regsPerMultiprocessor = kRegistersPerBlock,
      .sharedMemPerBlock = kSharedBytesPerBlock,
      .sharedMemPerBlockOptin = kSharedBytesPerBlockOnRequest,
      .sharedMemPerMultiprocessor = kSharedBytesPerMultiprocessor,
      .l2CacheSize = 1 << 20,  // small, since Inductor fills a buffer of this size whenever it times a kernel
      .memoryBusWidth = kMemoryBusBits,
      .unifiedAddressing = 1,
  };
  return kSuccess;
}
