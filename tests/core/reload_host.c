// Loads, uses and unloads the library several times, from a thread that outlives each unload. Strict C11.
#define _POSIX_C_SOURCE 200809L
#include <dirent.h>
#include <dlfcn.h>
#include <ferry.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

static int thread_count(void) {
  int count = 0;
  DIR *tasks = opendir("/proc/self/task");
  for (struct dirent *task; (task = readdir(tasks));) count += task->d_name[0] != '.';
  closedir(tasks);
  return count;
}

static void *reload(void *path) {
  for (int round = 0; round < 3; ++round) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    CHECK(library);
    CHECK(round > 0 || thread_count() == 2);
    ferry_status (*runtime_new)(const char *const *, ferry_runtime **);
    void (*runtime_release)(ferry_runtime *);
    CHECK(*(void **)&runtime_new = dlsym(library, "ferry_runtime_new"));
    CHECK(*(void **)&runtime_release = dlsym(library, "ferry_runtime_release"));
    // An error leaves a destructor on this thread, which runs after the last dlclose.
    CHECK(runtime_new(NULL, NULL) == FERRY_INVALID);
    ferry_runtime *runtime;
    CHECK(runtime_new(NULL, &runtime) == FERRY_OK);
    runtime_release(runtime);
    CHECK(dlclose(library) == 0);
  }
  return NULL;
}

int main(int argc, char **argv) {
  pthread_t thread;
  CHECK(argc == 2 && pthread_create(&thread, NULL, reload, argv[1]) == 0 && pthread_join(thread, NULL) == 0);
  puts("reloaded");
}
