// The C and C++ samples of release 1.1's docs, page by page, with their calls as they were printed. Only the places and
// sizes differ, device memory is host memory, and an upgrade step from the changelog is marked.
//
//   last_release FOLDER, with the AWS_* variables of a store that has the bucket "bucket"
#include <ferry.hpp>
#include <filesystem>
#include <iostream>
#include <numeric>

using namespace std::chrono_literals;

static std::string folder;

static void readme() {
  ferry::Runtime runtime;
  ferry::Kv kv(runtime, "mem://demo",
               {"tier.ram=cache://" + folder + "/ram", "tier.ram.max_bytes=32MiB",
                "tier.disk=cache://" + folder + "/disk", "tier.disk.max_bytes=64MiB"});
  std::vector<char> computed(8 << 20, 1), first(8 << 20), second(8 << 20);
  kv.put({{"chunk-0", {ferry::host(computed.data(), computed.size())}}}).check();
  ferry::Request load = kv.get({{"chunk-0", {ferry::host(first.data(), first.size())}},
                                {"chunk-1", {ferry::host(second.data(), second.size())}}},
                               ferry::Submit().timeout(std::chrono::seconds(50)));
  load.wait();
  std::cout << "readme " << load.ok_prefix() << ' ' << load.item_count() << ' ' << (first == computed) << '\n';
}

static void models_and_files() {
  ferry::Runtime runtime;
  ferry::set_credentials(runtime, [](const std::string &) -> std::optional<ferry::Credentials> { return std::nullopt; });
  ferry::Fs fs(runtime, "s3://bucket/models");
  ferry::Request pull = fs.pull_model("smol", ferry::model_folder("org/smol", {"cache=" + folder}),
                                      {"identity=true", "offline_after=2s", "prune_after=7d", "durable=true"});
  pull.check();
  std::string model_option = "model=llama-" + std::string(pull.entries().back().data);
  ferry::Request adapter = fs.pull_lora("org/smol:smol", {"max_adapters=64", "cache=" + folder});
  adapter.check();
  ferry::Request config = fs.fetch("smol/config.json", 1 << 20, ferry::Submit().flags(FERRY_FLAG_TEXT));
  config.check();
  fs.download("smol", folder + "/tree", {"exclude=.bin"}).check();
  ferry::ObjectCache configs(runtime, "s3://bucket/models", {"present_ttl=5min", "missing_ttl=30s"});
  ferry::ObjectCache users(runtime, [&](const std::string &, ferry::Fetch &fetch) { fetch.missing(); });
  const auto size = [](std::string_view in) { return std::filesystem::file_size(std::string(in) + "/config.json"); };
  std::cout << "models " << fs.subfolders().at(0) << ' ' << config.data() << ' ' << model_option.size() << ' '
            << size(pull.data()) + size(adapter.data()) + size(folder + "/tree") << ' '
            << (configs.get("smol/config.json").wait() == FERRY_OK && users.get("u").wait() == FERRY_NOT_FOUND) << '\n';
}

static void integration() {
  ferry::Runtime runtime;
  ferry::Kv kv(runtime, "s3://bucket/cache",
               {"tier.ram=cache://" + folder + "/ram", "tier.ram.max_bytes=32MiB", "require_checksum=true"});
  const uint32_t block_count = 64;
  std::vector<char> keys_memory(block_count * 16 * 8 * 256, 'k'), values_memory(keys_memory.size(), 'v');
  std::vector<void *> k{keys_memory.data()}, v{values_memory.data()};
  ferry::PagedCache cache(FERRY_MEMORY_HOST, k, v);
  cache.block_count = block_count;
  cache.block_tokens = 16;
  cache.chunk_tokens = 256;
  cache.heads = 8;
  cache.head_bytes = 128 * 2;
  cache.head_stride = cache.head_bytes;
  cache.token_stride = cache.heads * cache.head_stride;
  cache.block_stride = cache.block_tokens * cache.token_stride;
  std::vector<uint32_t> prompt(513, 7), block_table(32);
  std::iota(block_table.begin(), block_table.end(), 0);
  ferry::Keys keys(prompt.data(), prompt.size() - 1, {"model=smol", "chunk_size=256"});

  kv.offload(cache, keys.items(), block_table).check();
  kv.flush(ferry::Submit().timeout(30s)).check();
  size_t cached = keys.cached_tokens(kv, ferry::Submit().flags(FERRY_FLAG_PREFIX | FERRY_FLAG_PREFETCH).timeout(50s));
  values_memory.front() = 0;
  auto on_layer = [&](uint32_t, size_t) {};
  ferry::Request restore = kv.restore(cache, keys.items(), block_table, on_layer);
  ferry::Queue queue;
  kv.await_layer(restore, 0, ferry::Submit().queue(queue, &prompt)).detach();
  ferry::Request ready = queue.pop(50s);
  restore.wait();
  std::cout << "integration " << cached << ' ' << keys.tokens(restore.ok_prefix()) << ' ' << ready.item_bytes(0) << ' '
            << (ready.user() == &prompt) << ' ' << values_memory.front() << '\n';

  const char *options[] = {"model=smol", NULL};
  ferry_keys *c_keys;
  ferry_request *lookup;
  ferry_keys_new(prompt.data(), prompt.size(), options, &c_keys);
  ferry_kv_exists(kv.c_handle(), ferry_keys_items(c_keys), ferry_keys_count(c_keys), NULL, &lookup);
  ferry_request_wait(lookup, -1);
  std::cout << "keys " << ferry_keys_tokens(c_keys, ferry_request_ok_prefix(lookup));
  ferry_request_release(lookup);
  ferry_keys_release(c_keys);
  keys = ferry::Keys(prompt, {"model=org/llava", "adapter=sql-lora@3", "image=12:ab", "salt=t", "require_salt=true"});
  keys = ferry::Keys(keys, prompt, {"image=600:cd"});
  const ferry::Keys connector(prompt, {"format=connector", "hash=sha256_cbor_64", "model=org/m", "dtype=bfloat16"});
  std::cout << ' ' << keys.size() << ' ' << connector.size() << '\n';
}

static void checkpoints() {
  ferry::Fs fs(ferry::Runtime(), "s3://bucket/runs");
  ferry::Checkpoint checkpoint(fs, "run-7");
  std::string weights = "abcdefgh", loaded(8, '.');
  const std::vector<ferry::Tensor> tensors{{"w", {ferry::host(weights.data(), 8)}, {}, "U8", {8}}};
  ferry::Request begun = checkpoint.begin();
  begun.check();
  std::string generation(begun.data());
  checkpoint.save(generation, 0, 1, tensors, {"strategy=binary"}).check();
  checkpoint.commit(generation, {"metadata=step=1000"}).check();
  checkpoint.prune().check();

  ferry::Tensors model(fs, "run-7");
  for (const ferry::TensorInfo &info : model.list()) {
    for (ferry::Slice rows : {ferry::Slice::heads(0, info.shape.at(0), 2, 0, 2),
                              ferry::Slice::share(0, info.shape.at(0), 1, 2, 2)}) {
      model.load({{info.name, {ferry::host(&loaded[rows.start], info.size(rows))}, rows}}, [&](size_t) {}).check();
    }
  }
  std::cout << "checkpoints " << loaded << '\n';
}

static void message_queue() {
  ferry::Runtime runtime;
  ferry::MqServer server(runtime, "tcp://127.0.0.1:0", {"dialect=0.4.4"});
  server.add_pool("cpu", 4);
  server.add_blocking("QUERY_PREFETCH_STATUS", 1, "cpu", [](const ferry::Frames &payloads) {
    std::string request_id = ferry::unpack(payloads[0]).as_string();
    return ferry::pack(request_id == "r1" ? 3 : 0);
  });
  server.start();
  ferry::MqClient client(runtime, server.url(), {"dialect=0.4.4"});
  ferry::Request call = client.call("QUERY_PREFETCH_STATUS", {ferry::pack("r1")});
  call.check();
  std::cout << "queue " << ferry::unpack(call.data()).as_int() << '\n';
}

static void cluster_storage() {
  ferry::Runtime runtime;
  auto cluster = ferry::Cluster::serve(runtime, "", {"allow_unauthenticated=true"});  // The option is an upgrade step.
  cluster.set("k", "v").check();
  ferry::Request reply = cluster.answer({"GET", "/get?key=k", "", "", ""});
  reply.check();
  ferry::ClusterWorker worker(cluster, "prod", ferry::Role::generation, "10.0.0.5", 8001);
  ferry::ClusterRouter router(cluster, "prod");
  for (;;) {
    ferry::Request batch = router.next();
    batch.check();
    for (const auto &event : ferry::ClusterRouter::events(batch)) {
      std::cout << "cluster " << ferry::Cluster::http_status(reply) << ' ' << event.port << ' ' << router.ready() << '\n';
      return;
    }
  }
}

int main(int, char **argv) {
  folder = argv[1];
  for (auto page : {readme, models_and_files, integration, checkpoints, message_queue, cluster_storage}) page();
}
