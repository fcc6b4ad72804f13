// Preloaded, it spoils the reads and writes of the files under $BAD_DISK, for as long as that folder has a file named:
//
//   frozen  writes wait
//   full    writes give ENOSPC
//   failed  reads and writes give EIO
//
// With $KILL_AT_STEP=N, the process is killed before its Nth call that changes a file there.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int is_on_it(int fd) {
  char link[64], path[PATH_MAX] = {0};
  const char *disk = getenv("BAD_DISK");
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  return readlink(link, path, sizeof path - 1) > 0 && strncmp(path, disk, strlen(disk)) == 0;
}

static int is(const char *state) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", getenv("BAD_DISK"), state);
  return access(path, F_OK) == 0;
}

static void step(int fd) {
  static atomic_int steps;
  const char *last = getenv("KILL_AT_STEP");
  if (last && is_on_it(fd) && ++steps == atoi(last)) kill(getpid(), SIGKILL);
}

// ISO C has no cast from dlsym's result to a function.
#define CALL_REAL(name, ...)                    \
  __typeof__(name) *real;                       \
  *(void **)&real = dlsym(RTLD_NEXT, #name);    \
  return real(__VA_ARGS__)

ssize_t pread64(int fd, void *bytes, size_t len, off64_t at) {
  if (is_on_it(fd) && is("failed")) return errno = EIO, -1;
  CALL_REAL(pread64, fd, bytes, len, at);
}

ssize_t pwrite64(int fd, const void *bytes, size_t len, off64_t at) {
  step(fd);
  if (is_on_it(fd)) {
    while (is("frozen")) usleep(10000);
    if (is("failed")) return errno = EIO, -1;
    if (is("full")) return errno = ENOSPC, -1;
  }
  CALL_REAL(pwrite64, fd, bytes, len, at);
}

int fsync(int fd) {
  step(fd);
  CALL_REAL(fsync, fd);
}

int ftruncate64(int fd, off64_t len) {
  step(fd);
  CALL_REAL(ftruncate64, fd, len);
}
