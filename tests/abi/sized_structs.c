// Passes every struct that starts with struct_size, at its first released size, and prints its name. Each ends at a page
// that cannot be touched, so a library that reads or writes past that size crashes.
#include <ferry.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) CHECK((call) == FERRY_OK)
#define GUARDED(type) ((type *)guarded(#type, sizeof(type)))

static void fail(int line, const char *what) {
  fprintf(stderr, "line %d: %s (last error: %s)\n", line, what, ferry_last_error());
  _Exit(1);
}

static void *guarded(const char *name, uint32_t size) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char *start = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(start != MAP_FAILED && mprotect(start + page, page, PROT_NONE) == 0);
  puts(name);
  return memcpy(start + page - size, &size, sizeof size);
}

static ferry_runtime *runtime;
static ferry_submit *submit;
static ferry_request *request;

// Waits for the request that a call has just put in `request`, which lives until the next call.
#define RUN(function, ...)                       \
  do {                                           \
    ferry_request_release(request);              \
    OK(function(__VA_ARGS__, submit, &request)); \
    OK(ferry_request_wait(request, -1));         \
  } while (0)

static void count_call(void *user, ferry_request *done) {
  (void)done;
  ++*(int *)user;
}

static void check_submit(ferry_fs *fs) {
  char bytes[8] = "abc";
  int calls = 0;
  RUN(ferry_fs_write, fs, "short", &(ferry_span){.ptr = bytes, .len = 3}, 1);

  ferry_submit defaults = *submit;
  submit->flags = FERRY_FLAG_ALLOW_SHORT;
  submit->priority = FERRY_PRIORITY_PREFETCH;
  submit->timeout_ms = UINT32_MAX;
  submit->user = &calls;
  submit->on_done = count_call;
  RUN(ferry_fs_read, fs, "short", 0, &(ferry_span){.ptr = bytes, .len = sizeof bytes}, 1);
  CHECK(calls == 1 && ferry_request_item_bytes(request, 0) == 3);

  ferry_request *popped;
  *submit = defaults;
  OK(ferry_queue_new(&submit->queue));
  RUN(ferry_fs_remove, fs, "short");
  OK(ferry_queue_pop(submit->queue, -1, &popped));
  CHECK(popped == request);
  ferry_request_release(popped);
  ferry_queue_release(submit->queue);
  *submit = defaults;
}

static void check_progress(ferry_fs *fs, const char *directory) {
  RUN(ferry_fs_write, fs, "tree/file", &(ferry_span){.ptr = "12345", .len = 5}, 1);
  RUN(ferry_fs_download, fs, "tree", directory, NULL);
  ferry_progress *progress = GUARDED(ferry_progress);
  OK(ferry_request_progress(request, progress));
  CHECK(progress->struct_size == sizeof *progress && progress->bytes_done == 5 && progress->bytes_total == 5);
  CHECK(progress->files_done == 1 && progress->files_total == 1);
}

static void check_tensor_info(ferry_fs *fs) {
  char header[] = "{\"w\":{\"dtype\":\"BF16\",\"shape\":[2,3],\"data_offsets\":[0,12]}}", values[12] = {0};
  uint64_t header_len = strlen(header);
  ferry_span file[] = {{.ptr = &header_len, .len = 8}, {.ptr = header, .len = header_len}, {.ptr = values, .len = 12}};
  RUN(ferry_fs_write, fs, "w.safetensors", file, 3);
  RUN(ferry_tensors_open, fs, "w.safetensors", NULL);
  ferry_tensors *tensors;
  OK(ferry_tensors_take(request, &tensors));
  ferry_tensor_info *info = GUARDED(ferry_tensor_info);
  OK(ferry_tensors_info(tensors, 0, info));
  CHECK(info->struct_size == sizeof *info && !strcmp(info->name, "w") && !strcmp(info->dtype, "BF16"));
  CHECK(info->dtype_bits == 16 && info->dim_count == 2 && info->shape[1] == 3 && info->size == 12);
  ferry_tensors_release(tensors);
}

static void check_mq_key(void) {
  uint32_t tokens[] = {7, 8, 9}, copied[3];
  ferry_mq_key *in = GUARDED(ferry_mq_key), *out = GUARDED(ferry_mq_key);
  *in = (ferry_mq_key){.struct_size = sizeof *in, .model_name = "model", .model_name_len = 5, .world_size = 4,
                       .worker_id = 1, .tokens = tokens, .token_count = 3, .end = 3, .request_id = "id",
                       .request_id_len = 2, .cache_salt = "salt", .cache_salt_len = 4, .num_kv_readers = 2};
  char encoded[512];
  size_t len;
  OK(ferry_mq_key_write(in, "0.5.7", encoded, sizeof encoded, &len));
  OK(ferry_mq_key_read(encoded, len, out, copied, 3));
  CHECK(out->struct_size == sizeof *out && out->model_name_len == 5 && !memcmp(out->model_name, "model", 5));
  CHECK(out->world_size == 4 && out->worker_id == 1 && out->end == 3 && out->num_kv_readers == 2);
  CHECK(out->token_count == 3 && !memcmp(out->tokens, tokens, sizeof tokens));
  CHECK(out->request_id_len == 2 && out->cache_salt_len == 4 && !memcmp(out->cache_salt, "salt", 4));
}

static void check_http_request(ferry_cluster *cluster) {
  ferry_cluster_http_request *http = GUARDED(ferry_cluster_http_request);
  http->method = "POST";
  http->target = "/set";
  http->content_type = "application/json";
  http->body = "{\"key\": \"k\", \"value\": \"v\"}";
  http->body_len = strlen(http->body);
  RUN(ferry_cluster_answer, cluster, http);
  CHECK(ferry_cluster_http_status(request) == 200);
  RUN(ferry_cluster_get, cluster, "k", 1);
  CHECK(!strcmp(ferry_request_data(request, NULL), "v"));
}

static void check_cluster_event(ferry_cluster *cluster) {
  const char *options[] = {"worker_id=w", NULL};
  ferry_cluster_router *router;
  ferry_cluster_worker *worker;
  OK(ferry_cluster_router_open(cluster, "c", NULL, &router));
  // The first batch is the snapshot, which is empty.
  RUN(ferry_cluster_router_next, router);
  OK(ferry_cluster_worker_open(cluster, "c", FERRY_ROLE_GENERATION, "127.0.0.1", 8001, options, &worker));
  RUN(ferry_cluster_router_next, router);
  ferry_cluster_event *event = GUARDED(ferry_cluster_event);
  OK(ferry_cluster_router_event(request, 0, event));
  CHECK(event->struct_size == sizeof *event && event->kind == FERRY_ENTRY_PRESENT && event->port == 8001);
  CHECK(event->role == FERRY_ROLE_GENERATION && !strcmp(event->host, "127.0.0.1") && !strcmp(event->worker_id, "w"));
  ferry_cluster_worker_release(worker);
  ferry_cluster_router_release(router);
}

static void check_paged_cache(void) {
  char blocks[] = "abcd----";
  ferry_kv *kv;
  OK(ferry_kv_open(runtime, "mem://chunks", NULL, &kv));
  const ferry_paged_cache whole = {.struct_size = offsetof(ferry_paged_cache, dtype), .memory = FERRY_MEMORY_HOST,
                                   .layers = 1, .planes = 1, .bases = (void *[]){blocks}, .block_count = 2,
                                   .block_tokens = 2, .chunk_tokens = 2, .heads = 1, .head_bytes = 2,
                                   .block_stride = 4, .token_stride = 2, .head_stride = 2};
  const ferry_paged_cache *cache = memcpy(guarded("ferry_paged_cache", whole.struct_size), &whole, whole.struct_size);
  ferry_item key = {.key = "k", .key_len = 1};
  RUN(ferry_kv_offload, kv, cache, &key, 1, (uint32_t[]){0}, 1);
  RUN(ferry_kv_restore, kv, cache, &key, 1, (uint32_t[]){1}, 1, NULL, NULL, NULL);
  CHECK(!strcmp(blocks, "abcdabcd"));
  ferry_kv_release(kv);
}

// The argument is a directory to download into.
int main(int argc, char **argv) {
  CHECK(argc == 2 && ferry_abi_version() >> 16 == FERRY_ABI_MAJOR);
  ferry_fs *fs;
  ferry_cluster *cluster;
  submit = GUARDED(ferry_submit);
  OK(ferry_runtime_new(NULL, &runtime));
  OK(ferry_fs_open(runtime, "mem://files", NULL, &fs));
  const char *const open_to_all[] = {"allow_unauthenticated=true", NULL};
  OK(ferry_cluster_serve(runtime, NULL, open_to_all, &cluster));

  check_submit(fs);
  check_progress(fs, argv[1]);
  check_tensor_info(fs);
  check_mq_key();
  check_http_request(cluster);
  check_cluster_event(cluster);
  check_paged_cache();

  ferry_request_release(request);
  ferry_cluster_release(cluster);
  ferry_fs_release(fs);
  ferry_runtime_release(runtime);
}
