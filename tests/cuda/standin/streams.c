// Streams, each with a thread that does its work in order, and events.
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "standin.h"

typedef struct work {
  struct work *next;
  enum { COPY, FILL, HOST_FUNCTION, KERNEL, FAULT } kind;
  void *to;
  const void *from;
  size_t len;
  int value;
  CUhostFn function;
  uint64_t due_us;
  int *pinned_users;
  launch launch;
} work;

// Never freed, so that events and late users can still look at it.
struct CUstream_st {
  CUcontext context;
  unsigned long long context_id;
  work *first, *last;
  uint64_t queued, done;
  bool running, destroyed, capturing;
};

// It has fired once its stream has done `position` pieces of work.
struct CUevent_st {
  CUcontext context;
  unsigned long long context_id;
  CUstream stream;
  uint64_t position;
  bool blocking;
};

static uint64_t now_us(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

static void perform(CUstream stream, work *next) {
  pthread_mutex_unlock(&lock);
  uint64_t now = now_us();
  if (now < next->due_us) usleep((useconds_t)(next->due_us - now));
  pthread_mutex_lock(&lock);
  while (paused && (next->kind == COPY || next->kind == KERNEL) && !stream->context->error) pthread_cond_wait(&changed, &lock);
  if (next->kind == FAULT) stream->context->error = CUDA_ERROR_LAUNCH_FAILED;
  if (next->kind == KERNEL && !stream->context->error) stream->context->error = run_launch(&next->launch);
  if (stream->context->error) return;
  pthread_mutex_unlock(&lock);
  if (next->kind == COPY) memcpy(next->to, next->from, next->len);
  if (next->kind == FILL) memset(next->to, next->value, next->len);
  if (next->kind == HOST_FUNCTION) next->function(next->to);
  pthread_mutex_lock(&lock);
}

static void *run(void *argument) {
  CUstream stream = argument;
  pthread_mutex_lock(&lock);
  for (work *next; (next = stream->first); free(next)) {
    perform(stream, next);
    stream->first = next->next;
    stream->done++;
    if (next->pinned_users) --*next->pinned_users;
    *counter("queued copies") -= next->kind == COPY;
    *counter("queued bytes") -= next->kind == COPY ? (int64_t)next->len : 0;
    pthread_cond_broadcast(&changed);
  }
  stream->running = false;
  pthread_mutex_unlock(&lock);
  return NULL;
}

static CUresult enqueue(CUstream stream, work new) {
  if (stream->capturing) return CUDA_SUCCESS;
  work *added = malloc(sizeof new);
  *added = new;
  added->due_us = now_us() + delay_us;
  *(stream->first ? &stream->last->next : &stream->first) = added;
  stream->last = added;
  stream->queued++;
  if (new.pinned_users) ++*new.pinned_users;
  *counter("queued copies") += new.kind == COPY;
  *counter("queued bytes") += new.kind == COPY ? (int64_t)new.len : 0;
  if (!stream->running) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, run, stream) != 0) abort();
    pthread_detach(thread);
    stream->running = true;
  }
  return CUDA_SUCCESS;
}

static CUstream new_stream(void) {
  CUstream stream = calloc(1, sizeof *stream);
  stream->context = current_context();
  stream->context_id = stream->context->id;
  return stream;
}

// Replaces a default stream's handle with the stream that it means to this thread.
static CUresult resolve(CUstream *stream) {
  static _Thread_local CUstream per_thread;
  if (*stream && *stream != CU_STREAM_LEGACY && *stream != CU_STREAM_PER_THREAD) {
    TRY(need_alive((*stream)->context, (*stream)->context_id));
    return (*stream)->destroyed ? CUDA_ERROR_INVALID_HANDLE : (*stream)->context->error;
  }
  TRY(need_context());
  CUstream *meant = *stream == CU_STREAM_PER_THREAD ? &per_thread : &current_context()->default_stream;
  if (!*meant || (*meant)->context_id != current_context()->id) *meant = new_stream();
  *stream = *meant;
  return CUDA_SUCCESS;
}

static CUresult resolve_current(CUstream *stream) {
  TRY(resolve(stream));
  if ((*stream)->context == current_context()) return CUDA_SUCCESS;
  return violation(CUDA_ERROR_INVALID_CONTEXT, "a stream is used outside its context");
}

static CUresult await(CUstream stream, uint64_t position) {
  TRY(unsafe_during_capture());
  while (stream->done < position) pthread_cond_wait(&changed, &lock);
  return stream->context->error;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  CALL();
  TRY(need_context());
  if (flags != CU_STREAM_NON_BLOCKING) violation(CUDA_SUCCESS, "a stream that waits for the default stream");
  *stream = new_stream();
  ++*counter("streams");
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  CALL();
  TRY(need_alive(stream->context, stream->context_id));
  if (stream->destroyed) return violation(CUDA_ERROR_INVALID_HANDLE, "a stream is destroyed twice");
  stream->destroyed = true;
  --*counter("streams");
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  CALL();
  TRY(resolve(&stream));
  *context = stream->context;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  CALL();
  TRY(resolve(&stream));
  return await(stream, stream->queued);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  CALL();
  TRY(resolve(&stream));
  if (mode != CU_STREAM_CAPTURE_MODE_GLOBAL || stream->capturing) return CUDA_ERROR_INVALID_VALUE;
  stream->capturing = true;
  if (captures++ == 0) capture_invalidated = false;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  CALL();
  if (!stream->capturing) return CUDA_ERROR_ILLEGAL_STATE;
  stream->capturing = false;
  captures--;
  *graph = NULL;
  return capture_invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return graph ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  CALL();
  TRY(resolve(&stream));
  *status = stream->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  CALL();
  TRY(need_context());
  *event = calloc(1, sizeof **event);
  **event = (struct CUevent_st){.context = current_context(), .blocking = flags & CU_EVENT_BLOCKING_SYNC};
  (*event)->context_id = current_context()->id;
  ++*counter("events");
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  CALL();
  TRY(need_alive(event->context, event->context_id));
  free(event);
  --*counter("events");
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  CALL();
  TRY(need_alive(event->context, event->context_id));
  TRY(resolve(&stream));
  if (stream->context != event->context) return violation(CUDA_ERROR_INVALID_HANDLE, "an event of another context");
  if (stream->capturing) return violation(CUDA_SUCCESS, "an event is recorded into a graph");
  event->stream = stream;
  event->position = stream->queued;
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  CALL();
  TRY(need_alive(event->context, event->context_id));
  TRY(unsafe_during_capture());
  TRY(event->context->error);
  return event->stream && event->stream->done < event->position ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  CALL();
  TRY(need_alive(event->context, event->context_id));
  if (!event->blocking) violation(CUDA_SUCCESS, "a wait that spins");
  return event->stream ? await(event->stream, event->position) : CUDA_SUCCESS;
}

static CUresult copy(CUstream stream, CUdeviceptr device, void *host, size_t len, bool to_device) {
  void *bytes;
  TRY(resolve_current(&stream));
  TRY(device_bytes(device, len, &bytes));
  int *users = pinned_users(host, len);
  if (!users) violation(CUDA_SUCCESS, "an asynchronous copy with memory that is not pinned");
  void *to = to_device ? bytes : host, *from = to_device ? host : bytes;
  return enqueue(stream, (work){.kind = COPY, .to = to, .from = from, .len = len, .pinned_users = users});
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t len, CUstream stream) {
  CALL();
  return copy(stream, to, (void *)from, len, true);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t len, CUstream stream) {
  CALL();
  return copy(stream, from, to, len, false);
}

#ifndef STANDIN_UNBATCHED
// Not in NVIDIA's documentation: vLLM's users have reported it of driver 580.
enum { CRASHING_BATCH = 51828 };

CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *lens, size_t count, CUmemcpyAttributes *how,
                            size_t *how_starts, size_t how_count,
#if CUDA_VERSION < 13000
                            size_t *failed,
#endif
                            CUstream stream) {
  CALL();
  if (!stream || stream == CU_STREAM_LEGACY || count == 0 || how_count != 1 || *how_starts != 0 ||
      how->flags > CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE ||
      (how->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM &&
       how->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_ANY)) {
    return violation(CUDA_ERROR_INVALID_VALUE, "a malformed batch");
  }
  if (count >= CRASHING_BATCH) return violation(CUDA_ERROR_INVALID_VALUE, "a batch that has crashed real drivers");
#if CUDA_VERSION < 13000
  *failed = SIZE_MAX;
#endif
  if (stream->context->device == WITHOUT_HOST_POINTERS) return enqueue(stream, (work){.kind = FAULT});
  for (size_t i = count; i-- > 0;) {
    bool to_device = is_device(to[i]);
    void *host = (void *)(uintptr_t)(to_device ? from[i] : to[i]);
    TRY(copy(stream, to_device ? to[i] : from[i], host, lens[i], to_device));
  }
  *counter("unordered copies") += how->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_ANY ? (int64_t)count : 0;
  *counter("batched copies") += (int64_t)count;
  *counter("overlapped copies") += how->flags ? (int64_t)count : 0;
  return CUDA_SUCCESS;
}
#endif

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t len, CUstream stream) {
  CALL();
  void *bytes;
  TRY(resolve_current(&stream));
  TRY(device_bytes(to, len, &bytes));
  return enqueue(stream, (work){.kind = FILL, .to = bytes, .value = value, .len = len});
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *user) {
  CALL();
  TRY(resolve(&stream));
  return enqueue(stream, (work){.kind = HOST_FUNCTION, .function = function, .to = user});
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments,
                        void **extra) {
  CALL();
  if (!grid_x || !block_x || block_x > 1024) return CUDA_ERROR_INVALID_VALUE;
  if (grid_y * grid_z * block_y * block_z != 1 || shared || extra) return CUDA_ERROR_NOT_SUPPORTED;
  TRY(resolve_current(&stream));
  work new = {.kind = KERNEL, .launch = {.blocks = grid_x, .threads = block_x}};
  TRY(prepare_launch(&new.launch, function, arguments));
  return enqueue(stream, new);
}
