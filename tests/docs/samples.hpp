// The names that the manual's C and C++ fragments take from the program around them.
#include <stdio.h>

#include <ferry.h>
#include <ferry/load.h>

// A fragment often ends with the value that its reader wants.
#pragma GCC diagnostic ignored "-Wunused-variable"

#ifndef __cplusplus

extern const uint32_t *tokens;
extern size_t count;

#else

#include <ferry.hpp>
#include <iostream>

using namespace std::chrono_literals;

extern ferry::Runtime runtime;
extern ferry::Kv kv;
extern ferry::Keys keys;
extern ferry::PagedCache cache, attention, window, states;
extern ferry::HybridCache::Prompt parts;
extern ferry::Request restore;

extern std::vector<uint32_t> tokens, prompt, reply_tokens, block_table;
extern std::vector<void *> k, v;
extern std::string identity, lora_identity, sha256_hex, tenant;
extern void *first, *second, *stream;
extern uint32_t block_count;
extern uint64_t size, computed, last_boundary;

void compute_layer(uint32_t layer, size_t first_token);
void post_to_scheduler(uint32_t layer, size_t good);
void prefill_from(size_t token);
void report(std::string_view key);
void serve_without_cache(const char *reason);

#endif
