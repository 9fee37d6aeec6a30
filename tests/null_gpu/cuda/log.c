// The log of what the GPU was asked to do. A line is "DEVICE STREAM THREAD REQUEST", such as
// "dev0 stream#2 main copy @200000000200 @200000000000 256". An address on the device starts with "@".
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "null_gpu.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Log journal;
// Nothing is kept until the log is first taken. Writing it would be most of the time that a benchmark
// measures.
static atomic_bool has_reader;

void log_request(Stream* handle, const char* format, ...) {
  const Stream* stream = stream_of(handle);
  if (!has_reader && !stream->capture) return;
  pthread_mutex_lock(&lock);
  Log* log = stream->capture ? stream->capture : &journal;
  if (!log->file) log->file = open_memstream(&log->text, &log->size);
  const char* thread = gettid() == getpid() ? "main" : "other";
  fprintf(log->file, "dev%d stream#%d %s ", current_device(), stream->number, thread);
  va_list arguments;
  va_start(arguments, format);
  vfprintf(log->file, format, arguments);
  va_end(arguments);
  fputc('\n', log->file);
  fflush(log->file);
  pthread_mutex_unlock(&lock);
}

// What was logged since the last call. The text is valid until the next.
const char* null_gpu_take_log(void) {
  static char* taken;
  has_reader = true;
  pthread_mutex_lock(&lock);
  if (journal.file) fclose(journal.file);
  free(taken);
  taken = journal.text;
  journal = (Log){0};
  pthread_mutex_unlock(&lock);
  return taken ? taken : "";
}
