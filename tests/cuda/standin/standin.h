// A stand-in for libcuda, for machines without a GPU. It is built against NVIDIA's cuda.h, which checks every
// signature, and it is as unforgiving as the rules allow:
//
// - Device addresses fault when the CPU touches them.
// - A copy reads its source late, on its stream's thread and in stream order. A batch runs backwards.
// - A call in the wrong context fails, and so does a copy across two allocations.
// - A context that is destroyed or reset takes its allocations, registrations, streams and events along. Passing it
//   or them to any call is undefined, and so a violation.
// - A kernel is interpreted, and faults on an access that is unaligned, or outside device and pinned memory.
// - A call that is unsafe during another thread's graph capture invalidates that capture.
//
// What a real driver would let pass, at the cost of speed or of luck, is recorded as a violation.
#pragma once

#include <cuda.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

// ---- Controls for tests

// How long after it is queued a copy runs.
void standin_delay(uint64_t microseconds);
// While paused, no asynchronous copy runs.
void standin_pause(int paused);
// After `skip` more calls of `function`, which is named without its _v2, the next `times` give `code`.
void standin_fail(const char *function, int code, int skip, int times);
// The next call of `function` blocks, as on a full launch queue, until this is called again with 0.
void standin_stall(const char *function, int stalled);
// The major compute capability of both devices, which starts as 9.
void standin_capability(int major);
// Gives a context a sticky error, and discards its queued copies.
void standin_kill(CUcontext context, int code);
// The calls of a function so far, "batched copies", "overlapped copies", "unordered copies", "violations", or how many
// "queued copies", "queued bytes", "pinned bytes", "stalled calls", "modules", "streams" or "events" there are now.
int64_t standin_count(const char *name);

// ---- Shared between its files. One lock guards everything.

#pragma GCC visibility push(hidden)

// The second device is like one in WSL: registered memory has other addresses there, so a batch that names it faults.
enum { DEVICES = 2, WITHOUT_HOST_POINTERS = 1 };

struct CUctx_st {
  int device;
  unsigned long long id;
  CUresult error;
  CUstream default_stream;
  // A primary context comes back under the same handle, with another id.
  bool destroyed;
};

extern pthread_mutex_t lock;
extern pthread_cond_t changed;
extern uint64_t delay_us;
extern bool paused;
extern int capability;

int64_t *counter(const char *name);
CUresult violation(CUresult code, const char *what);
CUresult begin_call(const char *function);
void end_call(const CUresult *);

// Holds the lock until the function returns, counts the call, and returns an injected error.
#define CALL()                                                              \
  __attribute__((cleanup(end_call))) CUresult injected = begin_call(__func__); \
  if (injected) return injected

#define TRY(expression)             \
  do {                              \
    CUresult result = (expression); \
    if (result) return result;      \
  } while (0)

CUcontext current_context(void);
// Fails unless this thread has a current context that is alive.
CUresult need_context(void);
// Fails unless a context, or the context with this id in which something was made, still exists.
CUresult need_alive(CUcontext context, unsigned long long id);
// For calls that a graph capture on another thread forbids.
CUresult unsafe_during_capture(void);
extern int captures;
extern bool capture_invalidated;

// Finds the bytes behind a device range, which must be reachable from the current context.
CUresult device_bytes(CUdeviceptr address, size_t len, void **bytes);
bool is_device(CUdeviceptr address);
// The count of queued copies that use a pinned range, or NULL if it is not all in one that the current context may use.
int *pinned_users(const void *start, size_t len);
// Finds the bytes that one access of a kernel in this context reaches.
CUresult kernel_bytes(CUcontext context, uintptr_t address, size_t len, void **bytes);
// Frees and unpins all that belongs to a context.
void free_all(CUcontext context);

enum { MOST_PARAMETERS = 4 };

typedef struct {
  CUmodule module;
  unsigned blocks, threads;
  uint64_t arguments[MOST_PARAMETERS];
} launch;

CUresult prepare_launch(launch *made, CUfunction function, void **arguments);
CUresult run_launch(const launch *launch);

#pragma GCC visibility pop
