#include <cstdio>
#include <ferry.hpp>

int main() {
  ferry::Kv kv(ferry::Runtime(), "mem://consumer");
  std::puts(ferry_status_name(kv.exists({{"key"}}).wait()));
}
