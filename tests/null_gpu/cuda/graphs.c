// CUDA graphs. A capture diverts its stream's log into the graph, and each replay logs that text again.
#include <stdatomic.h>
#include <stdlib.h>

#include "null_gpu.h"

static _Atomic uint64_t captures_begun;

Status cudaStreamBeginCapture(Stream* handle) {
  log_request(handle, "begin capture");
  Stream* stream = stream_of(handle);
  stream->capture = calloc(1, sizeof(Log));
  stream->capture_number = ++captures_begun;
  return kSuccess;
}

Status cudaStreamEndCapture(Stream* handle, Log** graph) {
  Stream* stream = stream_of(handle);
  *graph = stream->capture;
  stream->capture = NULL;
  return kSuccess;
}

Status cudaStreamIsCapturing(Stream* handle, int* is_active) {
  *is_active = stream_of(handle)->capture != NULL;
  return kSuccess;
}

Status cuStreamIsCapturing(Stream* handle, int* is_active) {
  return cudaStreamIsCapturing(handle, is_active);
}

Status cudaStreamGetCaptureInfo(Stream* handle, int* is_active, uint64_t* number, Log** graph,
                                void** dependencies, void** edges, size_t* dependency_count) {
  const Stream* stream = stream_of(handle);
  if (number) *number = stream->capture_number;
  if (graph) *graph = stream->capture;
  if (dependencies) *dependencies = NULL;
  if (edges) *edges = NULL;
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(handle, is_active);
}

// PyTorch asks only so as to warn of an empty graph.
Status cudaGraphGetNodes(Log*, void*, size_t* count) {
  *count = 1;
  return kSuccess;
}

Status cudaGraphInstantiate(Log** executable, Log* graph) {
  *executable = graph;
  return kSuccess;
}

Status cudaGraphLaunch(const Log* graph, Stream* stream) {
  log_request(stream, "replay {\n%s}", graph->text ? graph->text : "");
  return kSuccess;
}

Status cudaGraphInstantiateWithFlags(Log** executable, Log* graph) {
  return cudaGraphInstantiate(executable, graph);
}

Status cudaGraphDestroy(void) { return kSuccess; }
Status cudaGraphExecDestroy(void) { return kSuccess; }
Status cudaGraphRetainUserObject(void) { return kSuccess; }
Status cudaThreadExchangeStreamCaptureMode(void) { return kSuccess; }
Status cudaUserObjectCreate(void) { return kSuccess; }
Status cudaUserObjectRelease(void) { return kSuccess; }
