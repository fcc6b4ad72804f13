// Looks each prompt up and puts the rest of it, as an engine does. Usage: replay PROMPTS BLOCK URL [OPTION]...
#include <fstream>
#include <iostream>
#include <iterator>
#include <sstream>

#include <ferry.hpp>

int main(int argc, char **argv) {
  std::ifstream prompts(argv[1]), block_file(argv[2], std::ios::binary);
  std::vector<char> block(std::istreambuf_iterator<char>(block_file), {});
  ferry::Runtime runtime;
  ferry::Kv kv(runtime, argv[3], std::vector<std::string>(argv + 4, argv + argc));
  size_t hits = 0;
  for (std::string line; std::getline(prompts, line);) {
    std::istringstream words(line);
    std::vector<ferry::Item> items;
    for (std::string key; words >> key;) items.push_back({key, {ferry::host(block.data(), block.size())}});
    ferry::Request lookup = kv.exists(items, ferry::Submit().flags(FERRY_FLAG_PREFIX));
    lookup.wait();
    hits += lookup.ok_prefix();
    items.erase(items.begin(), items.begin() + lookup.ok_prefix());
    kv.put(items).check();
  }
  std::cout << "{\"hits\": " << hits << "}\n";
}
