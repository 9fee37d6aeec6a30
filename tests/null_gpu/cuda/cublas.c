// Matrix products. The log has the sizes of each, or for cuBLASLt its operands.
#include <stdlib.h>

#include "null_gpu.h"

typedef struct {
  Stream* stream;
  int math_mode;  // says whether a product may use TF32
} Handle;

static Status log_product(const char* name, const Handle* handle, int m, int n, int k) {
  log_request(handle->stream, "%s %d %d %d mode%d", name, m, n, k, handle->math_mode);
  return kSuccess;
}

#define PRODUCT(name)                                                \
  Status name(const Handle* handle, int, int, int m, int n, int k) { \
    return log_product(#name, handle, m, n, k);                      \
  }

PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasSgemmStridedBatched)

Status cublasCreate_v2(Handle** handle) {
  *handle = calloc(1, sizeof(Handle));
  return kSuccess;
}

Status cublasSetStream_v2(Handle* handle, Stream* stream) {
  handle->stream = stream;
  return kSuccess;
}

Status cublasSetMathMode(Handle* handle, int mode) {
  handle->math_mode = mode;
  return kSuccess;
}

Status cublasGetMathMode(const Handle* handle, int* mode) {
  *mode = handle->math_mode;
  return kSuccess;
}

Status cublasGetPointerMode_v2(Handle*, int* mode) {
  *mode = 0;
  return kSuccess;
}

Status cublasDestroy_v2(void) { return kSuccess; }
Status cublasSetEmulationStrategy(void) { return kSuccess; }
Status cublasSetPointerMode_v2(void) { return kSuccess; }
Status cublasSetSmCountTarget(void) { return kSuccess; }
Status cublasSetWorkspace_v2(void) { return kSuccess; }

// The real cuBLASLt makes the descriptors, which need no GPU.
typedef const void* Descriptor;

Status cublasLtCreate(Handle** handle) { return cublasCreate_v2(handle); }
Status cublasLtDestroy(void) { return kSuccess; }

Status cublasLtMatmulAlgoGetHeuristic(Handle*, Descriptor, Descriptor, Descriptor, Descriptor, Descriptor,
                                      Descriptor, int, void*, int* found) {
  *found = 1;
  return kSuccess;
}

// d = alpha * a * b + beta * c
Status cublasLtMatmul(Handle*, Descriptor, const void* /*alpha*/, uintptr_t a, Descriptor, uintptr_t b,
                      Descriptor, const void* /*beta*/, uintptr_t /*c*/, Descriptor, uintptr_t d, Descriptor,
                      const void* /*algorithm*/, void* /*workspace*/, size_t, Stream* stream) {
  log_request(stream, "cublasLtMatmul @%lx @%lx @%lx", a, b, d);
  return kSuccess;
}
