// The origin of origin.hpp over plain TCP.
#include <sys/sendfile.h>

#include "origin.hpp"

namespace {

class Plain {
 public:
  explicit Plain(int socket) : socket_(socket) {}

  ssize_t receive(char *buffer, size_t most) { return read(socket_, buffer, most); }
  ssize_t drop(char *buffer, size_t most) { return recv(socket_, buffer, most, MSG_TRUNC); }
  bool send(const std::string &text) { return write(socket_, text.data(), text.size()) == ssize_t(text.size()); }
  ssize_t send_file(int file, off_t &offset, size_t most) { return sendfile(socket_, file, &offset, most); }

 private:
  int socket_;
};

}  // namespace

int main(int argc, char **argv) { origin::serve<Plain>(load::Args(argc, argv)); }
