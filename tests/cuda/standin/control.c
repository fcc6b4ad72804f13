// The lock, the counters and the injected errors.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "standin.h"

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
uint64_t delay_us = 1000;
bool paused;
int capability = 9;

static struct entry {
  char name[48];
  int64_t count;
  int code, skip, times;
  bool will_stall, is_stalled;
} entries[128];

static struct entry *entry(const char *name) {
  char plain[sizeof entries->name];
  snprintf(plain, sizeof plain, "%s", name);
  char *version = strstr(plain, "_v");
  if (version) *version = '\0';
  struct entry *found = entries;
  while (*found->name && strcmp(found->name, plain) != 0) {
    if (++found == entries + sizeof entries / sizeof *entries) abort();
  }
  strcpy(found->name, plain);
  return found;
}

int64_t *counter(const char *name) { return &entry(name)->count; }

CUresult violation(CUresult code, const char *what) {
  ++*counter("violations");
  fprintf(stderr, "libcuda stand-in: %s\n", what);
  return code;
}

CUresult begin_call(const char *function) {
  pthread_mutex_lock(&lock);
  struct entry *call = entry(function);
  call->count++;
  if (call->will_stall) {
    call->will_stall = false;
    ++*counter("stalled calls");
    while (call->is_stalled) pthread_cond_wait(&changed, &lock);
    --*counter("stalled calls");
  }
  if (*counter("cuInit") == 0) return CUDA_ERROR_NOT_INITIALIZED;
  if (call->times == 0 || call->skip-- > 0) return CUDA_SUCCESS;
  call->times--;
  return (CUresult)call->code;
}

void end_call(const CUresult *unused) {
  (void)unused;
  pthread_mutex_unlock(&lock);
}

#define LOCKED(statement)           \
  pthread_mutex_lock(&lock);        \
  statement;                        \
  pthread_cond_broadcast(&changed); \
  pthread_mutex_unlock(&lock)

void standin_delay(uint64_t microseconds) { LOCKED(delay_us = microseconds); }

void standin_capability(int major) { LOCKED(capability = major); }

void standin_pause(int value) { LOCKED(paused = value); }

void standin_stall(const char *function, int stalled) {
  LOCKED(struct entry *call = entry(function); call->will_stall = call->is_stalled = stalled);
}

void standin_kill(CUcontext context, int code) { LOCKED(context->error = (CUresult)code); }

void standin_fail(const char *function, int code, int skip, int times) {
  LOCKED(struct entry *call = entry(function); call->code = code; call->skip = skip; call->times = times);
}

int64_t standin_count(const char *name) {
  pthread_mutex_lock(&lock);
  int64_t count = *counter(name);
  pthread_mutex_unlock(&lock);
  return count;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAME(code) \
  case code:       \
    *name = #code; \
    return CUDA_SUCCESS
  switch (error) {
    NAME(CUDA_ERROR_INVALID_VALUE);
    NAME(CUDA_ERROR_OUT_OF_MEMORY);
    NAME(CUDA_ERROR_NO_DEVICE);
    NAME(CUDA_ERROR_INVALID_CONTEXT);
    NAME(CUDA_ERROR_INVALID_HANDLE);
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    NAME(CUDA_ERROR_LAUNCH_FAILED);
    NAME(CUDA_ERROR_NOT_SUPPORTED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    default:
      *name = NULL;
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  TRY(cuGetErrorName(error, text));
  *text = "from the stand-in";
  return CUDA_SUCCESS;
}
