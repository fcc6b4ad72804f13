// The origin of origin.hpp over TLS 1.3, with the cipher that S3 picks. It encrypts straight from mapped files, and
// hands the kernel many records at once.
#include <openssl/ssl.h>

#include "origin.hpp"

namespace {

class Mappings {
 public:
  // A file must not change while it is served.
  const char *of(int file) {
    struct stat status;
    if (fstat(file, &status) != 0) load::die("cannot stat a file");
    std::lock_guard guard(lock_);
    void *&start = by_inode_[status.st_ino];
    if (!start) start = mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);
    if (start == MAP_FAILED) load::die("cannot map a file");
    return static_cast<const char *>(start);
  }

 private:
  std::mutex lock_;
  std::map<ino_t, void *> by_inode_;
};

class Tls {
 public:
  Tls(int socket, SSL_CTX *context, Mappings &mappings) : tls_(SSL_new(context), SSL_free), mappings_(mappings) {
    BIO *buffered = BIO_push(BIO_new(BIO_f_buffer()), BIO_new_socket(socket, BIO_NOCLOSE));
    BIO_set_write_buffer_size(buffered, 2 * origin::kBurst);
    SSL_set_bio(tls_.get(), BIO_new_socket(socket, BIO_NOCLOSE), buffered);
    SSL_set_accept_state(tls_.get());
  }

  ssize_t receive(char *buffer, size_t most) { return SSL_read(tls_.get(), buffer, most); }
  ssize_t drop(char *buffer, size_t most) { return receive(buffer, most); }
  bool send(const std::string &text) { return write(text.data(), text.size()); }

  ssize_t send_file(int file, off_t &offset, size_t most) {
    offset += most;
    return write(mappings_.of(file) + offset - most, most) ? ssize_t(most) : -1;
  }

 private:
  bool write(const char *data, size_t size) {
    return SSL_write(tls_.get(), data, size) == int(size) && BIO_flush(SSL_get_wbio(tls_.get())) == 1;
  }

  std::unique_ptr<SSL, void (*)(SSL *)> tls_;
  Mappings &mappings_;
};

}  // namespace

int main(int argc, char **argv) {
  const load::Args args(argc, argv);
  SSL_CTX *context = SSL_CTX_new(TLS_server_method());
  if (SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1 ||
      SSL_CTX_use_certificate_chain_file(context, args.text("certificate").c_str()) != 1 ||
      SSL_CTX_use_PrivateKey_file(context, args.text("key").c_str(), SSL_FILETYPE_PEM) != 1) {
    load::die("cannot set up TLS");
  }
  Mappings mappings;
  origin::serve<Tls>(args, context, mappings);
}
