// Ferry: the I/O of a C++ LLM inference server. This header is the API reference. SPDX-License-Identifier: Apache-2.0
//
// These rules hold everywhere; a function notes only its exceptions.
//
// 1. One completion. A function that ends in (submit, out) makes a request. If it fails, nothing has started and *out
//    is NULL. If it succeeds, the request completes exactly once: by on_done, on a queue, or to a plain wait. It never
//    waits on I/O, and past the in-flight limit it gives BUSY. Keys, arrays and options are copied; only the memory
//    that spans point at is borrowed. *out is set before any callback runs, and must be released. out may be NULL with
//    a callback or a queue. A wait returns only after the callback has returned. A lookup or a small get that a RAM
//    cache can answer may be complete when the call returns.
//
// 2. The buffer is yours again at completion. After it, no thread and no GPU copy touches the spans, whatever the
//    outcome. Cancel only asks. After a wait that gives PENDING or WOULD_DEADLOCK the spans are still in use. A failed
//    item's spans hold unspecified bytes, but no byte outside them is ever written, whatever a server sends.
//
// 3. Results stay in order. Item i answers key i. A request is OK when every item is; otherwise it is the reason it was
//    stopped, the status that all its items share, or PARTIAL. What a request hands out lives until it is released.
//
// 4. Errors keep their cause. Missing, denied, unreachable and corrupt are different statuses. A call's error text is
//    in ferry_last_error, and an item's in ferry_request_item_error. It never holds a secret.
//
// 5. Completion callbacks run on Ferry's callback threads, never inside the submitting call or under a lock. Inside one
//    you may submit, cancel, close and release; a blocking wait on an unfinished request gives WOULD_DEADLOCK. Every
//    other kind of callback states its thread and takes a destructor for its user pointer. None may throw.
//
// 6. Handles are opaque and thread-safe. Close refuses new work, cancels the rest, and returns when their callbacks
//    have returned; later work gives CLOSED. Inside a callback, close starts this and gives PENDING, and release does
//    not wait. Release accepts NULL, works in any order, and implies close. It must be the last call on its handle.
//    Close before exit, or a callback may run after your statics are destroyed.
//
// 7. Ferry is a good guest. Nothing runs at load time. Its threads are named and block asynchronous signals, and no
//    network I/O happens on yours. After a fork, the child's inherited handles give FORKED, and it makes its own.
//    Nothing is printed, unless the environment variable FERRY_LOG names a level.
//
// 8. The API only grows. Functions are added, never changed. A struct that starts with struct_size grows at its end:
//    zero it, then set struct_size. Ferry reads and writes no further than that. Reserved fields must be 0.
//
// 9. Everything is bounded. A refusal names the limit, and the option that sets it if there is one. An array has at
//    most 16,777,216 elements, and a call at most 4,096 options.
//
// A NULL pointer gives INVALID, unless its count is 0 or its function allows it. `options`, `submit`, `user`, `destroy`
// and `len` may always be NULL. A flag that a function does not name gives INVALID too.
//
// Options are NULL, or a NULL-terminated array of "name=value"; docs/options.md lists them. An unknown one is INVALID.
// Booleans, choices, sizes (8MiB) and durations (250ms) may differ in case and surrounding spaces; secrets, names and
// paths are taken exactly. Strings are UTF-8. "options_file=PATH" is read on the calling thread.
//
// A function that ends in (buffer, capacity, len) writes its result and a NUL to buffer, and the length without the NUL
// to *len. If they do not fit it gives SIZE_MISMATCH, and still sets *len.


#ifndef FERRY_H
#define FERRY_H

// Generated from the Rust source by `make header`.

#include <stddef.h>
#include <stdint.h>

// Success.
#define FERRY_OK 0

// Not finished yet. Not a failure.
#define FERRY_PENDING 1

// The items of a request ended in different ways: read each item's status.
#define FERRY_PARTIAL 2

// The store answered, and the object or key does not exist.
#define FERRY_NOT_FOUND 3

// Stopped by ferry_request_cancel, or by closing its handle.
#define FERRY_CANCELLED 4

// The request's deadline passed, or the peer stalled on every attempt.
#define FERRY_TIMEOUT 5

// A limit is reached. Try again later; the error text names the option that sets it.
#define FERRY_BUSY 6

// The handle, or its runtime, is closed.
#define FERRY_CLOSED 7

// A bad argument, option or name.
#define FERRY_INVALID 8

// The data is not the size of the memory given for it. The true size is reported.
#define FERRY_SIZE_MISMATCH 9

// Credentials are missing or wrong, or do not allow this.
#define FERRY_DENIED 10

// The peer is unreachable or failing, and retries did not help.
#define FERRY_UNAVAILABLE 11

// The data fails its checksum or is malformed.
#define FERRY_CORRUPT 12

// The CUDA driver reported an error.
#define FERRY_DEVICE 13

// This machine, store or peer cannot do that.
#define FERRY_UNSUPPORTED 14

// A blocking call was made inside a callback.
#define FERRY_WOULD_DEADLOCK 15

// The handle was inherited across a fork. Make another in this process.
#define FERRY_FORKED 16

// A fault in Ferry, or in the peer's handler.
#define FERRY_INTERNAL 17

// Another writer got there first, or the object changed while it was being read.
#define FERRY_CONFLICT 18

// A local system call failed, as on a full disk.
#define FERRY_IO 19

// ferry_span.memory: ordinary memory of this process.
#define FERRY_MEMORY_HOST 0

// ferry_span.memory: a CUDA device pointer.
#define FERRY_MEMORY_CUDA 1

// ferry_submit.priority: the default for lookups and listings.
#define FERRY_PRIORITY_LOOKUP 10

// For reads that are started ahead of their use.
#define FERRY_PRIORITY_PREFETCH 20

// The default for reads.
#define FERRY_PRIORITY_GET 30

// The default for writes and deletes.
#define FERRY_PRIORITY_PUT 40

// The default for trees, models, tensors and checkpoints.
#define FERRY_PRIORITY_BULK 50

// ferry_submit.flags: touch the spans only after the work now queued on ferry_submit.cuda_stream.
#define FERRY_FLAG_CUDA_STREAM 1

// ferry_submit.flags: a read accepts fewer bytes than its spans hold.
#define FERRY_FLAG_ALLOW_SHORT 2

// ferry_submit.flags: a write goes as one PUT, never as a multipart upload.
#define FERRY_FLAG_SINGLE_PUT 4

// ferry_submit.flags: a write gives CONFLICT if the key exists.
#define FERRY_FLAG_CREATE_ONLY 8

// ferry_submit.flags: leave the values out of the entries.
#define FERRY_FLAG_KEYS_ONLY 16

// ferry_submit.flags: a listing descends into folders.
#define FERRY_FLAG_RECURSIVE 32

// ferry_submit.flags: a listing gives only folders.
#define FERRY_FLAG_FOLDERS_ONLY 64

// ferry_submit.flags: a read gives CORRUPT unless the bytes are UTF-8.
#define FERRY_FLAG_TEXT 128

// ferry_submit.flags: leading items go first, and the first that fails ends the request. Later items that have not
// finished are CANCELLED.
#define FERRY_FLAG_PREFIX 256

// ferry_submit.flags: a lookup also copies its hits into the handle's tiers, in the background.
#define FERRY_FLAG_PREFETCH 512

// ferry_submit.flags: a KV read or lookup asks only the nearest stores that are cache:// or mem://, and so never waits
// for the network. What they lack is NOT_FOUND.
#define FERRY_FLAG_LOCAL 1024

// In a block table, stands for a leading block that Ferry must skip, such as one that the engine has already.
#define FERRY_NO_BLOCK 4294967295

// ferry_entry.kind: an object, a file, or a key that is set.
#define FERRY_ENTRY_PRESENT 1

// ferry_entry.kind: a folder.
#define FERRY_ENTRY_FOLDER 2

// ferry_entry.kind: a key that was deleted or has expired.
#define FERRY_ENTRY_DELETED 3

// The least talkative log level: failures only.
#define FERRY_LOG_ERROR 1

// Trouble that Ferry worked around.
#define FERRY_LOG_WARN 2

// Changes of state, such as a store that came back.
#define FERRY_LOG_INFO 3

// Each retry, and the default of each option that is read.
#define FERRY_LOG_DEBUG 4

// The ABI that this header describes. A library with the same major and at least this minor can serve it.
#define FERRY_ABI_MAJOR 1

// Goes up when functions are added.
#define FERRY_ABI_MINOR 2

// In place of an offset: read the whole file, and give SIZE_MISMATCH if there is no room for it.
#define FERRY_WHOLE_FILE 18446744073709551615ull

// For ferry_url_parse: s3, gs, azure, abfss, file or mem.
#define FERRY_URL_SCHEME 1

// For ferry_url_parse: the bucket, or Azure's container. Empty for a file URL.
#define FERRY_URL_BUCKET 2

// For ferry_url_parse: what follows the bucket, without the slash before it or any after it.
#define FERRY_URL_PATH 3

// For ferry_url_parse: Azure's storage account, or else empty.
#define FERRY_URL_ACCOUNT 4

// For ferry_url_parse: "anonymous" for a URL such as s3://anonymous@bucket, or else empty.
#define FERRY_URL_USER 5

// ferry_reader_seek: from the start of the file.
#define FERRY_SEEK_SET 0

// ferry_reader_seek: from the current position.
#define FERRY_SEEK_CUR 1

// ferry_reader_seek: from the end of the file.
#define FERRY_SEEK_END 2

// A pool whose threads share one queue.
#define FERRY_MQ_POOL_NORMAL 0

// A pool that runs all of a client's calls on one thread, in order. A new client gets the thread that has the fewest.
#define FERRY_MQ_POOL_AFFINITY 1

// ferry_msgpack_token.kind: nil. Each kind below names the token's fields that it uses.
#define FERRY_MSGPACK_NIL 0

// `integer` is 0 or 1.
#define FERRY_MSGPACK_BOOL 1

// `integer`.
#define FERRY_MSGPACK_INT 2

// `integer`, cast to uint64_t. Reading gives this only above INT64_MAX.
#define FERRY_MSGPACK_UINT 3

// `real`.
#define FERRY_MSGPACK_FLOAT 4

// `data` and `len`: UTF-8, with no NUL after it.
#define FERRY_MSGPACK_STRING 5

// `data` and `len`.
#define FERRY_MSGPACK_BYTES 6

// `len` values follow.
#define FERRY_MSGPACK_LIST 7

// `len` keys follow, each with its value.
#define FERRY_MSGPACK_MAP 8

// `data` and `len`, of the extension type in `integer`. LMCache's IPC wrappers are of type 1.
#define FERRY_MSGPACK_EXTENSION 9

// A worker that does prefill.
#define FERRY_ROLE_CONTEXT 0

// A worker that does decoding.
#define FERRY_ROLE_GENERATION 1

// A key-value store with TTLs and watches, for service discovery. See docs/cluster.md.
//
// Keys, prefixes and values are UTF-8 with a length, and may hold NUL. A key has 1 to 16,384 bytes. A missing key
// gives NOT_FOUND, and an unreachable store UNAVAILABLE or TIMEOUT; an empty value or listing is OK.
typedef struct ferry_cluster ferry_cluster;

// Follows the workers of a TensorRT-LLM cluster.
typedef struct ferry_cluster_router ferry_cluster_router;

// One reader's view of the keys under a prefix. It outlasts any outage of its store.
typedef struct ferry_cluster_watch ferry_cluster_watch;

// A worker's place in a TensorRT-LLM cluster.
typedef struct ferry_cluster_worker ferry_cluster_worker;

// Where a ferry_credentials_fn puts its answer. It is valid only during that call.
typedef struct ferry_credentials ferry_credentials;

// The files under one URL, such as s3://bucket/prefix or file:///dir. Paths are relative to it, and taken exactly.
typedef struct ferry_fs ferry_fs;

// The keys of a prompt's chunks, in order. They never change, and need no runtime.
typedef struct ferry_keys ferry_keys;

// Chunks of KV cache under one URL, such as s3://bucket/prefix, cache:///dir or file:///dir, and in the tiers that its
// options put in front of that. A key is 1 to 1,024 bytes of UTF-8, and is stored as given. In an object store, the
// URL's prefix counts towards those bytes.
typedef struct ferry_kv ferry_kv;

// A connection to a message queue server: Ferry's or LMCache's.
typedef struct ferry_mq_client ferry_mq_client;

// The right to answer one call. If the last reference goes without an answer, the call fails with INTERNAL.
typedef struct ferry_mq_reply ferry_mq_reply;

// A message queue server. Open it, add pools and handlers, then start it.
typedef struct ferry_mq_server ferry_mq_server;

// The most recently used small objects, and the knowledge that others are missing.
typedef struct ferry_object_cache ferry_object_cache;

// One unanswered call of a ferry_object_fetch_fn.
typedef struct ferry_object_fetch ferry_object_fetch;

// Completed requests, waiting for an event loop to collect them.
typedef struct ferry_queue ferry_queue;

// A position in one version of a file, with read-ahead. It has its filesystem's timeout, and closes with it.
typedef struct ferry_reader ferry_reader;

// Work under way, and then its results. A batch has one item for each that was submitted. Any other request has one
// item, unless its function says otherwise.
typedef struct ferry_request ferry_request;

// The threads and budgets that other handles share. One is enough for a process.
typedef struct ferry_runtime ferry_runtime;

// The tensors of a safetensors file, a folder of shards or a checkpoint, as they were when it was opened.
// It has its filesystem's timeout, and closes with it.
typedef struct ferry_tensors ferry_tensors;

// A file of unknown length that is being written. Nothing appears under its name until ferry_writer_finish.
// It has its filesystem's timeout, and closes with it.
typedef struct ferry_writer ferry_writer;

// FERRY_OK, or one of the values after it.
typedef int32_t ferry_status;

// Receives one line of the log, on whichever thread wrote it, perhaps on several at once. Keep it quick, and do not
// call Ferry from it.
typedef void (*ferry_log_fn)(void *user, uint32_t level, const char *message);

// Frees a callback's `user` pointer. Called once, on any thread, after the callback's last use, and also when the
// call that was given it fails. May be NULL.
typedef void (*ferry_destroy_fn)(void *user);

// Asked for the credentials of the handle that was opened on `url`, an s3:// URL: at its first request, before the last
// ones expire, and when the server refuses them. Call ferry_credentials_set and return OK, or return NOT_FOUND to leave
// it to the usual sources. Any other status is a failure, and UNAVAILABLE and TIMEOUT are retried.
//
// It runs on a thread of its own, one call at a time for each handle. It may block, but not on a request of that
// handle, and the handle's close waits for it.
typedef ferry_status (*ferry_credentials_fn)(void *user, const char *url, ferry_credentials *out);

// Called once, on a callback thread, when a request completes. It borrows `request`.
typedef void (*ferry_done_fn)(void *user, ferry_request *request);

// One row of a result: an object in a listing, a key with its value, or an event.
// `name` and `data` are never NULL, and each is followed by a NUL that its length leaves out.
typedef struct {
  const char *name;
  size_t name_len;
  // A key's value, a fetched chunk, or an object's version.
  const void *data;
  size_t data_len;
  // An object's size in bytes.
  uint64_t size;
  // When an object was last written, in milliseconds since 1970; 0 if unknown.
  int64_t modified_ms;
  // A FERRY_ENTRY_ value.
  uint32_t kind;
  uint32_t reserved;
} ferry_entry;

// How far a long request has come. Zero it and set `struct_size`. The totals can grow while the work is planned.
typedef struct {
  uint32_t struct_size;
  // Must be 0.
  uint32_t reserved;
  uint64_t bytes_done;
  uint64_t bytes_total;
  uint64_t files_done;
  uint64_t files_total;
} ferry_progress;

// A run of the caller's memory.
typedef struct {
  void *ptr;
  uint64_t len;
  // FERRY_MEMORY_HOST or FERRY_MEMORY_CUDA.
  uint32_t memory;
  // Must be 0.
  uint32_t reserved;
} ferry_span;

// One object: its key, which needs no NUL, and the spans that hold its bytes, in order.
typedef struct {
  const char *key;
  size_t key_len;
  const ferry_span *spans;
  size_t span_count;
} ferry_item;

// How to run one request. Zero it and set `struct_size`. Zero means the default, and NULL means all defaults.
typedef struct {
  uint32_t struct_size;
  // FERRY_FLAG_ values. Each function names those that it takes.
  uint32_t flags;
  // 1 to 100, and lower runs first. The FERRY_PRIORITY_ values are the defaults.
  uint32_t priority;
  // Counted from submit. 0: the handle's `timeout` option. UINT32_MAX: none.
  uint32_t timeout_ms;
  // Passed to `on_done`, and returned by ferry_request_user.
  void *user;
  // Set at most one of `on_done` and `queue`.
  ferry_done_fn on_done;
  ferry_queue *queue;
  // A CUstream or cudaStream_t. Read only with FERRY_FLAG_CUDA_STREAM, since 0 is a real stream.
  void *cuda_stream;
} ferry_submit;

// For ferry_kv_match: a prompt's keys in one group of a model's layers. The two sizes are those of that group's
// ferry_paged_cache.
typedef struct {
  const ferry_item *keys;
  size_t count;
  uint32_t chunk_tokens;
  uint32_t window_tokens;
} ferry_paged_group;

// An engine's paged KV cache. Zero it, set `struct_size`, fill it in once, and pass it to each restore and offload. A
// plane is a layer's K, its V or its latent. In each, a block's bytes must be contiguous: tokens outside heads, or
// heads outside tokens. A chunk is stored as every layer's K and then every layer's V, with each block's bytes as they
// are. That is LMCache's order only with tokens outside heads. A chunk records its layout, and a restore into a layout
// that would read its bytes differently is a miss.
typedef struct {
  uint32_t struct_size;
  // FERRY_MEMORY_HOST or FERRY_MEMORY_CUDA.
  uint32_t memory;
  // 1 to 4,096.
  uint32_t layers;
  // 2 for K and V, or 1 for a latent, or for K and V that are interleaved inside a block.
  uint32_t planes;
  // `planes * layers` addresses: of block 0 in each layer's K, and then in each layer's V.
  void *const *bases;
  // The blocks in the whole cache.
  uint32_t block_count;
  uint32_t block_tokens;
  // The tokens that one key covers: a multiple of `block_tokens`.
  uint32_t chunk_tokens;
  uint32_t heads;
  // The bytes of one token in one head.
  uint32_t head_bytes;
  // Must be 0.
  uint32_t reserved;
  // In bytes, from one block, token and head to the next.
  uint64_t block_stride;
  uint64_t token_stride;
  uint64_t head_stride;
  // The type of the values, such as "bfloat16": 1 to 23 letters, digits or underscores, or NULL. A chunk that was
  // stored with another name is a miss.
  const char *dtype;
  // An optional check. Set it to ferry_keys_tokens(keys, 1), the keys' `chunk_size`, and a call gives INVALID if
  // that is not `chunk_tokens`. 0 skips the check. Keys that have several for each chunk are never valid here, and
  // UINT32_MAX stands for them.
  uint64_t key_tokens;
  // How many tokens before a boundary these layers need: 0 for all of them, the size of a sliding window, or 1 for a
  // recurrent state. Only the chunks that hold those, counted back from the last key, are restored and offloaded.
  uint32_t window_tokens;
  // The size of a block that is not laid out by token, such as a recurrent state, or 0. If it is set, `heads`,
  // `head_bytes` and their strides are ignored.
  uint32_t block_bytes;
} ferry_paged_cache;

// Says that `layer` is in place and verified in the first `good_chunks` chunks. Called on a callback thread, once for
// each layer, in order, and never twice at once.
typedef void (*ferry_layer_fn)(void *user, uint32_t layer, size_t good_chunks);

// Files that go with a model: `folder` (NULL: the top) of any filesystem, and the local directory that gets them, in
// which a leading ~, $NAME and ${NAME} are expanded.
typedef struct {
  ferry_fs *fs;
  const char *folder;
  const char *directory;
} ferry_extra_files;

// Fetches `key`, which it borrows. It must see that ferry_object_fetch_finish is called once, now or later, on any
// thread. Each call has a thread of its own, where it may block and wait for requests. Close waits for it to return.
typedef void (*ferry_object_fetch_fn)(void *user, const char *key, ferry_object_fetch *fetch);

// As many bytes as the spans hold, from `offset` in a file.
typedef struct {
  const char *path;
  uint64_t offset;
  const ferry_span *spans;
  size_t span_count;
} ferry_range;

// Zero it and set `struct_size`. What it points at lives until its ferry_tensors is released.
typedef struct {
  uint32_t struct_size;
  // Bits for each element.
  uint32_t dtype_bits;
  const char *name;
  // A safetensors type, such as "BF16".
  const char *dtype;
  const uint64_t *shape;
  size_t dim_count;
  // In bytes.
  uint64_t size;
} ferry_tensor_info;

// Positions `start` up to, but not including, `stop` along dimension `dim`. All zeros mean the whole tensor.
typedef struct {
  // 1 for a slice, and 0 for the whole tensor.
  uint32_t is_set;
  uint32_t dim;
  uint64_t start;
  uint64_t stop;
} ferry_slice;

// A tensor or a slice of it, and the spans that hold exactly its elements, in row-major order.
typedef struct {
  const char *name;
  ferry_slice slice;
  const ferry_span *spans;
  size_t span_count;
  // A safetensors type, such as "BF16". This and the shape are for a save; a load ignores them.
  const char *dtype;
  // Of the whole tensor, also if this is a slice. It has at most 64 dimensions.
  const uint64_t *shape;
  size_t dim_count;
} ferry_tensor;

// Says that item `index` of a load has succeeded, and that Ferry is done with its spans.
// It runs on the callback threads, perhaps on several at once, under the rules of a completion callback.
typedef void (*ferry_ready_fn)(void *user, size_t index);

// One payload. For LMCache's operations it holds one msgpack value; for your own types it may hold anything.
typedef struct {
  const void *data;
  size_t len;
} ferry_mq_frame;

// Handles one call. It borrows `reply`, and either answers before it returns or defers: it retains `reply`, to answer
// later from any thread. The payloads' bytes live as long as `reply` does, but the array only until it returns.
//
// An inline handler runs on the server's thread, one at a time, and may not wait for a request. A pool's handler runs
// on the pool's threads, and may. In either, a close gives PENDING, and a release does not wait.
typedef void (*ferry_mq_handler_fn)(void *user, ferry_mq_reply *reply, const ferry_mq_frame *payloads, size_t count);

// One token of a msgpack value. The list [1, "a"] is three: LIST with `len` 2, INT and STRING.
typedef struct {
  // A FERRY_MSGPACK_ value.
  uint32_t kind;
  // Must be 0.
  uint32_t reserved;
  int64_t integer;
  double real;
  const void *data;
  size_t len;
} ferry_msgpack_token;

// LMCache's cache key. Zero it and set `struct_size`. Its strings need no NUL, and have none after a read.
typedef struct {
  uint32_t struct_size;
  // Must be 0.
  uint32_t reserved;
  const char *model_name;
  size_t model_name_len;
  int64_t world_size;
  // -1 means every worker, as in a lookup.
  int64_t worker_id;
  const uint32_t *tokens;
  size_t token_count;
  // The range of the tokens that the call is about.
  int64_t start;
  int64_t end;
  const char *request_id;
  size_t request_id_len;
  // At most 128 characters, without @, slash, backslash or NUL.
  const char *cache_salt;
  size_t cache_salt_len;
  // 0.5.7 only: a msgpack map, or nothing.
  const void *request_configs;
  size_t request_configs_len;
  // 0.5.7 only. 0 is written as 1.
  int64_t num_kv_readers;
} ferry_mq_key;

// A request that reached your own HTTP server. Zero it and set `struct_size`. Its strings may hold any bytes.
typedef struct {
  uint32_t struct_size;
  // Must be 0.
  uint32_t reserved;
  const char *method;
  // The path and query, not decoded, and without any prefix that you mount them under: "/get?key=a%2Fb".
  const char *target;
  // The value of that header, or NULL.
  const char *content_type;
  // The value of that header, or NULL.
  const char *authorization;
  const void *body;
  size_t body_len;
} ferry_cluster_http_request;

// A worker that joined or left. Zero it and set `struct_size`. Its strings live as long as the request.
typedef struct {
  uint32_t struct_size;
  // FERRY_ENTRY_PRESENT if it joined, FERRY_ENTRY_DELETED if it left.
  uint32_t kind;
  // A FERRY_ROLE_ value.
  uint32_t role;
  uint32_t port;
  const char *host;
  const char *worker_id;
} ferry_cluster_event;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The loaded library's ABI version: major << 16 | minor.
uint32_t ferry_abi_version(void);

// The loaded library's release, such as "1.2.0", for logs and bug reports. The string is static.
const char *ferry_version(void);

// Why this thread's last call failed. Never NULL; valid until this thread's next call that fails.
const char *ferry_last_error(void);

// A status's name without its prefix, such as "NOT_FOUND". The string is static.
const char *ferry_status_name(ferry_status status);

// For language bindings: reads a duration in any form that an option takes, such as "1.5s". "none" gives UINT64_MAX.
// `microseconds` may be NULL.
ferry_status ferry_duration_parse(const char *text, uint64_t *microseconds);

// Sends the process's log records, up to `max_level`, to `on_log`; NULL stops that. It returns after the last call of
// the previous callback, so a plugin calls it with NULL before it is unloaded.
ferry_status ferry_set_log(uint32_t max_level, ferry_log_fn on_log, void *user, ferry_destroy_fn destroy);

// Starts a runtime's threads.
ferry_status ferry_runtime_new(const char *const *options, ferry_runtime **out);

// The metrics of every handle on this runtime, in Prometheus's text format. The text can grow between two calls.
ferry_status ferry_runtime_metrics(const ferry_runtime *runtime, char *buffer, size_t capacity, size_t *len);

// Closes every handle that was opened on the runtime, and stops its threads. Those handles must still be released.
void ferry_runtime_release(ferry_runtime *runtime);

// Sets the source of credentials for handles that are opened from now on with no keys in their options; NULL removes
// it. Handles that are open keep theirs until they are released.
ferry_status ferry_runtime_set_credentials(ferry_runtime *runtime,
                                           ferry_credentials_fn provide,
                                           void *user,
                                           ferry_destroy_fn destroy);

// Answers a ferry_credentials_fn. The strings are copied, and `session_token` may be NULL. `expires_ms` counts from
// 1970; with 0, the callback is asked again after 15 minutes.
ferry_status ferry_credentials_set(ferry_credentials *credentials,
                                   const char *access_key_id,
                                   const char *secret_access_key,
                                   const char *session_token,
                                   int64_t expires_ms);

// The request's outcome, or PENDING if it has none within `timeout_ms` (0: just look; -1: wait for ever). After a
// failed outcome, ferry_last_error gives the error of the first item that failed. Inside a callback it never waits: it
// gives the outcome as soon as there is one, even if the request's own callback is still running. Use
// ferry_request_stop to wait for that too.
ferry_status ferry_request_wait(ferry_request *request, int64_t timeout_ms);

// Cancels the request, and gives its outcome once its spans are free and its callbacks have returned: what a
// destructor needs. Unlike a wait, it also works inside a callback, where it may run the request's callbacks itself,
// so hold no lock that they take. It does not wait for the callback that it is called from, nor for a callback that is
// itself waiting for that one. If the spans stay in use until one of those returns, it gives WOULD_DEADLOCK.
ferry_status ferry_request_stop(ferry_request *request);

// Adds a callback to a request, as a future or a coroutine needs. PENDING: `on_done` will be called. OK: the request
// is complete already, and it will not be. INVALID: it has a callback or a queue.
ferry_status ferry_request_on_done(ferry_request *request, ferry_done_fn on_done, void *user);

// Nonzero once the spans are free, which can be before the callback has run.
// Those of a request that was inherited across a fork always are.
int32_t ferry_request_done(const ferry_request *request);

// Asks the request to stop. It still completes, and its spans are in use until then. A write may have taken effect.
void ferry_request_cancel(ferry_request *request);

// The `user` pointer that it was submitted with.
void *ferry_request_user(const ferry_request *request);

// How many items it has.
size_t ferry_request_item_count(const ferry_request *request);

// Item `i`'s status: PENDING until the whole request is complete, and INVALID if there is no such item.
ferry_status ferry_request_item_status(const ferry_request *request, size_t i);

// The bytes that item `i` moved or found; after SIZE_MISMATCH, the true size; otherwise 0.
uint64_t ferry_request_item_bytes(const ferry_request *request, size_t i);

// Why item `i` failed, or "". Never NULL.
const char *ferry_request_item_error(const ferry_request *request, size_t i);

// How many leading items succeeded. After ferry_kv_exists or ferry_kv_get, that is the length of the cached prefix.
size_t ferry_request_ok_prefix(const ferry_request *request);

// The value that a completed request brought back, or NULL if it has none. A NUL follows it, which `*len` leaves out.
// `len` may be NULL.
const void *ferry_request_data(const ferry_request *request, size_t *len);

// The `*count` entries that a completed request brought back, or NULL if it has none.
const ferry_entry *ferry_request_entries(const ferry_request *request, size_t *count);

// Fills in `progress`, at any time. A request that copies a file or moves a tree, a model or a checkpoint reports it.
// Others give zeros.
ferry_status ferry_request_progress(const ferry_request *request, ferry_progress *progress);

// Returns `request` with one more reference, so that a callback can keep it.
ferry_request *ferry_request_retain(ferry_request *request);

// Drops a reference. It neither cancels nor waits: an unfinished request goes on, and still uses its spans.
void ferry_request_release(ferry_request *request);

// Makes a completion queue. Requests of any handle and runtime may share it. Each counts as in flight until popped.
ferry_status ferry_queue_new(ferry_queue **out);

// An eventfd that is readable exactly while a pop would not wait. Poll it, but do not read or close it. -1 on failure.
int32_t ferry_queue_fd(const ferry_queue *queue);

// Takes the oldest completed request, which the caller must release. PENDING if there is none within `timeout_ms`
// (0: just look; -1: wait for ever), and CLOSED if there is none and the queue is closed.
ferry_status ferry_queue_pop(ferry_queue *queue, int64_t timeout_ms, ferry_request **out);

// Wakes every waiting pop and refuses new requests. It cancels nothing: those under way can still be popped.
ferry_status ferry_queue_close(ferry_queue *queue);

// Closes the queue, and drops the requests in it. It cancels nothing, so close their handles first.
void ferry_queue_release(ferry_queue *queue);

// Opens a KV handle. It sends nothing over the network: ferry_kv_ping tests the store. It does wait while a new
// cache:// has its space allocated.
ferry_status ferry_kv_open(ferry_runtime *runtime, const char *url, const char *const *options, ferry_kv **out);

// Reads each item's object into its spans. A missing one gives NOT_FOUND, one of another size SIZE_MISMATCH, one that
// fails its checksum CORRUPT, and one that is replaced in mid-read CONFLICT.
// Flags: FERRY_FLAG_PREFIX, FERRY_FLAG_LOCAL, FERRY_FLAG_ALLOW_SHORT, FERRY_FLAG_CUDA_STREAM.
ferry_status ferry_kv_get(ferry_kv *kv,
                          const ferry_item *items,
                          size_t count,
                          const ferry_submit *submit,
                          ferry_request **out);

// A get that needs no sizes: it reads into Ferry's own memory, and ignores the spans. Entry `i` of the request has key
// `i` as its name and the chunk as its data, which is empty if the item failed. A chunk that is larger than the option
// `max_fetch_bytes` gives SIZE_MISMATCH. Flags: FERRY_FLAG_PREFIX, FERRY_FLAG_LOCAL.
ferry_status ferry_kv_fetch(ferry_kv *kv,
                            const ferry_item *items,
                            size_t count,
                            const ferry_submit *submit,
                            ferry_request **out);

// Copies each key's chunk to `target`. Unlike a get and a put, it keeps the layout that an offload recorded. The whole
// batch is in memory at once, so keep it small. A chunk that is larger than the option `max_fetch_bytes` of `kv` gives
// SIZE_MISMATCH. Spans are ignored.
ferry_status ferry_kv_copy(ferry_kv *kv,
                           const ferry_item *items,
                           size_t count,
                           ferry_kv *target,
                           const ferry_submit *submit,
                           ferry_request **out);

// Stores each item's spans as one object, with a checksum. The spans must not change until completion.
// Flags: FERRY_FLAG_CREATE_ONLY, FERRY_FLAG_SINGLE_PUT, FERRY_FLAG_CUDA_STREAM.
ferry_status ferry_kv_put(ferry_kv *kv,
                          const ferry_item *items,
                          size_t count,
                          const ferry_submit *submit,
                          ferry_request **out);

// Gives OK and the size for each key that exists, and NOT_FOUND for the others. Spans are ignored. An answer can be
// as old as the options `hit_ttl` and `miss_ttl` allow. Flags: FERRY_FLAG_PREFIX, FERRY_FLAG_LOCAL,
// FERRY_FLAG_PREFETCH.
ferry_status ferry_kv_exists(ferry_kv *kv,
                             const ferry_item *items,
                             size_t count,
                             const ferry_submit *submit,
                             ferry_request **out);

// Deletes each key. One that was missing gives OK too. Spans are ignored.
ferry_status ferry_kv_delete(ferry_kv *kv,
                             const ferry_item *items,
                             size_t count,
                             const ferry_submit *submit,
                             ferry_request **out);

// Polls for evictions. It adds the keys, if any, to those that this handle watches. The request's entries then name
// each watched key that is in none of the handle's cache:// stores, whichever process removed it, and Ferry stops
// watching those. So a key that was never cached is named at once. A call looks only at the chunks that were removed
// since the last one, or at every watched key if over 4,096 were. It does not keep a chunk from being evicted. Spans
// are ignored.
ferry_status ferry_kv_watch(ferry_kv *kv,
                            const ferry_item *items,
                            size_t count,
                            const ferry_submit *submit,
                            ferry_request **out);

// With the option write=behind, completes when every put that had completed before this call has reached the last
// store, or has failed to. If any has failed since the last flush, it gives the first one's error, and the keys (the
// latest 1,000) as its entries. If the first tier is a cache://, it also waits for the uploads that other handles have
// left there. Close waits only 5 seconds for uploads, so flush first. Without write=behind it gives OK at once.
ferry_status ferry_kv_flush(ferry_kv *kv, const ferry_submit *submit, ferry_request **out);

// Lists up to 1,000 keys that start with `prefix` (NULL: all) as the request's entries. If more may follow, the
// request's data is the `token` for the next page; pass NULL for the first.
ferry_status ferry_kv_list(ferry_kv *kv,
                           const char *prefix,
                           const char *token,
                           const ferry_submit *submit,
                           ferry_request **out);

// Gives OK if the store answers, the bucket exists and reads are allowed. It makes one attempt, even while the
// circuit breaker is open. Also after a failure, the request's entries describe the last store, with names such as
// "endpoint", "region" and "credentials" and text as their data; docs/kv.md lists them.
// Flags: FERRY_FLAG_CUDA_STREAM, with which it first prepares that stream's GPU: it pins the staging pool and the
// handle's RAM caches, and loads the copy kernel. That stalls other CUDA calls, so do it before serving.
ferry_status ferry_kv_ping(ferry_kv *kv, const ferry_submit *submit, ferry_request **out);

// Unfinished requests complete as CANCELLED.
ferry_status ferry_kv_close(ferry_kv *kv);

void ferry_kv_release(ferry_kv *kv);

// Finds how much of a prompt can be restored in a hybrid model, whose layers form several groups. Every group's keys
// start at the same token, and a boundary is a position at which a chunk of each group ends. The request has two
// items, and ferry_request_item_bytes gives a number of tokens for each. Item 0 is the last boundary at which all the
// groups can be restored, or 0. Item 1 is how far the full-attention groups alone are stored. If that is further, the
// prompt branches there from a stored one, so offload its windows and states at that point.
//
// A store that fails counts as a miss. The items then have its error, but their numbers are still valid. In the last
// quarter of the timeout only this machine's caches are asked. Flags: FERRY_FLAG_LOCAL, FERRY_FLAG_PREFETCH.
ferry_status ferry_kv_match(ferry_kv *kv,
                            const ferry_paged_group *groups,
                            size_t count,
                            const ferry_submit *submit,
                            ferry_request **out);

// Reads a prompt's chunks into its blocks, as ferry_kv_get does with FERRY_FLAG_PREFIX. The spans of `keys` are
// ignored. `blocks` is the prompt's block table, of `table_len` entries from the first token of the first key, with no
// block twice. Leading entries may be FERRY_NO_BLOCK, and may end in the middle of a chunk. A chunk that has only
// those, or lies before `window_tokens`, gives OK with 0 bytes. One that was stored in another layout gives NOT_FOUND,
// and its error names both layouts.
//
// Every layer is announced before the request completes, whatever its outcome: to `on_layer`, which may be NULL, and
// to ferry_kv_await_layer. From then on, Ferry writes neither to that layer nor to any layer of the chunks that are
// not good. `good_chunks` never rises, and for the last layer it is the request's ferry_request_ok_prefix. If it
// falls, a later layer of a chunk was damaged or late: discard what was computed from that chunk's tokens on, in all
// layers, and prefill them from layer 0. Flags: FERRY_FLAG_CUDA_STREAM, FERRY_FLAG_LOCAL, and FERRY_FLAG_PREFIX, which
// is implied.
ferry_status ferry_kv_restore(ferry_kv *kv,
                              const ferry_paged_cache *cache,
                              const ferry_item *keys,
                              size_t count,
                              const uint32_t *blocks,
                              size_t table_len,
                              ferry_layer_fn on_layer,
                              void *user,
                              ferry_destroy_fn destroy,
                              const ferry_submit *submit,
                              ferry_request **out);

// Completes when `restore` has announced `layer`, with the number of good chunks as its item's bytes. It suits an
// event loop, or a forward pass that waits before each layer. Several that wait at once may complete in any order.
ferry_status ferry_kv_await_layer(ferry_kv *kv,
                                  const ferry_request *restore,
                                  uint32_t layer,
                                  const ferry_submit *submit,
                                  ferry_request **out);

// Stores a prompt's chunks from its blocks, with their layout and a checksum for each layer. The arguments are as for
// ferry_kv_restore. A chunk that is stored already gives OK with 0 bytes, and is written only to the tiers that lack
// it. It is replaced if it has another size or layout, or if a restore on this handle has found it damaged. The blocks
// must not change until completion. Here, FERRY_NO_BLOCK entries must end where a chunk ends.
// Flags: FERRY_FLAG_CUDA_STREAM.
ferry_status ferry_kv_offload(ferry_kv *kv,
                              const ferry_paged_cache *cache,
                              const ferry_item *keys,
                              size_t count,
                              const uint32_t *blocks,
                              size_t table_len,
                              const ferry_submit *submit,
                              ferry_request **out);

// Names each whole chunk of a prompt by a hash of all the tokens up to its end. A shorter tail gets no key. The options
// choose the hash and the form of the names, and `model` is required; docs/keys.md describes them.
ferry_status ferry_keys_new(const uint32_t *tokens, size_t count, const char *const *options, ferry_keys **out);

// New keys, for the prompt of `keys` followed by `tokens`. They are those that ferry_keys_new gives for the whole, but
// no chunk is hashed again. The only option is `image`, whose position counts from the start of the whole prompt.
// `keys` is unchanged, and the two may be released in any order.
ferry_status ferry_keys_extend(const ferry_keys *keys,
                               const uint32_t *tokens,
                               size_t count,
                               const char *const *options,
                               ferry_keys **out);

// How many keys there are: one for each chunk, unless the options `layers` or `worker_id` ask for more.
size_t ferry_keys_count(const ferry_keys *keys);

// The keys as items without spans, ready for ferry_kv_exists. For a get or a put, copy them and add spans. A NUL
// follows each key. They live until `keys` is released.
const ferry_item *ferry_keys_items(const ferry_keys *keys);

// The tokens in the chunks whose keys are all among the first `key_count`. Given ferry_request_ok_prefix of a request
// for the items, that is the number of cached tokens.
size_t ferry_keys_tokens(const ferry_keys *keys, size_t key_count);

void ferry_keys_release(ferry_keys *keys);

// Opens a filesystem. It makes no request.
ferry_status ferry_fs_open(ferry_runtime *runtime, const char *url, const char *const *options, ferry_fs **out);

// Unfinished requests complete as CANCELLED.
ferry_status ferry_fs_close(ferry_fs *fs);

void ferry_fs_release(ferry_fs *fs);

// Gives OK if the file exists, and NOT_FOUND only if the store says that it does not. A folder is not a file.
// The item's bytes are its size, and the request's one entry also has its version and time.
ferry_status ferry_fs_stat(ferry_fs *fs, const char *path, const ferry_submit *submit, ferry_request **out);

// Fills the spans from `offset`, or with FERRY_WHOLE_FILE. If the file has too few bytes, or too many for a whole read,
// it gives SIZE_MISMATCH and that count. Flags: FERRY_FLAG_ALLOW_SHORT, FERRY_FLAG_CUDA_STREAM.
ferry_status ferry_fs_read(ferry_fs *fs,
                           const char *path,
                           uint64_t offset,
                           const ferry_span *spans,
                           size_t span_count,
                           const ferry_submit *submit,
                           ferry_request **out);

// Reads up to `max_len` bytes from `offset` as the request's data. With FERRY_WHOLE_FILE, a longer file gives
// SIZE_MISMATCH and its size. So does a read of more than the option `max_fetch_bytes`. Flags: FERRY_FLAG_TEXT.
ferry_status ferry_fs_fetch(ferry_fs *fs,
                            const char *path,
                            uint64_t offset,
                            uint64_t max_len,
                            const ferry_submit *submit,
                            ferry_request **out);

// Stores the spans as one file, which appears only when it is whole. The request's data is its new version.
// Flags: FERRY_FLAG_CREATE_ONLY, FERRY_FLAG_SINGLE_PUT, FERRY_FLAG_CUDA_STREAM.
ferry_status ferry_fs_write(ferry_fs *fs,
                            const char *path,
                            const ferry_span *spans,
                            size_t span_count,
                            const ferry_submit *submit,
                            ferry_request **out);

// Copies a file to `new_path` in `target`, which may be any filesystem. The copy appears only when it is whole, and
// keeps the file's checksums. A local copy of a local file gets no wider permissions than the original. It reports
// progress.
ferry_status ferry_fs_copy(ferry_fs *fs,
                           const char *path,
                           ferry_fs *target,
                           const char *new_path,
                           const ferry_submit *submit,
                           ferry_request **out);

// Removes a file. One that was missing gives OK too.
ferry_status ferry_fs_remove(ferry_fs *fs, const char *path, const ferry_submit *submit, ferry_request **out);

// Lists up to 1,000 files and subfolders of `folder` (NULL: the top) as the request's entries, in no fixed order.
// Names are relative to `folder`, and none ends in a slash. If more may follow, the request's data is the `token` for
// the next page; pass NULL for the first. Flags: FERRY_FLAG_FOLDERS_ONLY, or FERRY_FLAG_RECURSIVE, which gives only
// files.
ferry_status ferry_fs_list(ferry_fs *fs,
                           const char *folder,
                           const char *token,
                           const ferry_submit *submit,
                           ferry_request **out);

// Downloads the files under `folder` (NULL: the top), or the one file of that name, into the local `directory`. Each
// appears only when it is whole, and one that is up to date is passed over. If any fails the request does, and if
// there are none it gives NOT_FOUND. It reports progress, and the item's bytes are those that were fetched. Options:
// `include`, `exclude`, `prune`, `dry_run` and `durable`. The request's entries name the files that were pruned and,
// in a dry run, those that would be copied.
ferry_status ferry_fs_download(ferry_fs *fs,
                               const char *folder,
                               const char *directory,
                               const char *const *options,
                               const ferry_submit *submit,
                               ferry_request **out);

// Uploads the files under the local `directory` into `folder` (NULL: the top), following links. If `directory` is a
// file, `folder` is its new name. Options, progress and failures are as for ferry_fs_download.
ferry_status ferry_fs_upload(ferry_fs *fs,
                             const char *directory,
                             const char *folder,
                             const char *const *options,
                             const ferry_submit *submit,
                             ferry_request **out);

// Downloads the model under `folder` (NULL: the top) into the local `directory`, which gets refs/main and
// snapshots/HASH/ as in a Hugging Face cache. It holds the old model or the new one at every moment, and any number of
// processes may ask at once. The request's data is the snapshot's path, and its entries name the directories of the
// extra files. It reports progress. With the option `identity=true`, a last entry names the snapshot, and its data is
// the model's identity: text for KV keys, which changes whenever the model does. Other options: `mode` (full,
// no_weights or tokenizer), `include`, `exclude`, `offline_after`, `prune_after` and `durable`.
ferry_status ferry_fs_pull_model(ferry_fs *fs,
                                 const char *folder,
                                 const char *directory,
                                 const ferry_extra_files *extras,
                                 size_t extra_count,
                                 const char *const *options,
                                 const ferry_submit *submit,
                                 ferry_request **out);

// Downloads the LoRA adapter `lora_id`, which is base:adapter, from the folder of that name at the top. The request's
// data is its directory, as ferry_lora_folder gives it. Of the base model's adapters, only the `max_adapters` that were
// pulled last are kept, so pull before each load. It reports progress. Other options: `cache`, `durable`, and
// `identity` as for ferry_fs_pull_model.
ferry_status ferry_fs_pull_lora(ferry_fs *fs,
                                const char *lora_id,
                                const char *const *options,
                                const ferry_submit *submit,
                                ferry_request **out);

// Uploads a model into `folder` (NULL: the top): the snapshot that refs/main names, if `directory` has one, or else
// all of `directory`. Until it has finished, a pull gives CONFLICT. The push itself gives CONFLICT if `folder` holds
// files that the model lacks, unless the option `prune` is set. Options, entries and progress are as for
// ferry_fs_upload.
ferry_status ferry_fs_push_model(ferry_fs *fs,
                                 const char *directory,
                                 const char *folder,
                                 const char *const *options,
                                 const ferry_submit *submit,
                                 ferry_request **out);

// Identifies the model or adapter at `path` (NULL: the top): a folder, or a file, which stands for all its shards. The
// request's data is 32 hex digits for the option `model` of ferry_keys_new. They change with any byte of the files,
// but not when the folder moves. Local files are read once, and their digests kept in $XDG_CACHE_HOME/ferry. It
// reports progress. Options: `include` and `exclude`, and a `setting` for each other thing that changes the engine's
// KV, such as its dtype.
ferry_status ferry_fs_model_identity(ferry_fs *fs,
                                     const char *path,
                                     const char *const *options,
                                     const ferry_submit *submit,
                                     ferry_request **out);

// The directory to pull a model into: `model_id` if that is an existing path, or else its folder in the cache that the
// HF_* variables name. With the option `snapshot=true` it gives the folder to load from, or NOT_FOUND. The option
// `cache` stands in for the variables. It looks at the local disk, on the caller's thread.
ferry_status ferry_model_folder(const char *model_id,
                                const char *const *options,
                                char *buffer,
                                size_t capacity,
                                size_t *len);

// The directory of a LoRA adapter, inside the same cache. `lora_id` is base:adapter, and `url` holds a folder for
// each adapter. With the option `remote=true` it gives that folder's path under `url`.
ferry_status ferry_lora_folder(const char *url,
                               const char *lora_id,
                               const char *const *options,
                               char *buffer,
                               size_t capacity,
                               size_t *len);

// Opens a cache of the files under `url`, whose keys are their paths. It also takes the options of ferry_fs_open.
ferry_status ferry_object_cache_open(ferry_runtime *runtime,
                                     const char *url,
                                     const char *const *options,
                                     ferry_object_cache **out);

// Opens a cache of what `fetch` answers.
ferry_status ferry_object_cache_open_with(ferry_runtime *runtime,
                                          const char *const *options,
                                          ferry_object_fetch_fn fetch,
                                          void *user,
                                          ferry_destroy_fn destroy,
                                          ferry_object_cache **out);

// Answers a fetch and frees it, also after its cache is gone. With OK, `data` is the object, of at most 1 GiB, which is
// copied. NOT_FOUND is cached as missing. Any other status is not cached, and `data` is the error's text.
ferry_status ferry_object_fetch_finish(ferry_object_fetch *fetch, ferry_status status, const void *data, size_t len);

// Gives the object as the request's data, or NOT_FOUND. Requests for one key share one fetch, and cancelling one of
// them does not stop it. Flags: FERRY_FLAG_TEXT.
ferry_status ferry_object_cache_get(ferry_object_cache *cache,
                                    const char *key,
                                    const ferry_submit *submit,
                                    ferry_request **out);

// Forgets `key` (NULL: all). A later get fetches anew, even if an earlier fetch is still under way.
ferry_status ferry_object_cache_invalidate(ferry_object_cache *cache, const char *key);

// How many keys, present or missing, are cached and have not expired.
size_t ferry_object_cache_len(const ferry_object_cache *cache);

// Unfinished requests complete as CANCELLED. It does not wait for answers that are still owed.
ferry_status ferry_object_cache_close(ferry_object_cache *cache);

void ferry_object_cache_release(ferry_object_cache *cache);

// Gives one FERRY_URL_ part of a store's URL, or INVALID if it is not such a URL.
ferry_status ferry_url_parse(const char *url, uint32_t part, char *buffer, size_t capacity, size_t *len);

// Copies a file inside the store, replacing `to`, and then deletes `from`. Each is a path, or a whole URL under the
// filesystem's; another bucket gives UNSUPPORTED. A rename onto itself changes nothing.
// The request has two items. Once item 0 is OK, `to` is in place; item 1 says whether `from` is gone.
ferry_status ferry_fs_rename(ferry_fs *fs,
                             const char *from,
                             const char *to,
                             const ferry_submit *submit,
                             ferry_request **out);

// Joins a path or URL and a suffix with one slash. A suffix that starts with a slash stays under `base` too.
ferry_status ferry_path_join(const char *base, const char *suffix, char *buffer, size_t capacity, size_t *len);

// OK if `id` is a URL at which a checkpoint could be, and otherwise INVALID. It makes no request.
ferry_status ferry_checkpoint_validate_id(const char *id);

// What the names of a rank's files start with, under the prefix strategy that `options` choose: "strategy=binary"
// gives "1100000000/__3_" for rank 3 of 4. The results are those of s3torchconnector.
ferry_status ferry_checkpoint_prefix(uint32_t rank,
                                     uint32_t world_size,
                                     const char *const *options,
                                     char *buffer,
                                     size_t capacity,
                                     size_t *len);

// Opens a write stream. It makes no request.
ferry_status ferry_writer_open(ferry_fs *fs, const char *path, const char *const *options, ferry_writer **out);

// Appends the spans. Writes take effect in the order of their submits, and each completes once its bytes have been
// copied, so a failed upload shows in a later write or in the finish. A write that fails, times out or is cancelled
// aborts the stream. Flags: FERRY_FLAG_CUDA_STREAM.
ferry_status ferry_writer_write(ferry_writer *writer,
                                const ferry_span *spans,
                                size_t span_count,
                                const ferry_submit *submit,
                                ferry_request **out);

// Publishes the file, after the writes before it. The item's bytes are its size, and the request's data its version.
// Later writes give CLOSED.
ferry_status ferry_writer_finish(ferry_writer *writer, const ferry_submit *submit, ferry_request **out);

// Aborts the stream unless its finish has completed, and removes the parts that were sent.
ferry_status ferry_writer_close(ferry_writer *writer);

void ferry_writer_release(ferry_writer *writer);

// Opens a read stream, which ferry_reader_take then gives. The item's bytes are the file's size.
ferry_status ferry_reader_open(ferry_fs *fs,
                               const char *path,
                               const char *const *options,
                               const ferry_submit *submit,
                               ferry_request **out);

// Takes the stream out of a ferry_reader_open that succeeded. It works once, and the stream outlives the request.
ferry_status ferry_reader_take(ferry_request *request, ferry_reader **out);

// Fills the spans from the current position. The item's bytes are fewer only at the end of the file. The position
// moves at submit, whatever the outcome, so reads can be queued. If the file has been replaced, a read gives the old
// bytes or CONFLICT. Reads in order from the start to the end check the file's checksum, if it has one: the last of
// them to finish gives CORRUPT. Flags: FERRY_FLAG_CUDA_STREAM.
ferry_status ferry_reader_read(ferry_reader *reader,
                               const ferry_span *spans,
                               size_t span_count,
                               const ferry_submit *submit,
                               ferry_request **out);

// Moves the position, but not past the end of the file, and writes it to `*position` unless that is NULL.
ferry_status ferry_reader_seek(ferry_reader *reader, int64_t offset, uint32_t whence, uint64_t *position);

// Unfinished reads complete as CANCELLED.
ferry_status ferry_reader_close(ferry_reader *reader);

void ferry_reader_release(ferry_reader *reader);

// A planned read, with an item for each range. Ranges may come in any order and overlap in their files. They are
// sorted, merged across gaps up to the option `max_gap`, and fetched in parallel, from one version of each file.
// A range that runs past the end gives SIZE_MISMATCH. Flags: FERRY_FLAG_CUDA_STREAM.
ferry_status ferry_fs_read_ranges(ferry_fs *fs,
                                  const ferry_range *ranges,
                                  size_t count,
                                  const char *const *options,
                                  const ferry_submit *submit,
                                  ferry_request **out);

// Reads and checks the headers at `path`; ferry_tensors_take then gives the handle. A path that ends in .safetensors is
// one file, and one that ends in .json an index. Any other, or NULL for the root, is a folder: its checkpoint if it has
// one, else the files that its index names, else all its .safetensors files. A damaged header gives CORRUPT.
// The item's bytes are the size of all tensors.
ferry_status ferry_tensors_open(ferry_fs *fs,
                                const char *path,
                                const char *const *options,
                                const ferry_submit *submit,
                                ferry_request **out);

// Takes the handle out of a ferry_tensors_open that succeeded. It works once, and the handle outlives the request.
ferry_status ferry_tensors_take(ferry_request *request, ferry_tensors **out);

// How many tensors there are. They are numbered from 0, in the byte order of their names.
size_t ferry_tensors_count(const ferry_tensors *tensors);

// Writes the number of the tensor with this name to `*index`, unless that is NULL, or gives NOT_FOUND.
ferry_status ferry_tensors_find(const ferry_tensors *tensors, const char *name, size_t *index);

// Describes tensor number `index`.
ferry_status ferry_tensors_info(const ferry_tensors *tensors, size_t index, ferry_tensor_info *info);

// A value from the files' __metadata__, or from a checkpoint's commit; NOT_FOUND if there is none.
// A checkpoint also has "ferry.generation".
ferry_status ferry_tensors_metadata(const ferry_tensors *tensors,
                                    const char *name,
                                    char *buffer,
                                    size_t capacity,
                                    size_t *len);

// Loads each item into its spans, earlier items first. An unknown name gives NOT_FOUND, spans of the wrong size
// SIZE_MISMATCH, a failed checksum CORRUPT, and a file that has been replaced since the open CONFLICT. `on_ready` may
// be NULL. It is called once for each item that succeeds, and every call has returned by the time the request
// completes. A checkpoint is verified block by block. Any other file has one checksum, which is verified by the load
// that reads the last of its tensors, and that load announces the file's items only afterwards.
// Flags: FERRY_FLAG_CUDA_STREAM.
ferry_status ferry_tensors_load(ferry_tensors *tensors,
                                const ferry_tensor *items,
                                size_t count,
                                ferry_ready_fn on_ready,
                                void *user,
                                ferry_destroy_fn destroy,
                                const ferry_submit *submit,
                                ferry_request **out);

// Unfinished loads complete as CANCELLED.
ferry_status ferry_tensors_close(ferry_tensors *tensors);

void ferry_tensors_release(ferry_tensors *tensors);

// Starts a save of the checkpoint in the folder `path` (NULL: the root). The request's data is a fresh generation: a
// short text that one rank gets and passes to the others. It writes nothing.
ferry_status ferry_checkpoint_begin(ferry_fs *fs, const char *path, const ferry_submit *submit, ferry_request **out);

// Writes one rank's tensors as safetensors shards, in the `path` that ferry_checkpoint_begin was given. Each rank
// calls it, with no tensors if need be; it can be repeated after a failure, and gives CONFLICT once it has succeeded.
// A tensor is saved whole by one rank, or as slices along one dimension by several. The spans must not change until
// completion. The request has one item. `options` includes those of ferry_checkpoint_prefix.
// Flags: FERRY_FLAG_CUDA_STREAM.
ferry_status ferry_checkpoint_save(ferry_fs *fs,
                                   const char *path,
                                   const char *generation,
                                   uint32_t rank,
                                   uint32_t world_size,
                                   const ferry_tensor *tensors,
                                   size_t count,
                                   const char *const *options,
                                   const ferry_submit *submit,
                                   ferry_request **out);

// Publishes the generation, so that ferry_tensors_open sees it whole. NOT_FOUND if a rank has not finished saving,
// INVALID if the slices do not add up, and CONFLICT if another generation was committed since this one began.
// It can be repeated, which is how to learn the outcome after a timeout. "metadata=step=7" stores text with it.
ferry_status ferry_checkpoint_commit(ferry_fs *fs,
                                     const char *path,
                                     const char *generation,
                                     const char *const *options,
                                     const ferry_submit *submit,
                                     ferry_request **out);

// Removes all but the newest `keep` committed generations, and those that can no longer be committed. It never touches
// a save that still can. The request's entries name what was removed, or with the option `dry_run` what would be.
// With the option `snapshots_unused_for`, `path` is instead a local directory that a model was pulled into, and its
// snapshots that have not been used for that long are removed.
ferry_status ferry_checkpoint_prune(ferry_fs *fs,
                                    const char *path,
                                    const char *const *options,
                                    const ferry_submit *submit,
                                    ferry_request **out);

// Opens a client of a tcp://, ipc:// or inproc:// URL. The option `dialect` is required: 0.4.4, 0.5.7 or plain.
// It connects in the background, and again whenever the connection ends, so the server need not exist yet.
ferry_status ferry_mq_client_open(ferry_runtime *runtime,
                                  const char *url,
                                  const char *const *options,
                                  ferry_mq_client **out);

// Calls the server. `request_type` is one of the dialect's operations, in any case, or a type of your own: a decimal
// number, or a name, which has at most 128 bytes and outside the plain dialect must hold a dot. The payloads, at most
// 256, are copied, and an operation's are checked. BUSY if the client's queue is full. Calls are sent in order, and
// never twice.
//
// ferry_request_data gives the reply's value, or NULL if it has none. A call that the server failed has the status
// that the server gave. UNAVAILABLE means no connection, or that it ended, and CORRUPT a reply that makes no sense.
ferry_status ferry_mq_client_call(ferry_mq_client *client,
                                  const char *request_type,
                                  const ferry_mq_frame *payloads,
                                  size_t count,
                                  const ferry_submit *submit,
                                  ferry_request **out);

// Cancels the calls under way and ends the connection.
ferry_status ferry_mq_client_close(ferry_mq_client *client);

// Closes the client and frees it.
void ferry_mq_client_release(ferry_mq_client *client);

// Binds a tcp://, ipc:// or inproc:// URL, on the calling thread. CONFLICT if it is in use. The option `dialect` is
// required: 0.4.4, 0.5.7 or plain. There is no encryption or authentication, so a TCP address other than loopback
// gives INVALID without the option `allow_unauthenticated`.
ferry_status ferry_mq_server_open(ferry_runtime *runtime,
                                  const char *url,
                                  const char *const *options,
                                  ferry_mq_server **out);

// The URL that was bound, with the real port in place of 0.
ferry_status ferry_mq_server_url(const ferry_mq_server *server, char *buffer, size_t capacity, size_t *len);

// Adds a pool of 1 to 1024 threads for handlers that block. `kind` is a FERRY_MQ_POOL_ value.
ferry_status ferry_mq_server_add_pool(ferry_mq_server *server, const char *name, uint32_t kind, uint32_t threads);

// Adds the handler of a request type, named as for ferry_mq_client_call. It runs on `pool`, or inline if that is NULL.
// It sees only calls with `payload_count` payloads, which for one of LMCache's operations also have the right types.
ferry_status ferry_mq_server_add_handler(ferry_mq_server *server,
                                         const char *request_type,
                                         size_t payload_count,
                                         const char *pool,
                                         ferry_mq_handler_fn handler,
                                         void *user,
                                         ferry_destroy_fn destroy);

// Checks the set-up and starts serving. Until then clients have no connection. After INVALID the set-up can be amended;
// after OK it is fixed.
ferry_status ferry_mq_server_start(ferry_mq_server *server);

// Waits for the handlers that are running, fails every other call with UNAVAILABLE, deferred ones included, and
// frees the address. Replies get `linger` to leave.
ferry_status ferry_mq_server_close(ferry_mq_server *server);

// Closes the server and frees it. Replies that were retained stay valid, and answering them gives CLOSED.
void ferry_mq_server_release(ferry_mq_server *server);

// Answers with a value, which is copied, or with none if `len` is 0. It does not wait for the client. A value that is
// too large or not of the operation's type gives INVALID, and one that the client has no room for gives BUSY; both
// fail the call. A second answer gives INVALID.
ferry_status ferry_mq_reply_send(ferry_mq_reply *reply, const void *data, size_t len);

// Fails the call. A Ferry client gets `status`, which cannot be OK, PENDING, PARTIAL, WOULD_DEADLOCK or FORKED, and
// the first 800 bytes of `message`. docs/message-queue.md says what LMCache's clients get.
ferry_status ferry_mq_reply_fail(ferry_mq_reply *reply, ferry_status status, const char *message);

// Returns `reply` with one more reference. Until the last one goes, the call counts against its queue's limits.
ferry_mq_reply *ferry_mq_reply_retain(ferry_mq_reply *reply);

// Drops a reference that ferry_mq_reply_retain made.
void ferry_mq_reply_release(ferry_mq_reply *reply);

// Encodes tokens that make up exactly one value.
ferry_status ferry_msgpack_write(const ferry_msgpack_token *tokens,
                                 size_t count,
                                 char *buffer,
                                 size_t capacity,
                                 size_t *len);

// Decodes exactly one value into `*count` tokens, which point into `data`. CORRUPT if it is malformed or nests deeper
// than 128 levels. If the tokens do not fit, it gives SIZE_MISMATCH, and still sets `*count`, which may be NULL.
ferry_status ferry_msgpack_read(const void *data,
                                size_t len,
                                ferry_msgpack_token *tokens,
                                size_t capacity,
                                size_t *count);

// Encodes a key for the dialect 0.4.4 or 0.5.7.
ferry_status ferry_mq_key_write(const ferry_mq_key *key,
                                const char *dialect,
                                char *buffer,
                                size_t capacity,
                                size_t *len);

// Decodes a key of either dialect; CORRUPT if it is none. Its strings point into `data`, and its tokens are copied to
// `tokens`. If those do not fit it gives SIZE_MISMATCH, and still sets every field but `key->tokens`.
ferry_status ferry_mq_key_read(const void *data, size_t len, ferry_mq_key *key, uint32_t *tokens, size_t capacity);

// Opens a client of `http://host:port`, `https://host:port` or `etcd://a:2379,b:2379`. The store need not be up yet.
ferry_status ferry_cluster_open(ferry_runtime *runtime,
                                const char *url,
                                const char *const *options,
                                ferry_cluster **out);

// Makes a store in this process, and serves it on `url`: `http://IP:port` or `https://IP:port`, where port 0 picks a
// free one. With a NULL `url` it does not listen; see ferry_cluster_answer. An address other than loopback gives
// INVALID without the option `token` or `allow_unauthenticated`.
ferry_status ferry_cluster_serve(ferry_runtime *runtime,
                                 const char *url,
                                 const char *const *options,
                                 ferry_cluster **out);

// The store's URL. A server's has the port that it bound, and is empty if it does not listen.
ferry_status ferry_cluster_url(const ferry_cluster *cluster, char *buffer, size_t capacity, size_t *len);

// Writes a key, which expires after `ttl_ms`, or never if that is 0 or less. The value is copied. With
// FERRY_FLAG_CREATE_ONLY, a key that exists gives CONFLICT and keeps its value and TTL.
ferry_status ferry_cluster_set(ferry_cluster *cluster,
                               const char *key,
                               size_t key_len,
                               const char *value,
                               size_t value_len,
                               int64_t ttl_ms,
                               const ferry_submit *submit,
                               ferry_request **out);

// Reads a key's value, which ferry_request_data then gives.
ferry_status ferry_cluster_get(ferry_cluster *cluster,
                               const char *key,
                               size_t key_len,
                               const ferry_submit *submit,
                               ferry_request **out);

// Removes a key, or gives NOT_FOUND.
ferry_status ferry_cluster_delete(ferry_cluster *cluster,
                                  const char *key,
                                  size_t key_len,
                                  const ferry_submit *submit,
                                  ferry_request **out);

// Makes a key expire `ttl_ms` from now, whatever its TTL was, or gives NOT_FOUND. With 0 or less it is deleted.
ferry_status ferry_cluster_expire(ferry_cluster *cluster,
                                  const char *key,
                                  size_t key_len,
                                  int64_t ttl_ms,
                                  const ferry_submit *submit,
                                  ferry_request **out);

// Reads, at one moment, the keys that start with `prefix`, which may be empty. ferry_request_entries gives them in
// byte order, each with its value as `data`. Flags: FERRY_FLAG_KEYS_ONLY.
ferry_status ferry_cluster_get_prefix(ferry_cluster *cluster,
                                      const char *prefix,
                                      size_t prefix_len,
                                      const ferry_submit *submit,
                                      ferry_request **out);

// Also closes its watches, routers and workers, and a server's connections. Other keys stay until their TTLs end.
ferry_status ferry_cluster_close(ferry_cluster *cluster);

// Closes it, and frees the handle.
void ferry_cluster_release(ferry_cluster *cluster);

// Answers a request to the routes of a store that ferry_cluster_serve made. The request is copied. Even a malformed
// one completes with OK: send ferry_cluster_http_status and ferry_request_data as application/json. Ferry's clients
// watch with a long poll, which takes up to 5 seconds to complete. No poll waits for more than half of the timeout.
// The call gives INVALID unless the store has the option `token` or `allow_unauthenticated`.
ferry_status ferry_cluster_answer(ferry_cluster *cluster,
                                  const ferry_cluster_http_request *http,
                                  const ferry_submit *submit,
                                  ferry_request **out);

// The HTTP status of the reply that ferry_cluster_answer made, or 0 if the request holds none.
uint32_t ferry_cluster_http_status(const ferry_request *request);

// Starts watching the keys that start with `prefix`, which may be empty.
ferry_status ferry_cluster_watch_open(ferry_cluster *cluster,
                                      const char *prefix,
                                      size_t prefix_len,
                                      const char *const *options,
                                      ferry_cluster_watch **out);

// Waits for the next batch of events, which ferry_request_entries gives. The first is a snapshot, and may be empty.
// After it, FERRY_ENTRY_PRESENT is a key's new value, and FERRY_ENTRY_DELETED a removal with the last value.
//
// One request may wait at a time; a second gives BUSY. One that is cancelled or times out loses no event. An outage
// that outlasts the option `report_after`, or a refusal, fails one request. The watch keeps trying, and the batch
// after that, even if empty, says that the store is back.
ferry_status ferry_cluster_watch_next(ferry_cluster_watch *watch, const ferry_submit *submit, ferry_request **out);

// Stops watching. A request that is waiting completes with CANCELLED.
ferry_status ferry_cluster_watch_close(ferry_cluster_watch *watch);

// Closes it, and frees the handle.
void ferry_cluster_watch_release(ferry_cluster_watch *watch);

// Registers `host` and `port` in the cluster called `name`, which may be empty. That and the heartbeat happen in the
// background, and are tried until they work, also after the record is lost. Routers call a worker as soon as it
// appears, so open this once your server accepts connections.
ferry_status ferry_cluster_worker_open(ferry_cluster *cluster,
                                       const char *name,
                                       uint32_t role,
                                       const char *host,
                                       uint32_t port,
                                       const char *const *options,
                                       ferry_cluster_worker **out);

// The `worker_id` in its record.
ferry_status ferry_cluster_worker_id(const ferry_cluster_worker *worker, char *buffer, size_t capacity, size_t *len);

// OK while the last heartbeat that worked is less than a TTL old. Otherwise why the latest one failed, or PENDING if
// none has, as at the start and after a pause. It does not wait.
ferry_status ferry_cluster_worker_status(const ferry_cluster_worker *worker);

// Nonzero stops the heartbeat, so that the record goes when its TTL ends. Zero beats at once, registering if need be.
ferry_status ferry_cluster_worker_pause(ferry_cluster_worker *worker, int32_t paused);

// Removes the record, unless another worker has changed it. If the store does not answer within the option
// `close_timeout`, it is left to expire.
ferry_status ferry_cluster_worker_close(ferry_cluster_worker *worker);

// Closes it, and frees the handle.
void ferry_cluster_worker_release(ferry_cluster_worker *worker);

// Starts following the cluster called `name`, which may be empty.
ferry_status ferry_cluster_router_open(ferry_cluster *cluster,
                                       const char *name,
                                       const char *const *options,
                                       ferry_cluster_router **out);

// As ferry_cluster_watch_next, but the batch is of workers, and ferry_cluster_router_event reads it. Those that left
// come first. An address has one worker at a time: when it registers anew, its old self leaves in the same batch.
ferry_status ferry_cluster_router_next(ferry_cluster_router *router, const ferry_submit *submit, ferry_request **out);

// Fills in `event` with number `i` of the batch that `request` brought back. Past the last one it gives NOT_FOUND.
ferry_status ferry_cluster_router_event(const ferry_request *request, size_t i, ferry_cluster_event *event);

// Nonzero if `role` has its minimum of workers (options `min_context` and `min_generation`), counting the batches that
// have been handed out. The cluster is ready when both roles are.
int32_t ferry_cluster_router_ready(const ferry_cluster_router *router, uint32_t role);

// Stops following. A request that is waiting completes with CANCELLED.
ferry_status ferry_cluster_router_close(ferry_cluster_router *router);

// Closes it, and frees the handle.
void ferry_cluster_router_release(ferry_cluster_router *router);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FERRY_H */
