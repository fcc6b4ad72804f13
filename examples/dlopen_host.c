// A host in plain C that loads Ferry at run time, stores a chunk, reads it back and unloads it again.
//
//   dlopen_host [LIBRARY [URL]]
#include <dlfcn.h>
#include <ferry.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Declares a pointer with the function's own name and type. POSIX allows this cast, which ISO C has no form for.
#define LOAD(name) __typeof__(name) *name = __extension__(__typeof__(name)) symbol(library, #name)

static void die(const char *what, const char *why) {
  fprintf(stderr, "dlopen_host: %s: %s\n", what, why);
  exit(1);
}

static void *symbol(void *library, const char *name) {
  void *address = dlsym(library, name);
  if (!address) die(name, dlerror());
  return address;
}

int main(int argc, char **argv) {
  void *library = dlopen(argc > 1 ? argv[1] : "libferry.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) die("dlopen", dlerror());
  LOAD(ferry_abi_version);
  LOAD(ferry_last_error);
  LOAD(ferry_runtime_new);
  LOAD(ferry_runtime_release);
  LOAD(ferry_kv_open);
  LOAD(ferry_kv_put);
  LOAD(ferry_kv_get);
  LOAD(ferry_kv_release);
  LOAD(ferry_request_wait);
  LOAD(ferry_request_release);
  if (ferry_abi_version() >> 16 != FERRY_ABI_MAJOR) die("version", "the library has another ABI");

  ferry_runtime *runtime;
  ferry_kv *kv;
  const char *options[] = {"io_threads=1", NULL};
  if (ferry_runtime_new(options, &runtime) != FERRY_OK) die("runtime", ferry_last_error());
  if (ferry_kv_open(runtime, argc > 2 ? argv[2] : "mem://example", NULL, &kv) != FERRY_OK) {
    die("open", ferry_last_error());
  }

  char stored[] = "a very small KV-cache chunk", loaded[sizeof stored] = "";
  ferry_span span = {.ptr = stored, .len = sizeof stored};
  ferry_item item = {.key = "dlopen_host", .key_len = strlen("dlopen_host"), .spans = &span, .span_count = 1};
  ferry_request *request;
  if (ferry_kv_put(kv, &item, 1, NULL, &request) != FERRY_OK || ferry_request_wait(request, -1) != FERRY_OK) {
    die("put", ferry_last_error());
  }
  ferry_request_release(request);

  span.ptr = loaded;
  if (ferry_kv_get(kv, &item, 1, NULL, &request) != FERRY_OK || ferry_request_wait(request, -1) != FERRY_OK) {
    die("get", ferry_last_error());
  }
  ferry_request_release(request);
  if (memcmp(stored, loaded, sizeof stored) != 0) die("get", "the bytes differ");
  printf("read back: %s\n", loaded);

  ferry_kv_release(kv);
  ferry_runtime_release(runtime);
  return dlclose(library);
}
