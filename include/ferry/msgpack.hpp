// msgpack values and LMCache's cache key. Include ferry.hpp.
#pragma once

#include <cstddef>
#include <optional>
#include <type_traits>

#include "core.hpp"

namespace ferry {
inline namespace FERRY_VARIANT {

// A msgpack value, as in Value(7), Value("text") or Value::list({1, Value::bytes("ab"), nullptr}).
// Reading one as a kind that it is not throws FERRY_INVALID.
class Value {
 public:
  Value(std::nullptr_t = nullptr) noexcept {}
  template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
  Value(T number) noexcept {
    if constexpr (std::is_floating_point_v<T>) {
      kind_ = FERRY_MSGPACK_FLOAT;
      real_ = static_cast<double>(number);
    } else {
      integer_ = static_cast<int64_t>(number);
      bool wrapped = std::is_unsigned_v<T> && integer_ < 0;
      kind_ = std::is_same_v<T, bool> ? FERRY_MSGPACK_BOOL : wrapped ? FERRY_MSGPACK_UINT : FERRY_MSGPACK_INT;
    }
  }
  Value(std::string_view text) : kind_(FERRY_MSGPACK_STRING), bytes_(text) {}
  Value(const std::string &text) : Value(std::string_view(text)) {}
  Value(const char *text) : Value(std::string_view(text)) {}
  template <class T>
  Value(const std::optional<T> &maybe) : Value(maybe ? Value(*maybe) : Value()) {}
  template <class T>
  Value(const std::vector<T> &items) : kind_(FERRY_MSGPACK_LIST), items_(items.begin(), items.end()) {}

  static Value bytes(std::string_view data) { return Value(data).with_kind(FERRY_MSGPACK_BYTES); }
  static Value list(std::initializer_list<Value> items) { return Value(std::vector<Value>(items)); }
  static Value map(const std::vector<std::pair<Value, Value>> &pairs) {
    Value map = Value().with_kind(FERRY_MSGPACK_MAP);
    for (const auto &[key, value] : pairs) map.items_.insert(map.items_.end(), {key, value});
    return map;
  }
  static Value extension(int8_t type, std::string_view data) {
    Value value = Value(data).with_kind(FERRY_MSGPACK_EXTENSION);
    value.integer_ = type;
    return value;
  }

  // A FERRY_MSGPACK_ value.
  uint32_t kind() const noexcept { return kind_; }
  bool is_nil() const noexcept { return kind_ == FERRY_MSGPACK_NIL; }
  bool as_bool() const { return expect(FERRY_MSGPACK_BOOL, "a bool").integer_ != 0; }
  int64_t as_int() const { return expect(FERRY_MSGPACK_INT, "an int that fits int64_t").integer_; }
  uint64_t as_uint() const {
    return static_cast<uint64_t>(expect(integer_ < 0 ? FERRY_MSGPACK_UINT : FERRY_MSGPACK_INT, "unsigned").integer_);
  }
  double as_float() const {
    return kind_ == FERRY_MSGPACK_INT ? static_cast<double>(integer_) : expect(FERRY_MSGPACK_FLOAT, "a float").real_;
  }
  std::string as_string() const { return expect(FERRY_MSGPACK_STRING, "a string").bytes_; }
  // Also gives an extension's content.
  std::string as_bytes() const {
    return kind_ == FERRY_MSGPACK_EXTENSION ? bytes_ : expect(FERRY_MSGPACK_BYTES, "bytes").bytes_;
  }
  int8_t extension_type() const {
    return static_cast<int8_t>(expect(FERRY_MSGPACK_EXTENSION, "an extension").integer_);
  }
  // A list's items, or a map's keys and values in turn. A temporary gives them up, so a loop over them is safe.
  const std::vector<Value> &items() const & {
    return kind_ == FERRY_MSGPACK_MAP ? items_ : expect(FERRY_MSGPACK_LIST, "a list or a map").items_;
  }
  std::vector<Value> items() && {
    items();
    return std::move(items_);
  }
  // A map's value for a string key, or null.
  const Value *find(std::string_view key) const {
    for (size_t i = expect(FERRY_MSGPACK_MAP, "a map").items_.size(); i > 0; i -= 2) {
      if (items_[i - 2].kind_ == FERRY_MSGPACK_STRING && items_[i - 2].bytes_ == key) return &items_[i - 1];
    }
    return nullptr;
  }

 private:
  friend std::string pack(const Value &value);
  friend Value unpack(std::string_view frame);

  Value with_kind(uint32_t kind) && noexcept {
    kind_ = kind;
    return std::move(*this);
  }

  const Value &expect(uint32_t kind, const char *name) const {
    if (kind_ == kind) return *this;
    detail::raise(FERRY_INVALID, std::string("the msgpack value is not ") + name);
    static const Value nil;
    return nil;
  }

  void flatten(std::vector<ferry_msgpack_token> &tokens) const {
    size_t len = kind_ == FERRY_MSGPACK_MAP ? items_.size() / 2 : items_.size() + bytes_.size();
    tokens.push_back({kind_, 0, integer_, real_, bytes_.data(), len});
    for (const Value &item : items_) item.flatten(tokens);
  }

  static Value build(const ferry_msgpack_token *&next) {
    const ferry_msgpack_token &token = *next++;
    Value value = Value().with_kind(token.kind);
    value.integer_ = token.integer;
    value.real_ = token.real;
    if (token.kind == FERRY_MSGPACK_LIST || token.kind == FERRY_MSGPACK_MAP) {
      value.items_.resize(token.kind == FERRY_MSGPACK_MAP ? 2 * token.len : token.len);
      for (Value &item : value.items_) item = build(next);
    } else if (token.len > 0) {
      value.bytes_.assign(static_cast<const char *>(token.data), token.len);
    }
    return value;
  }

  uint32_t kind_ = FERRY_MSGPACK_NIL;
  int64_t integer_ = 0;
  double real_ = 0;
  std::string bytes_;
  std::vector<Value> items_;
};

// The frame that holds `value`.
inline std::string pack(const Value &value) {
  std::vector<ferry_msgpack_token> tokens;
  value.flatten(tokens);
  return detail::string_from([&](auto... out) { return ferry_msgpack_write(tokens.data(), tokens.size(), out...); });
}

// The value in a frame. A reply without a value gives nil.
inline Value unpack(std::string_view frame) {
  if (frame.empty()) return {};
  std::vector<ferry_msgpack_token> tokens(8);
  size_t count = 0;
  Status status;
  while ((status = ferry_msgpack_read(frame.data(), frame.size(), tokens.data(), tokens.size(), &count)) ==
         FERRY_SIZE_MISMATCH) {
    tokens.resize(count);
  }
  if (!detail::succeeded(status)) return {};
  const ferry_msgpack_token *next = tokens.data();
  return Value::build(next);
}

// A ferry_mq_key that owns its fields.
struct CacheKey {
  std::string model_name;
  int64_t world_size = 1;
  // None means every worker, as in a lookup.
  std::optional<uint32_t> worker_id;
  std::vector<uint32_t> tokens;
  int64_t start = 0, end = 0;
  std::string request_id, cache_salt;
  // A packed map, or empty.
  std::string request_configs;
  int64_t num_kv_readers = 1;

  std::string pack(const std::string &dialect) const {
    ferry_mq_key key{sizeof key,
                     0,
                     model_name.data(),
                     model_name.size(),
                     world_size,
                     worker_id ? int64_t{*worker_id} : -1,
                     tokens.data(),
                     tokens.size(),
                     start,
                     end,
                     request_id.data(),
                     request_id.size(),
                     cache_salt.data(),
                     cache_salt.size(),
                     request_configs.data(),
                     request_configs.size(),
                     num_kv_readers};
    return detail::string_from([&](auto... out) { return ferry_mq_key_write(&key, detail::c_str(dialect), out...); });
  }

  static CacheKey unpack(std::string_view frame) {
    ferry_mq_key key{};
    key.struct_size = sizeof key;
    CacheKey read;
    Status status;
    while ((status = ferry_mq_key_read(frame.data(), frame.size(), &key, read.tokens.data(), read.tokens.size())) ==
           FERRY_SIZE_MISMATCH) {
      read.tokens.resize(key.token_count);
    }
    if (!detail::succeeded(status)) return {};
    read.model_name.assign(key.model_name, key.model_name_len);
    read.world_size = key.world_size;
    if (key.worker_id >= 0) read.worker_id = static_cast<uint32_t>(key.worker_id);
    read.start = key.start;
    read.end = key.end;
    read.request_id.assign(key.request_id, key.request_id_len);
    read.cache_salt.assign(key.cache_salt, key.cache_salt_len);
    read.request_configs.assign(static_cast<const char *>(key.request_configs), key.request_configs_len);
    read.num_kv_readers = key.num_kv_readers;
    return read;
  }
};

}  // namespace FERRY_VARIANT
}  // namespace ferry
