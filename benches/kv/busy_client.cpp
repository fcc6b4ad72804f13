// The KV load of load.hpp, while the same runtime saves checkpoints and pulls a model as fast as it can.
// With bulk=0 it does neither. A line after the figures gives the speed of each, in GiB/s.
#include <filesystem>
#include <thread>

#include "ferry_load.hpp"

namespace {

// Repeats a request until it is destroyed.
class Repeated {
 public:
  explicit Repeated(std::function<ferry::Request()> start)
      : thread_([this, start] {
          for (uint64_t finished = 0; !stop_;) {
            ferry::Request request = start();
            while (request.wait(std::chrono::milliseconds(50)) == FERRY_PENDING && !stop_) {
              bytes_ = finished + request.progress().bytes_done;
            }
            if (!stop_) request.check();
            finished += request.progress().bytes_done;
          }
        }) {}

  ~Repeated() {
    stop_ = true;
    thread_.join();
  }

  double gib_per_s() const { return double(bytes_) / (1 << 30) / (load::now() - began_); }

 private:
  std::atomic<bool> stop_{false};
  std::atomic<uint64_t> bytes_{0};
  double began_ = load::now();
  std::thread thread_;
};

}  // namespace

int main(int argc, char **argv) {
  load::Args args(argc, argv);
  ferry::Runtime runtime;
  if (args.number("bulk") == 0) {
    load::measure_kv(args, runtime);
    return 0;
  }
  ferry::Fs fs(runtime, "s3://" + args.text("bucket"), load::store_options(args));
  ferry::Checkpoint checkpoint(fs, "checkpoint");
  std::vector<char> weights(1 << 30, 1);
  ferry::Tensor tensor{"weights", {ferry::host(weights.data(), weights.size())}, {}, "U8", {weights.size()}};

  Repeated upload([&] {
    ferry::Request begun = checkpoint.begin();
    begun.check();
    return checkpoint.save(std::string(begun.data()), 0, 1, {tensor});
  });
  Repeated download([&] {
    std::filesystem::remove_all(args.text("directory"));
    return fs.pull_model("model", args.text("directory"));
  });
  load::measure_kv(args, runtime);
  std::printf("{\"upload\": %g, \"download\": %g}\n", upload.gib_per_s(), download.gib_per_s());
}
