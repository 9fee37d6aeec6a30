// A stand-in for CUDA 13's runtime, its driver and cuBLAS. It is preloaded, so its functions hide NVIDIA's.
// Device memory is host memory, and copies work. Kernels are logged and never run.
//
// A function declares its parameters only up to the last one that it uses, which C's calling convention
// allows. That is why only properties.c can include NVIDIA's headers.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

// The three libraries agree on these numbers.
typedef enum { kSuccess = 0, kInvalidValue = 1, kOutOfMemory = 2 } Status;

enum { kCudaVersion = 13020, kDeviceCount = 2 };

// Each device looks like an A100, unless NULL_SM gives it another compute capability.
static inline int major_version(void) {
  const char* given = getenv("NULL_SM");  // NOLINT(concurrency-mt-unsafe): nothing sets it while we run
  return given ? (int)strtol(given, NULL, 10) : 8;
}
enum {
  kMultiprocessors = 108,
  kWarpSize = 32,
  kThreadsPerBlock = 1024,
  kThreadsPerMultiprocessor = 2048,
  kRegistersPerBlock = 65536,
  kRegistersPerThread = 32,
  kSharedBytesPerBlock = 49152,
  kSharedBytesPerBlockOnRequest = 166912,
  kSharedBytesPerMultiprocessor = 167936,
  kMemoryBusBits = 5120,
};
static const size_t kDeviceBytes = (size_t)80 << 30;

typedef struct {
  unsigned x, y, z;
} Dimensions;

// Text that grows. A CUDA graph is the log of what was asked during its capture.
typedef struct {
  FILE* file;
  char* text;
  size_t size;
} Log;

typedef struct {
  int number;
  Log* capture;  // null unless a graph is being captured
  uint64_t capture_number;
} Stream;

// devices.c
int current_device(void);

// log.c: adds a line to the stream's capture, or else to the log that the tests read.
__attribute__((format(printf, 2, 3))) void log_request(Stream* handle, const char* format, ...);

// memory.c
bool is_device_address(uintptr_t address);

// streams.c: the stream that a handle stands for. The default stream has several, all small numbers.
Stream* stream_of(Stream* handle);
