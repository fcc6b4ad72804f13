#include "../kv/ferry_load.hpp"
#include "model.hpp"

int main(int argc, char **argv) {
  load::Args args(argc, argv);
  ferry::Fs fs(ferry::Runtime(), "s3://" + args.text("bucket"), load::store_options(args));
  load::measure_model(args, [&](const std::vector<load::Tensor> &tensors) {
    std::vector<ferry::Tensor> items;
    for (const load::Tensor &each : tensors) items.push_back({each.name, {ferry::host(each.data, each.size)}});
    ferry::Tensors(fs).load(items, [](size_t) {}).check();
  });
}
