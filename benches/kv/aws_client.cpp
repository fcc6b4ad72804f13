// The peer: aws-c-s3, with each body copied to its destination as it arrives.
#include <aws/auth/credentials.h>
#include <aws/common/uri.h>
#include <aws/http/request_response.h>
#include <aws/io/channel_bootstrap.h>
#include <aws/io/event_loop.h>
#include <aws/io/host_resolver.h>
#include <aws/io/stream.h>
#include <aws/io/tls_channel_handler.h>
#include <aws/s3/s3.h>
#include <aws/s3/s3_client.h>

#include "load.hpp"

namespace {

aws_byte_cursor cursor(std::string_view text) { return aws_byte_cursor_from_array(text.data(), text.size()); }

template <class T>
T *made(T *object) {
  if (!object) load::die(aws_error_debug_str(aws_last_error()));
  return object;
}

struct Batch {
  std::atomic<size_t> left;
  std::function<void()> done;
};

struct Transfer {
  load::Chunk chunk;
  Batch *batch;
};

int on_body(aws_s3_meta_request *, const aws_byte_cursor *body, uint64_t offset, void *user) {
  std::memcpy(static_cast<Transfer *>(user)->chunk.data + offset, body->ptr, body->len);
  return AWS_OP_SUCCESS;
}

void on_finish(aws_s3_meta_request *request, const aws_s3_meta_request_result *result, void *user) {
  if (result->error_code) load::die(aws_error_debug_str(result->error_code));
  std::unique_ptr<Transfer> transfer(static_cast<Transfer *>(user));
  aws_s3_meta_request_release(request);
  if (--transfer->batch->left == 0) std::unique_ptr<Batch>(transfer->batch)->done();
}

aws_s3_client *new_client(aws_allocator *allocator, const load::Args &args) {
  aws_host_resolver_default_options resolver{};
  resolver.el_group = made(aws_event_loop_group_new_default(allocator, args.number("io_threads", 0), nullptr));
  resolver.max_entries = 8;
  aws_client_bootstrap_options bootstrap{};
  bootstrap.event_loop_group = resolver.el_group;
  bootstrap.host_resolver = made(aws_host_resolver_new_default(allocator, &resolver));

  aws_credentials_provider_static_options keys{};
  keys.access_key_id = cursor(args.text("access_key_id"));
  keys.secret_access_key = cursor(args.text("secret_access_key"));
  aws_signing_config_aws signing{};
  aws_s3_client_config config{};
  config.region = cursor("us-east-1");
  aws_s3_init_default_signing_config(&signing, config.region,
                                     made(aws_credentials_provider_new_static(allocator, &keys)));
  config.signing_config = &signing;
  config.client_bootstrap = made(aws_client_bootstrap_new(allocator, &bootstrap));
  config.max_active_connections_override = args.number("max_connections", 0);
  config.tls_mode = AWS_MR_TLS_DISABLED;

  aws_tls_connection_options tls{};
  if (args.has("ca_bundle")) {
    aws_tls_ctx_options context;
    aws_tls_ctx_options_init_default_client(&context, allocator);
    aws_tls_ctx_options_override_default_trust_store_from_path(&context, nullptr, args.text("ca_bundle").c_str());
    aws_tls_connection_options_init_from_ctx(&tls, made(aws_tls_client_ctx_new(allocator, &context)));
    config.tls_mode = AWS_MR_TLS_ENABLED;
    config.tls_connection_options = &tls;
  }
  return made(aws_s3_client_new(allocator, &config));
}

}  // namespace

int main(int argc, char **argv) {
  load::Args args(argc, argv);
  aws_allocator *allocator = aws_default_allocator();
  aws_s3_library_init(allocator);
  load::Load load(args);
  aws_s3_client *client = new_client(allocator, args);
  aws_uri endpoint;
  aws_byte_cursor endpoint_text = cursor(args.text("endpoint"));
  if (aws_uri_init_parse(&endpoint, allocator, &endpoint_text)) load::die("bad endpoint");
  const bool is_put = args.text("op") == "put";
  const std::string root = "/" + args.text("bucket") + "/";

  load.measure([&](const std::vector<load::Chunk> &chunks, std::function<void()> done) {
    auto *batch = new Batch{{chunks.size()}, std::move(done)};
    for (const load::Chunk &chunk : chunks) {
      aws_http_message *message = made(aws_http_message_new_request(allocator));
      auto add_header = [&](std::string_view name, aws_byte_cursor value) {
        aws_http_headers_add(aws_http_message_get_headers(message), cursor(name), value);
      };
      aws_http_message_set_request_method(message, cursor(is_put ? "PUT" : "GET"));
      aws_http_message_set_request_path(message, cursor(root + chunk.key));
      add_header("Host", *aws_uri_authority(&endpoint));

      aws_s3_meta_request_options options{};
      if (is_put) {
        add_header("Content-Length", cursor(std::to_string(chunk.size)));
        aws_byte_cursor bytes = aws_byte_cursor_from_array(chunk.data, chunk.size);
        aws_input_stream *body = made(aws_input_stream_new_from_cursor(allocator, &bytes));
        aws_http_message_set_body_stream(message, body);
        aws_input_stream_release(body);
        options.type = AWS_S3_META_REQUEST_TYPE_PUT_OBJECT;
      } else {
        // With a range, it needs no request to learn the size.
        add_header("Range", cursor("bytes=0-" + std::to_string(chunk.size - 1)));
        options.type = AWS_S3_META_REQUEST_TYPE_GET_OBJECT;
        options.body_callback = on_body;
      }
      options.message = message;
      options.endpoint = &endpoint;
      options.user_data = new Transfer{chunk, batch};
      options.finish_callback = on_finish;
      made(aws_s3_client_make_meta_request(client, &options));
      aws_http_message_release(message);
    }
  });
  std::_Exit(0);
}
