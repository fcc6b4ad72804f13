// Prints the hash of each whole chunk of a prompt, in hex, or with --model the name of its object.
#include <algorithm>
#include <charconv>
#include <iostream>

#include <ferry.hpp>

namespace {

const char *const usage = R"(usage: chunk_keys [--OPTION VALUE]... TOKEN...

  chunk_keys --hash blake3 --chunk-size 4 1 2 3 4 500 70000 7 8 9
  chunk_keys --format connector --hash builtin --model org/m --dtype bfloat16 --chunk-size 2 1 2

--hash is blake3, sha256_cbor, sha256_cbor_64, sha256_cbor_mp or builtin. Every option of ferry_keys_new works;
docs/keys.md describes them. Tokens may also be separated by commas, as in "[1, 2, 3]".
)";

// Takes a bare number, or a list as Python and JSON print one.
void add_tokens(std::string_view text, std::vector<uint32_t> &tokens) {
  const char *const separators = "[], \t\r\n";
  for (size_t start; (start = text.find_first_not_of(separators)) != text.npos;) {
    std::string_view word = text.substr(start, text.find_first_of(separators, start) - start);
    auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), tokens.emplace_back());
    if (error != std::errc() || end != word.data() + word.size()) {
      throw std::invalid_argument("'" + std::string(word) + "' is not a token: a whole number from 0 to 4294967295");
    }
    text.remove_prefix(start + word.size());
  }
}

}  // namespace

int main(int argc, char **argv) try {
  std::vector<std::string> options{"format=hash"};
  std::vector<uint32_t> tokens;
  for (int i = 1; i < argc; ++i) {
    std::string word = argv[i];
    if (word == "--help" || word == "-h") return std::cout << usage, 0;
    if (word.rfind("--", 0) != 0) {
      add_tokens(word, tokens);
      continue;
    }
    if (word.find('=') == word.npos) {
      if (++i == argc) throw std::invalid_argument(word + " needs a value");
      word = word + "=" + argv[i];
    }
    word.erase(0, 2);
    std::replace(word.begin(), word.begin() + word.find('='), '-', '_');
    if (word.rfind("model=", 0) == 0) options[0] = "format=l2";  // A later format wins.
    options.push_back(word);
  }
  if (tokens.empty()) return std::cerr << usage, 2;

  ferry::Keys keys(tokens, options);
  for (size_t i = 0; i < keys.size(); ++i) std::cout << keys[i] << '\n';
  if (keys.size() == 0) std::cerr << "chunk_keys: the tokens do not fill one chunk; see --chunk-size\n";
  return std::cout.flush() ? 0 : 1;
} catch (const std::exception &error) {
  std::cerr << "chunk_keys: " << error.what() << '\n';
  return 1;
}
