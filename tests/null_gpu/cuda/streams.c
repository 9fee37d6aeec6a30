// Streams and events. All work is over as soon as it is logged, so nothing ever waits.
#include <stdatomic.h>
#include <stdlib.h>

#include "null_gpu.h"

enum { kLastDefaultHandle = 2 };  // cudaStreamPerThread

typedef struct {
  int number;
} Event;

static Stream default_stream;
static atomic_int streams_made;
static atomic_int events_made;

Stream* stream_of(Stream* handle) {
  return (uintptr_t)handle <= kLastDefaultHandle ? &default_stream : handle;
}

Status cudaStreamCreate(Stream** stream) {
  *stream = calloc(1, sizeof(Stream));
  (*stream)->number = ++streams_made;
  return kSuccess;
}

Status cudaStreamCreateWithFlags(Stream** stream) { return cudaStreamCreate(stream); }
Status cudaStreamCreateWithPriority(Stream** stream) { return cudaStreamCreate(stream); }
Status cudaStreamDestroy(void) { return kSuccess; }
Status cudaStreamQuery(void) { return kSuccess; }

Status cudaStreamSynchronize(Stream* stream) {
  log_request(stream, "synchronize");
  return kSuccess;
}

Status cudaStreamGetPriority(Stream*, int* priority) {
  *priority = 0;
  return kSuccess;
}

Status cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return kSuccess;
}

Status cudaStreamWaitEvent(Stream* stream, const Event* event) {
  log_request(stream, "wait event#%d", event->number);
  return kSuccess;
}

Status cudaEventCreate(Event** event) {
  *event = malloc(sizeof(Event));
  (*event)->number = ++events_made;
  return kSuccess;
}

Status cudaEventDestroy(Event* event) {
  free(event);
  return kSuccess;
}

Status cudaEventRecord(const Event* event, Stream* stream) {
  log_request(stream, "record event#%d", event->number);
  return kSuccess;
}

Status cudaEventCreateWithFlags(Event** event) { return cudaEventCreate(event); }
Status cudaEventRecordWithFlags(const Event* event, Stream* stream) { return cudaEventRecord(event, stream); }
Status cudaEventQuery(void) { return kSuccess; }
Status cudaEventSynchronize(void) { return kSuccess; }

// Every kernel takes the same time, so each process tunes to the same choice. A long time means few trials.
Status cudaEventElapsedTime(float* milliseconds) {
  *milliseconds = 5;
  return kSuccess;
}
