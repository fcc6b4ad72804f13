// A host with a libzmq and an OpenSSL of its own, both in the global scope, that then loads Ferry into it too.
// Usage: host LIBFERRY CERTIFICATE KEY CA_BUNDLE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <openssl/ssl.h>
#include <unistd.h>
#include <zmq.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include <ferry.h>

namespace {

void *library;

// Ferry is not linked, so each call is looked up.
#define FERRY(name) reinterpret_cast<decltype(&ferry_##name)>(dlsym(library, "ferry_" #name))

#define CHECK(...) \
  ((__VA_ARGS__) ? void() : (std::fprintf(stderr, "line %d: %s\n", __LINE__, FERRY(last_error)()), std::_Exit(1)))

constexpr int rounds = 200;
const std::string object = [] {
  std::string bytes(300'000, '\0');
  std::generate(bytes.begin(), bytes.end(), std::minstd_rand());
  return bytes;
}();

// The host's OpenSSL answers each request of one connection with the object.
void serve_tls(int listener, const char *certificate, const char *key) {
  SSL_CTX *context = SSL_CTX_new(TLS_server_method());
  CHECK(SSL_CTX_use_certificate_chain_file(context, certificate) == 1);
  CHECK(SSL_CTX_use_PrivateKey_file(context, key, SSL_FILETYPE_PEM) == 1);
  SSL *tls = SSL_new(context);
  SSL_set_fd(tls, accept(listener, nullptr, nullptr));
  CHECK(SSL_accept(tls) == 1);
  const std::string reply = "HTTP/1.1 200 OK\r\ncontent-length: " + std::to_string(object.size()) + "\r\n\r\n" + object;
  std::string head;
  for (char byte; SSL_read(tls, &byte, 1) == 1;) {
    if ((head += byte).find("\r\n\r\n") == std::string::npos) continue;
    CHECK(SSL_write(tls, reply.data(), reply.size()) > 0);
    head.clear();
  }
  close(SSL_get_fd(tls));
  SSL_free(tls);
  SSL_CTX_free(context);
}

void get_over_tls(ferry_runtime *runtime, uint16_t port, const std::string &bundle) {
  const std::string endpoint = "endpoint=https://127.0.0.1:" + std::to_string(port), trust = "ca_bundle=" + bundle;
  const char *options[] = {endpoint.c_str(), trust.c_str(), "hedge=false", "connect_timeout=60s", nullptr};
  ferry_kv *kv;
  CHECK(FERRY(kv_open)(runtime, "s3://anonymous@bucket", options, &kv) == FERRY_OK);
  for (int round = 0; round < rounds; ++round) {
    std::string room(object.size(), '\0');
    const ferry_span span{room.data(), room.size(), FERRY_MEMORY_HOST, 0};
    const ferry_item item{"key", 3, &span, 1};
    ferry_request *get;
    CHECK(FERRY(kv_get)(kv, &item, 1, nullptr, &get) == FERRY_OK);
    CHECK(FERRY(request_wait)(get, -1) == FERRY_OK && room == object);
    FERRY(request_release)(get);
  }
  FERRY(kv_release)(kv);
}

using Message = std::vector<std::string>;

Message receive(void *socket) {
  Message frames;
  for (int more = 1; more;) {
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    CHECK(zmq_msg_recv(&frame, socket, 0) >= 0);
    frames.emplace_back(static_cast<char *>(zmq_msg_data(&frame)), zmq_msg_size(&frame));
    more = zmq_msg_more(&frame);
    zmq_msg_close(&frame);
  }
  return frames;
}

void send(void *socket, const Message &frames) {
  for (const std::string &frame : frames) {
    CHECK(zmq_send(socket, frame.data(), frame.size(), &frame == &frames.back() ? 0 : ZMQ_SNDMORE) >= 0);
  }
}

// Ferry's client calls the host's ROUTER, whose DEALER passes the call on to Ferry's server, and the answer back.
void call_through_the_host(ferry_runtime *runtime, void *zmq) {
  const char *options[] = {"dialect=plain", nullptr};
  ferry_mq_server *server;
  ferry_mq_client *client;
  char url[100];
  size_t len;
  ferry_mq_handler_fn drop_first_byte = [](void *, ferry_mq_reply *reply, const ferry_mq_frame *frames, size_t) {
    FERRY(mq_reply_send)(reply, static_cast<const char *>(frames[0].data) + 1, frames[0].len - 1);
  };
  CHECK(FERRY(mq_server_open)(runtime, "tcp://127.0.0.1:0", options, &server) == FERRY_OK);
  CHECK(FERRY(mq_server_add_handler)(server, "tail", 1, nullptr, drop_first_byte, nullptr, nullptr) == FERRY_OK);
  CHECK(FERRY(mq_server_start)(server) == FERRY_OK);
  CHECK(FERRY(mq_server_url)(server, url, sizeof url, &len) == FERRY_OK);

  void *dealer = zmq_socket(zmq, ZMQ_DEALER), *router = zmq_socket(zmq, ZMQ_ROUTER);
  CHECK(zmq_connect(dealer, url) == 0 && zmq_bind(router, "tcp://127.0.0.1:*") == 0);
  CHECK(zmq_getsockopt(router, ZMQ_LAST_ENDPOINT, url, &(len = sizeof url)) == 0);
  CHECK(FERRY(mq_client_open)(runtime, url, options, &client) == FERRY_OK);
  for (int round = 0; round < rounds; ++round) {
    const ferry_mq_frame payload{object.data() + round, 1000u * round + 2};
    ferry_request *call;
    CHECK(FERRY(mq_client_call)(client, "tail", &payload, 1, nullptr, &call) == FERRY_OK);
    const Message asked = receive(router);
    send(dealer, Message(asked.begin() + 1, asked.end()));
    Message answer = receive(dealer);
    answer.insert(answer.begin(), asked[0]);
    send(router, answer);
    CHECK(FERRY(request_wait)(call, -1) == FERRY_OK);
    const char *data = static_cast<const char *>(FERRY(request_data)(call, &len));
    CHECK(std::string(data, len) == object.substr(round + 1, payload.len - 1));
    FERRY(request_release)(call);
  }
  FERRY(mq_client_release)(client);
  FERRY(mq_server_release)(server);
  zmq_close(dealer);
  zmq_close(router);
}

}  // namespace

int main(int argc, char **argv) {
  std::signal(SIGPIPE, SIG_IGN);
  void *zmq = zmq_ctx_new();
  if (argc != 5 || !(library = dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL))) return 2;

  int listener = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t len = sizeof address;
  auto *generic = reinterpret_cast<sockaddr *>(&address);
  CHECK(bind(listener, generic, len) == 0 && listen(listener, 1) == 0 && getsockname(listener, generic, &len) == 0);

  // The second pass shows that releasing Ferry leaves the host's libraries working.
  for (int pass = 0; pass < 2; ++pass) {
    ferry_runtime *runtime;
    CHECK(FERRY(runtime_new)(nullptr, &runtime) == FERRY_OK);
    std::thread origin(serve_tls, listener, argv[2], argv[3]);
    std::thread getter(get_over_tls, runtime, ntohs(address.sin_port), argv[4]);
    call_through_the_host(runtime, zmq);
    getter.join();
    FERRY(runtime_release)(runtime);
    origin.join();
  }
  CHECK(zmq_ctx_term(zmq) == 0);
  int major, minor, patch;
  zmq_version(&major, &minor, &patch);
  std::printf("libzmq %d.%d.%d, OpenSSL %s\n", major, minor, patch, OpenSSL_version(OPENSSL_VERSION_STRING));
}
