// Defines each function of ferry.h as a call into a library that is opened at run time.
#include <dlfcn.h>
#include <ferry/load.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

// cmake/Loader.cmake writes functions.h from ferry.h, as a line of
// FUNCTION(result, name, (parameters), (arguments), what to do with no library) for each.
#define FUNCTION(result, name, parameters, arguments, otherwise) result(*name) parameters;
static struct {
#include "functions.h"
} api;
#undef FUNCTION

enum { untried, failed, loaded };
static atomic_int state;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char failure[1024];
static _Thread_local char last_error[sizeof failure];

// POSIX allows the casts, which ISO C has no form for.
static int resolve(void *library, const char *path) {
  uint32_t (*abi_version)(void) = __extension__(uint32_t(*)(void)) dlsym(library, "ferry_abi_version");
  const unsigned major = abi_version ? abi_version() >> 16 : 0, minor = abi_version ? abi_version() & 0xffff : 0;
  if (abi_version && (major != FERRY_ABI_MAJOR || minor < FERRY_ABI_MINOR)) {
    snprintf(failure, sizeof failure, "%s is Ferry %u.%u, but this program needs %d.%d or a later %d.x", path, major,
             minor, FERRY_ABI_MAJOR, FERRY_ABI_MINOR, FERRY_ABI_MAJOR);
    return failed;
  }
#define FUNCTION(result, name, parameters, arguments, otherwise)                 \
  if (!(api.name = __extension__(result(*) parameters) dlsym(library, #name))) { \
    snprintf(failure, sizeof failure, "%s has no function %s", path, #name);     \
    return failed;                                                               \
  }
#include "functions.h"
#undef FUNCTION
  return loaded;
}

// A call never tries again by itself, or it could open another library than the one that was named.
static int load(const char *path, int tries_again) {
  if (state == loaded) return 1;
  pthread_mutex_lock(&mutex);
  if (state == untried || (state == failed && tries_again)) {
    path = path ? path : "libferry.so.1";
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) snprintf(failure, sizeof failure, "cannot load Ferry: %s", dlerror());
    state = library ? resolve(library, path) : failed;
    if (library && state == failed) dlclose(library);
  }
  snprintf(last_error, sizeof last_error, "%s", failure);
  pthread_mutex_unlock(&mutex);
  return state == loaded;
}

ferry_status ferry_load(const char *path) { return load(path, 1) ? FERRY_OK : FERRY_UNSUPPORTED; }

#define FUNCTION(result, name, parameters, arguments, otherwise) \
  result name parameters {                                       \
    if (!load(NULL, 0)) {                                        \
      otherwise;                                                 \
    }                                                            \
    return api.name arguments;                                   \
  }
#include "functions.h"
