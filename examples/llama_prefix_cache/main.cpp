// Answers a question about a text with llama.cpp, sharing the text's KV cache with other processes through a store.
#include <charconv>
#include <fstream>
#include <iomanip>
#include <map>
#include <sstream>
#include <thread>

#include "model.hpp"
#include "prefix_cache.hpp"

namespace {

const char *const usage = R"(usage: llama_prefix_cache [--OPTION VALUE]... MODEL_URL CACHE_URL TEXT_FILE QUESTION

MODEL_URL is a folder with one .gguf file, such as s3://bucket/models/smol. Chunks go under CACHE_URL.

  --model-dir DIR     where the model is kept between runs (default: model)
  --text-tokens N     use only the first N tokens of the text
  --generate N        tokens to generate (default: 16)
  --chunk-size N      tokens in a chunk (default: 256)
  --kv-type TYPE      f32, f16, bf16, q8_0 or q4_0 (default: f16)
  --attention KIND    flash or plain; a quantized KV type needs flash (default: flash)
  --deadline-ms N     how long the store may hold up the prefill (default: 2000)
  --threads N         (default: every core)
  --option NAME=VALUE an option of the cache, such as tier.ram=cache:///dev/shm/llama; may be repeated
)";

class Arguments {
 public:
  Arguments(int argc, char **argv) {
    for (int i = 1; i < argc; ++i) {
      std::string word = argv[i];
      if (word.rfind("--", 0) != 0) {
        words.push_back(word);
      } else if (word == "--option" && i + 1 < argc) {
        cache_options.push_back(argv[++i]);
      } else if (options_.count(word) && i + 1 < argc) {
        options_[word] = argv[++i];
      } else {
        throw std::invalid_argument(word + " is unknown or has no value\n\n" + usage);
      }
    }
    if (words.size() != 4) throw std::invalid_argument(std::string("four arguments are needed\n\n") + usage);
  }

  const std::string &text(const std::string &option) const { return options_.at(option); }

  size_t number(const std::string &option) const {
    const std::string &digits = text(option);
    int value = 0;
    auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc() || *end != '\0' || value < 1) {
      throw std::invalid_argument(option + " is '" + digits + "', but must be a whole number above 0");
    }
    return value;
  }

  std::vector<std::string> words, cache_options;

 private:
  std::map<std::string, std::string> options_{
      {"--model-dir", "model"},
      {"--text-tokens", std::to_string(INT32_MAX)},
      {"--generate", "16"},
      {"--chunk-size", "256"},
      {"--kv-type", "f16"},
      {"--attention", "flash"},
      {"--deadline-ms", "2000"},
      {"--threads", std::to_string(std::max(1u, std::thread::hardware_concurrency()))},
  };
};

ggml_type kv_type_named(const std::string &name) {
  for (ggml_type type : {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
    if (name == ggml_type_name(type)) return type;
  }
  throw std::invalid_argument("--kv-type is '" + name + "', but must be f32, f16, bf16, q8_0 or q4_0");
}

std::string read_text(const std::string &path) {
  std::ostringstream text;
  if (!(text << std::ifstream(path).rdbuf())) throw std::runtime_error(path + " is empty or cannot be read");
  return text.str();
}

Tokens tokenize(const llama_vocab *vocab, const std::string &text, bool is_start) {
  Tokens tokens(-llama_tokenize(vocab, text.data(), text.size(), nullptr, 0, is_start, false));
  llama_tokenize(vocab, text.data(), text.size(), tokens.data(), tokens.size(), is_start, false);
  return tokens;
}

std::string detokenize(const llama_vocab *vocab, const Tokens &tokens) {
  std::string text(-llama_detokenize(vocab, tokens.data(), tokens.size(), nullptr, 0, false, false), '\0');
  text.resize(llama_detokenize(vocab, tokens.data(), tokens.size(), text.data(), text.size(), false, false));
  return text;
}

double ms_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

void log_errors(ggml_log_level level, const char *text, void *) {
  if (level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
}

}  // namespace

int main(int argc, char **argv) try {
  Arguments args(argc, argv);
  std::chrono::milliseconds patience(args.number("--deadline-ms"));
  size_t to_generate = args.number("--generate"), chunk_size = args.number("--chunk-size");
  ggml_type kv_type = kv_type_named(args.text("--kv-type"));
  const std::string &attention = args.text("--attention");
  if (attention != "flash" && attention != "plain") throw std::invalid_argument("--attention must be flash or plain");
  std::string text = read_text(args.words[2]);

  ferry::set_log(FERRY_LOG_WARN, [](uint32_t, const char *message) { std::cerr << message << '\n'; });
  ferry::Runtime runtime;
  std::filesystem::path file = pull_model(runtime, args.words[0], args.text("--model-dir"), patience);
  llama_log_set(log_errors, nullptr);
  llama_backend_init();
  llama_model_ptr model(llama_model_load_from_file(file.c_str(), llama_model_default_params()));
  if (!model) throw std::runtime_error("llama.cpp cannot load " + file.string());
  const llama_vocab *vocab = llama_model_get_vocab(model.get());

  Tokens prompt = tokenize(vocab, text, true), question = tokenize(vocab, args.words[3], false);
  prompt.resize(std::min(prompt.size(), args.number("--text-tokens")));
  prompt.insert(prompt.end(), question.begin(), question.end());
  if (prompt.empty()) throw std::runtime_error("the prompt has no tokens");

  Engine engine(model.get(), prompt.size() + to_generate, chunk_size, kv_type, attention == "flash",
                args.number("--threads"));
  // The 1 is the version of what this program stores. The layout of a state belongs to the build of llama.cpp.
  const std::string identity = ferry::model_identity(
      runtime, file, {"llama.cpp example 1", ggml_commit(), attention, ggml_type_name(kv_type)});
  PrefixCache cache(runtime, args.words[1], args.cache_options, engine);

  // A server does all of the above once. A request starts here.
  auto start = std::chrono::steady_clock::now();
  size_t reused = cache.restore(prompt, identity, patience);
  double restore_ms = ms_since(start);
  engine.decode(prompt, reused);
  Engine::Choice first = engine.likeliest();
  double first_token_ms = ms_since(start);

  cache.store();
  Tokens answer{first.token};
  while (answer.size() < to_generate && !llama_vocab_is_eog(vocab, answer.back())) {
    engine.decode({answer.back()});
    answer.push_back(engine.likeliest().token);
  }
  std::cout << detokenize(vocab, answer) << "\n\ngenerated tokens:";
  for (llama_token token : answer) std::cout << ' ' << token;
  std::cout << "\nfirst logit: " << std::setprecision(9) << first.logit << std::fixed << std::setprecision(1)
            << "\nprompt tokens: " << prompt.size() << "\nreused tokens: " << reused
            << "\nlookup and fetch, ms: " << restore_ms << "\nfirst token, ms: " << first_token_ms << std::endl;

  size_t stored = cache.flush();
  std::cout << "stored chunks: " << stored << '\n';
  return 0;
} catch (const std::exception &error) {
  std::cerr << "llama_prefix_cache: " << error.what() << '\n';
  return 1;
}
