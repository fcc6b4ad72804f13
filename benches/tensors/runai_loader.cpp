// Run:ai Model Streamer through its C library, with no Python in the way. It is handed the offsets, which Ferry has to
// find in the index and the headers.
#include <cstdint>

#include "model.hpp"

// The wheel has no header.
extern "C" {
struct Device {
  int type, id;
};
int runai_file_streamer_start(void **streamer);
void runai_file_streamer_end(void *streamer);
int runai_file_streamer_request(void *streamer, uint64_t *submission, uint32_t file_count, const char **paths,
                                uint32_t *range_counts, size_t *offsets, size_t *sizes, void **destinations, Device);
int runai_file_streamer_response(void *streamer, uint64_t *submission, uint32_t *file, uint32_t *range, int *is_last,
                                 unsigned timeout_ms);
const char *runai_file_streamer_response_str(int code);
}

static void check(int code) {
  if (code != 0) load::die(runai_file_streamer_response_str(code));
}

int main(int argc, char **argv) {
  load::Args args(argc, argv);
  void *streamer = nullptr;
  check(runai_file_streamer_start(&streamer));
  load::measure_model(args, [&](const std::vector<load::Tensor> &tensors) {
    std::vector<std::string> urls;
    std::vector<uint32_t> range_counts;
    std::vector<size_t> offsets, sizes;
    std::vector<void *> destinations;
    for (const load::Tensor &each : tensors) {
      std::string url = "s3://" + args.text("bucket") + "/" + each.file;
      if (urls.empty() || urls.back() != url) {
        urls.push_back(url);
        range_counts.push_back(0);
      }
      ++range_counts.back();
      offsets.push_back(each.offset);
      sizes.push_back(each.size);
      destinations.push_back(each.data);
    }
    std::vector<const char *> paths;
    for (const std::string &url : urls) paths.push_back(url.c_str());

    uint64_t submission = 0;
    check(runai_file_streamer_request(streamer, &submission, paths.size(), paths.data(), range_counts.data(),
                                      offsets.data(), sizes.data(), destinations.data(), Device{}));
    uint32_t file = 0, range = 0;
    for (int is_last = 0; !is_last;) check(runai_file_streamer_response(streamer, &submission, &file, &range, &is_last, 0));
  });
  runai_file_streamer_end(streamer);
}
