// Devices, contexts, and each thread's context stack and capture mode.
#include <stdio.h>
#include <stdlib.h>

#include "standin.h"

int captures;
bool capture_invalidated;

static _Thread_local CUcontext stack[16];
static _Thread_local size_t depth;
static _Thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static CUcontext primary[DEVICES];

CUcontext current_context(void) { return depth ? stack[depth - 1] : NULL; }

CUresult need_context(void) { return depth ? current_context()->error : CUDA_ERROR_INVALID_CONTEXT; }

CUresult need_alive(CUcontext context, unsigned long long id) {
  if (!context->destroyed && context->id == id) return CUDA_SUCCESS;
  return violation(CUDA_ERROR_CONTEXT_IS_DESTROYED, "a destroyed context, or something of it, is passed to a call");
}

CUresult unsafe_during_capture(void) {
  if (captures == 0 || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  capture_invalidated = true;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

static CUresult push(CUcontext context) {
  if (!context || depth == sizeof stack / sizeof *stack) return violation(CUDA_ERROR_INVALID_VALUE, "a bad push");
  TRY(need_alive(context, context->id));
  stack[depth++] = context;
  return CUDA_SUCCESS;
}

// The handles are never freed, so that a late use can be seen.
static CUcontext start_context(CUcontext context, CUdevice device) {
  static unsigned long long last_id;
  if (!context) context = malloc(sizeof *context);
  *context = (struct CUctx_st){.device = device, .id = ++last_id};
  return context;
}

static void end_context(CUcontext context) {
  context->error = CUDA_ERROR_CONTEXT_IS_DESTROYED;
  context->destroyed = true;
  free_all(context);
}

CUresult cuInit(unsigned flags) {
  CALL();
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return flags ? CUDA_ERROR_INVALID_VALUE : visible && !*visible ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  CALL();
  *count = DEVICES;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  CALL();
  *device = ordinal;
  return ordinal >= 0 && ordinal < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice device) {
  CALL();
  snprintf(name, (size_t)len, "stand-in %d (not a GPU)", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
  CALL();
  switch (name) {
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: *value = device != WITHOUT_HOST_POINTERS; break;
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID: *value = device == WITHOUT_HOST_POINTERS ? -1 : 0; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  CALL();
  if (!primary[device] || primary[device]->destroyed) primary[device] = start_context(primary[device], device);
  *context = primary[device];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  CALL();
  *flags = 0;
  *active = primary[device] && !primary[device]->destroyed;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  CALL();
  if (primary[device]) end_context(primary[device]);
  return CUDA_SUCCESS;
}

// By its full name, since CUDA 13's header maps cuCtxCreate to a later version.
CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
  CALL();
  (void)flags;
  return push(*context = start_context(NULL, device));
}

CUresult cuCtxDestroy(CUcontext context) {
  CALL();
  TRY(need_alive(context, context->id));
  end_context(context);
  depth -= current_context() == context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
  CALL();
  TRY(need_alive(context, context->id));
  *id = context->id;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
  CALL();
  TRY(need_context());
  *device = current_context()->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  CALL();
  *context = current_context();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  CALL();
  return push(context);
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  CALL();
  if (depth == 0) return violation(CUDA_ERROR_INVALID_CONTEXT, "a pop without a push");
  depth--;
  if (context) *context = stack[depth];
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  CALL();
  CUstreamCaptureMode previous = capture_mode;
  capture_mode = *mode;
  *mode = previous;
  return CUDA_SUCCESS;
}
