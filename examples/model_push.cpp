// Uploads a model from a plain folder, or from a Hugging Face cache folder that has refs/ and snapshots/.
#include <iostream>

#include "progress.hpp"

int main(int argc, char **argv) try {
  const bool prune = argc == 4 && std::string(argv[3]) == "--prune";
  if (argc != 3 && !prune) {
    std::cerr << "usage: model_push DIR URL [--prune]\n"
                 "--prune also deletes the objects under URL that are not in the model.\n";
    return 2;
  }

  ferry::Runtime runtime;
  ferry::Fs fs(runtime, argv[2]);
  ferry::Request push = fs.push_model(argv[1], "", {prune ? "prune=true" : "prune=false"});
  example::follow(push);
  std::cout << "pushed " << push.progress().files_done << " files, " << push.item_bytes(0) << " bytes\n";
} catch (const std::exception &error) {
  std::cerr << "model_push: " << error.what() << '\n';
  return 1;
}
