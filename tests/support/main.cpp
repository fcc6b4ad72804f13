#include "check.hpp"

int main(int argc, char **argv) {
  if (argc != 2 || !test::cases().count(argv[1])) {
    std::fprintf(stderr, "usage: ferry_tests CASE, where CASE is one of:\n");
    for (const auto &entry : test::cases()) std::fprintf(stderr, "  %s\n", entry.first.c_str());
    return 2;
  }
  test::cases().at(argv[1])();
  std::puts("case passed");
}
