// Downloads a model into a Hugging Face cache folder, and prints the path of its snapshot.
#include <iostream>

#include "progress.hpp"

int main(int argc, char **argv) try {
  ferry::Options options;
  std::vector<std::string> words;
  bool understood = true;
  for (const std::string &word : std::vector<std::string>(argv + 1, argv + argc)) {
    if (word == "--tokenizer-only") {
      options.set("mode", "tokenizer");
    } else if (word == "--no-weights") {
      options.set("mode", "no_weights");
    } else {
      understood &= word.rfind("--", 0) != 0;
      words.push_back(word);
    }
  }
  if (!understood || words.size() != 2) {
    std::cerr << "usage: model_pull URL DEST [--tokenizer-only | --no-weights]\n"
                 "DEST is the folder that gets refs/ and snapshots/.\n";
    return 2;
  }

  ferry::Runtime runtime;
  ferry::Fs fs(runtime, words[0]);
  ferry::Request pull = fs.pull_model("", words[1], options);
  example::follow(pull);
  std::cout << pull.data() << '\n';
} catch (const std::exception &error) {
  std::cerr << "model_pull: " << error.what() << '\n';
  return 1;
}
