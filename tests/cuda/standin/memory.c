// Device and pinned memory. Device addresses come from a range that the CPU may not touch, one right after another, and
// their bytes are kept elsewhere.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "standin.h"

enum { ALIGNMENT = 512, GRANULARITY = 2 << 20 };
static const size_t ADDRESS_SPACE = (size_t)64 << 30;

typedef struct block {
  struct block *next;
  enum { PLAIN, POOLED, MANAGED, RESERVED, MAPPED, PINNED } kind;
  uintptr_t start;
  size_t len;
  char *bytes;
  int device;
  CUcontext context;
  bool portable;
  unsigned long long id;
  int users;
} block;

static block *blocks;

static block *add(block new) {
  static unsigned long long last_id;
  new.id = new.kind == RESERVED ? 0 : ++last_id;
  new.next = blocks;
  blocks = malloc(sizeof new);
  *blocks = new;
  if (new.kind == PINNED) *counter("pinned bytes") += (int64_t)new.len;
  return blocks;
}

static block *find(uintptr_t address, bool reservation) {
  block *at = blocks;
  while (at && (address - at->start >= at->len || (at->kind == RESERVED) != reservation)) at = at->next;
  return at;
}

static CUresult discard(uintptr_t start, bool reservation) {
  block *found = find(start, reservation), **link = &blocks;
  if (!found || found->start != start) return violation(CUDA_ERROR_INVALID_VALUE, "a free of unknown memory");
  while (*link != found) link = &(*link)->next;
  *link = found->next;
  if (found->kind == PINNED) *counter("pinned bytes") -= (int64_t)found->len;
  if (found->users > 0) return violation(CUDA_SUCCESS, "memory is unpinned under a queued copy");
  free(found->bytes);
  free(found);
  return CUDA_SUCCESS;
}

static CUdeviceptr new_addresses(size_t len) {
  static uintptr_t next, end;
  if (!next) {
    next = (uintptr_t)mmap(NULL, ADDRESS_SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    end = next + ADDRESS_SPACE;
  }
  uintptr_t start = next;
  next += (len + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  if (next > end || start == (uintptr_t)MAP_FAILED) abort();
  return start;
}

static CUresult allocate(CUdeviceptr *address, size_t len, int kind) {
  TRY(need_context());
  TRY(unsafe_during_capture());
  CUcontext context = current_context(), owner = kind == POOLED ? NULL : context;
  *address = new_addresses(len);
  add((block){NULL, kind, *address, len, calloc(1, len), context->device, owner, false, 0, 0});
  return CUDA_SUCCESS;
}

bool is_device(CUdeviceptr address) {
  block *found = find(address, false);
  return found && found->kind != PINNED;
}

CUresult device_bytes(CUdeviceptr address, size_t len, void **bytes) {
  block *found = find(address, false);
  if (!is_device(address) || len > found->start + found->len - address) {
    return violation(CUDA_ERROR_INVALID_VALUE, "a copy that is not within one allocation");
  }
  if (found->context ? found->context != current_context() : found->device != current_context()->device) {
    return violation(CUDA_ERROR_INVALID_CONTEXT, "a copy in the wrong context");
  }
  *bytes = found->bytes + (address - found->start);
  return CUDA_SUCCESS;
}

int *pinned_users(const void *start, size_t len) {
  block *found = find((uintptr_t)start, false);
  bool usable = found && found->kind == PINNED && (uintptr_t)start + len <= found->start + found->len &&
                (found->portable || found->context == current_context());
  return usable ? &found->users : NULL;
}

CUresult kernel_bytes(CUcontext context, uintptr_t address, size_t len, void **bytes) {
  if (address % len != 0) return violation(CUDA_ERROR_MISALIGNED_ADDRESS, "a kernel's access is not aligned");
  block *found = find(address, false);
  bool is_own = found && (found->context ? found->context == context : found->device == context->device);
  bool is_pinned = found && found->kind == PINNED;
  if (!is_own || len > found->start + found->len - address || (is_pinned && context->device == WITHOUT_HOST_POINTERS)) {
    return violation(CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel's access is out of bounds");
  }
  *bytes = is_pinned ? (char *)address : found->bytes + (address - found->start);
  return CUDA_SUCCESS;
}

void free_all(CUcontext context) {
  for (block *at = blocks, *next; at; at = next) {
    next = at->next;
    if (at->context == context) discard(at->start, false);
  }
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t len) {
  CALL();
  return allocate(address, len, PLAIN);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t len, unsigned flags) {
  CALL();
  return flags ? allocate(address, len, MANAGED) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t len, CUstream stream) {
  CALL();
  (void)stream;
  return allocate(address, len, POOLED);
}

CUresult cuMemFree(CUdeviceptr address) {
  CALL();
  return discard(address, false);
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
  CALL();
  (void)option;
  *granularity = GRANULARITY;
  return properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t len, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  CALL();
  if (len % GRANULARITY || alignment || hint || flags) return CUDA_ERROR_INVALID_VALUE;
  *address = add((block){.kind = RESERVED, .start = new_addresses(len), .len = len})->start;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t len) {
  CALL();
  (void)len;
  return discard(address, true);
}

// A handle is only its device's number: the bytes come with the mapping.
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t len, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
  CALL();
  *handle = (CUmemGenericAllocationHandle)properties->location.id;
  bool valid = len % GRANULARITY == 0 && !flags && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
               properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  CALL();
  return handle < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemMap(CUdeviceptr address, size_t len, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  CALL();
  if (!find(address, true) || offset || flags) return CUDA_ERROR_INVALID_VALUE;
  add((block){.kind = MAPPED, .start = address, .len = len, .bytes = calloc(1, len), .device = (int)handle});
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t len, const CUmemAccessDesc *access, size_t count) {
  CALL();
  block *found = find(address, false);
  bool valid = found && found->len == len && count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
               access->location.id == found->device && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t len) {
  CALL();
  (void)len;
  return discard(address, false);
}

static CUresult pin(void *start, size_t len, bool owned, bool portable) {
  TRY(need_context());
  TRY(unsafe_during_capture());
  for (block *at = blocks; at; at = at->next) {
    if (at->start < (uintptr_t)start + len && (uintptr_t)start < at->start + at->len) {
      return violation(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "pinned twice");
    }
  }
  add((block){NULL, PINNED, (uintptr_t)start, len, owned ? start : NULL, 0, current_context(), portable, 0, 0});
  return CUDA_SUCCESS;
}

static CUresult unpin(void *start, bool owned) {
  if (!current_context()) return CUDA_ERROR_INVALID_CONTEXT;
  TRY(unsafe_during_capture());
  const block *found = find((uintptr_t)start, false);
  if (found && (found->bytes != NULL) != owned) return violation(CUDA_ERROR_INVALID_VALUE, "the wrong call to unpin");
  void *page = (char *)start - (uintptr_t)start % (uintptr_t)getpagesize();
  if (msync(page, 1, MS_ASYNC) != 0) violation(CUDA_SUCCESS, "memory is unmapped while it is registered");
  return discard((uintptr_t)start, false);
}

CUresult cuMemHostRegister(void *start, size_t len, unsigned flags) {
  CALL();
  return pin(start, len, false, flags & CU_MEMHOSTREGISTER_PORTABLE);
}

CUresult cuMemHostAlloc(void **start, size_t len, unsigned flags) {
  CALL();
  return pin(*start = calloc(1, len), len, true, flags & CU_MEMHOSTALLOC_PORTABLE);
}

CUresult cuMemHostUnregister(void *start) {
  CALL();
  return unpin(start, false);
}

CUresult cuMemFreeHost(void *start) {
  CALL();
  return unpin(start, true);
}

// Memory that the driver does not know has the attributes of an empty block.
static CUresult attribute(void *out, CUpointer_attribute name, CUdeviceptr address) {
  static const block nothing;
  const block *backed = find(address, false), *reserved = find(address, true), *found = backed ? backed : reserved;
  const block *at = found ? found : &nothing, *range = reserved ? reserved : at;
  bool needs_context = name == CU_POINTER_ATTRIBUTE_RANGE_SIZE || name == CU_POINTER_ATTRIBUTE_MAPPING_SIZE;
  if (needs_context && !current_context()) return CUDA_ERROR_INVALID_CONTEXT;
  switch (name) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *(unsigned *)out = !found ? 0 : at->kind == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(bool *)out = at->kind == MANAGED; break;
    case CU_POINTER_ATTRIBUTE_MAPPED: *(bool *)out = backed; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)out = found ? at->device : CU_DEVICE_INVALID; break;
    case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)out = at->context; break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: *(unsigned long long *)out = at->id; break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)out = range->start; break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)out = range->len; break;
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: *(CUdeviceptr *)out = at->start; break;
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE: *(size_t *)out = at->len; break;
    default: return violation(CUDA_ERROR_INVALID_VALUE, "an attribute that the stand-in lacks");
  }
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute name, CUdeviceptr address) {
  CALL();
  return find(address, false) ? attribute(out, name, address) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **outs, CUdeviceptr address) {
  CALL();
  for (unsigned i = 0; i < count; i++) TRY(attribute(outs[i], names[i], address));
  return CUDA_SUCCESS;
}

// Copies at once, overtaking whatever is queued, so that a test sees what the device holds now.
static CUresult copy_now(CUdeviceptr address, char *host, size_t len, bool to_device) {
  TRY(need_context());
  while (len > 0) {
    block *found = find(address, false);
    if (!is_device(address)) return CUDA_ERROR_INVALID_VALUE;
    size_t offset = address - found->start, step = len < found->len - offset ? len : found->len - offset;
    memcpy(to_device ? found->bytes + offset : host, to_device ? host : found->bytes + offset, step);
    address += step, host += step, len -= step;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t len) {
  CALL();
  return copy_now(to, (char *)from, len, true);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t len) {
  CALL();
  return copy_now(from, to, len, false);
}
