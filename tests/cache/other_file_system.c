// Preloaded, it gives every file system the type in $FILE_SYSTEM_TYPE.
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>

int fstatfs64(int fd, struct statfs64 *found) {
  (void)fd;
  memset(found, 0, sizeof *found);
  found->f_type = strtol(getenv("FILE_SYSTEM_TYPE"), NULL, 0);
  return 0;
}
