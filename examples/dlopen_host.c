// A host in plain C that loads Ferry at run time, stores a chunk and reads it back. It links Ferry::loader.
//
//   dlopen_host [LIBRARY [URL]]
#include <ferry/load.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void die(const char *what, const char *why) {
  fprintf(stderr, "dlopen_host: %s: %s\n", what, why);
  exit(1);
}

int main(int argc, char **argv) {
  if (ferry_load(argc > 1 ? argv[1] : NULL) != FERRY_OK) die("load", ferry_last_error());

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
}
