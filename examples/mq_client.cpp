// Calls PING, GET_CHUNK_SIZE and NOOP on an LMCache or Ferry server, and prints the replies.
//
//   mq_client URL [--dialect 0.4.4|0.5.7]
#include <iostream>

#include <ferry.hpp>

int main(int argc, char **argv) try {
  if (argc != 2 && !(argc == 4 && std::string(argv[2]) == "--dialect")) {
    std::cerr << "usage: mq_client URL [--dialect 0.4.4|0.5.7]\n";
    return 2;
  }
  std::string dialect = argc == 4 ? argv[3] : "0.4.4";

  ferry::Runtime runtime;
  ferry::MqClient client(runtime, argv[1], {"dialect=" + dialect, "timeout=10s", "connect_timeout=5s"});

  // From 0.5, PING carries an instance id, which may be nil. All three calls are in flight at once.
  ferry::Request ping = dialect == "0.4.4" ? client.call("PING") : client.call("PING", {ferry::pack(nullptr)});
  ferry::Request chunk_size = client.call("GET_CHUNK_SIZE");
  ferry::Request noop = client.call("NOOP");

  ping.check();
  std::cout << "PING: " << std::boolalpha << ferry::unpack(ping.data()).as_bool() << "\n";
  chunk_size.check();
  std::cout << "GET_CHUNK_SIZE: " << ferry::unpack(chunk_size.data()).as_int() << "\n";
  noop.check();
  std::cout << "NOOP: " << ferry::unpack(noop.data()).as_string() << "\n";
} catch (const std::exception &error) {
  std::cerr << "mq_client: " << error.what() << "\n";
  return 1;
}
