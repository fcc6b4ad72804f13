#include <numeric>

#include "check.hpp"

namespace {

std::vector<uint32_t> counting(size_t count) {
  std::vector<uint32_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

ferry::Span span(const std::vector<uint32_t> &values) { return ferry::host(values.data(), values.size() * 4); }

ferry::Fs open_fs() { return ferry::Fs(ferry::Runtime(), test::env("URL")); }

// Saves `values` as one matrix with 1,024 columns, half of its rows from each of two ranks.
void save(const ferry::Fs &fs, const std::vector<uint32_t> &values) {
  ferry::Checkpoint checkpoint(fs, "run");
  ferry::Request begun = checkpoint.begin();
  begun.check();
  std::string generation(begun.data());
  uint64_t rows = values.size() / 1024;
  for (uint32_t rank : {0, 1}) {
    ferry::Slice slice = ferry::Slice::share(0, rows, rank, 2, 1);
    ferry::Span own = ferry::host(&values[slice.start * 1024], (slice.stop - slice.start) * 4096);
    checkpoint.save(generation, rank, 2, {{"w", {own}, slice, "U32", {rows, 1024}}}, {"strategy=hex"}).check();
  }
  checkpoint.commit(generation, {"metadata=step=7"}).check();
}

}  // namespace

TEST(streams_rename_and_ranges_round_trip) {
  ferry::Fs fs = open_fs();
  std::vector<uint32_t> values = counting(1000), tail(10), middle(2);
  ferry::Writer writer(fs, "draft");
  ferry::Request first = writer.write({span(values)});
  writer.finish().check();
  ferry::rename(fs, "draft", ferry::join_path("a", "/b")).check();

  ferry::Reader reader(fs, "a/b");
  CHECK(reader.size() == 4000 && reader.seek(-8, FERRY_SEEK_END) == 3992);
  ferry::Request read = reader.read({span(tail)});
  read.check();
  CHECK(read.item_bytes(0) == 8 && tail[1] == 999 && reader.tell() == 4000);
  ferry::read_ranges(fs, {{"a/b", 400, {span(middle)}}}).check();
  CHECK(middle == std::vector<uint32_t>{100, 101});
  CHECK_STATUS(test::thrown([&] { ferry::Reader(fs, "draft").size(); }), FERRY_NOT_FOUND);
}

TEST(a_checkpoint_is_listed_and_loaded_by_columns) {
  ferry::Fs fs = open_fs();
  for (int i = 0; i < 2; ++i) save(fs, counting(5 * 1024));
  ferry::Request pruned = ferry::Checkpoint(fs, "run").prune({"keep=1"});
  pruned.check();
  CHECK(pruned.entries().size() == 1);

  ferry::Tensors tensors(fs, "run");
  CHECK(tensors.metadata("step") == "7" && !tensors.metadata("other") && !tensors.find("other"));
  CHECK(tensors.list().size() == 1 && tensors.find("w")->shape == ferry::Shape{5, 1024});
  ferry::Slice column{1, 3, 4};
  std::vector<uint32_t> loaded(tensors.find("w")->size(column) / 4);
  auto seen = std::make_shared<uint32_t>();
  tensors.load({{"w", {span(loaded)}, column}}, [&, seen](size_t) { *seen = loaded[4]; }).check();
  CHECK(loaded == std::vector<uint32_t>{3, 1027, 2051, 3075, 4099} && *seen == 4099 && seen.use_count() == 1);

  tensors.close();
  CHECK_STATUS(test::thrown([&] { tensors.load({}, [seen](size_t) {}).check(); }), FERRY_CLOSED);
  CHECK(seen.use_count() == 1);
  CHECK(ferry::Checkpoint::prefix(3, 4, {"strategy=binary"}) == "1100000000/__3_");
  CHECK(ferry::Checkpoint::is_valid_id("s3://b/k") && !ferry::Checkpoint::is_valid_id("s3:/b/k"));
}

TEST(a_load_refuses_another_dtype_or_shape_than_it_is_given) {
  ferry::Fs fs = open_fs();
  save(fs, counting(2048));
  ferry::Tensors tensors(fs, "run");
  const std::string dtype = tensors.find("w")->dtype;
  std::vector<uint32_t> loaded(2048);
  auto load = [&](const std::string &type, const ferry::Shape &shape) {
    return test::thrown([&] { tensors.load({{"w", {span(loaded)}, {}, type, shape}}).check(); });
  };
  CHECK_STATUS(load(dtype, {1024, 2}), FERRY_INVALID);
  CHECK_STATUS(load("F32", {}), FERRY_INVALID);
  CHECK(loaded == std::vector<uint32_t>(2048));
  tensors.load({{"w", {span(loaded)}, {}, dtype, {2, 1024}}}).check();
  CHECK(loaded == counting(2048));
}

TEST(a_handle_is_opened_and_dropped_inside_callbacks) {
  ferry::Fs fs = open_fs();
  save(fs, counting(2048));
  std::vector<uint32_t> loaded(2048);
  std::promise<ferry::Tensors> opened;
  auto take = [&](ferry::RequestView done) { opened.set_value(ferry::Tensors(fs, done)); };
  ferry::Tensors::open(fs, "run", {}, ferry::Submit().on_done(take)).check();
  ferry::Tensors tensors = opened.get_future().get();
  ferry_status closed = FERRY_OK;
  tensors.load({{"w", {span(loaded)}}}, [&](size_t) { closed = tensors.close(); }).check();
  CHECK(closed == FERRY_PENDING && loaded == counting(2048));
}

// Each request is dropped in mid-flight. A late write would change the pattern that its buffer gets next.
TEST(no_span_is_touched_after_a_cancel) {
  ferry::Fs fs = open_fs();
  std::vector<uint32_t> values = counting(3 << 20);
  save(fs, values);
  fs.write("plain", {span(values)}).check();
  ferry::Tensors tensors(fs, "run");
  std::mt19937 random(5);
  for (int round = 0; round < 40; ++round) {
    std::vector<uint32_t> buffer(values.size());
    ferry::Writer writer(fs, "never");
    ferry::Reader reader(fs, "plain");
    {
      ferry::Request request = round % 4 == 0   ? tensors.load({{"w", {span(buffer)}}})
                               : round % 4 == 1 ? ferry::read_ranges(fs, {{"plain", 0, {span(buffer)}}})
                               : round % 4 == 2 ? reader.read({span(buffer)})
                                                : writer.write({span(buffer)});
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 4000));
    }
    std::memset(buffer.data(), 0xee, buffer.size() * 4);
    std::this_thread::sleep_for(2ms);
    CHECK(std::memcmp(buffer.data(), buffer.data() + 1, buffer.size() * 4 - 4) == 0);
  }
  CHECK(!fs.exists("never"));
}
