#pragma once

#include <fulmen/data/chat/text.h>

#include <memory>
#include <variant>

namespace fulmen::detail::jinja {

class Value;
struct List;
struct Dict;
struct Statement;
using Values = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;

struct Undefined {
  std::string name;
};
/// The variable `loop`.
struct Loop {
  std::shared_ptr<const List> list;
  int64_t index;
};
struct Macro {
  /// Null for a function or a method that is built in.
  const Statement* definition = nullptr;
  size_t scope = 0;
};

/// A value of Python's. It is cheap to copy, and only a namespace can change.
class Value {
 public:
  /// What filters such as `map` give is `lazy`: it is true even if it is empty.
  enum class Sequence : uint8_t { list, tuple, lazy };

  // NOLINTBEGIN(google-explicit-constructor): functions return what they compute.
  Value(Undefined undefined = {}) : data_(std::move(undefined)) {}
  Value(std::nullptr_t none) : data_(none) {}
  Value(bool truth) : data_(truth) {}
  Value(int64_t number) : data_(number) {}
  Value(double number) : data_(number) {}
  Value(Text text) : data_(std::make_shared<const Text>(std::move(text))) {}
  Value(std::string text) : Value(Text(std::move(text))) {}
  Value(const char* text) : Value(Text(text)) {}
  Value(Loop loop) : data_(std::move(loop)) {}
  Value(Macro macro) : data_(macro) {}
  // NOLINTEND(google-explicit-constructor)
  static Value list_of(Values items, Sequence kind = Sequence::list);
  static Value dict_of(Entries entries, bool is_namespace = false);

  /// Null if it is of another type.
  template <class T>
  const T* as() const {
    if constexpr (std::is_same_v<T, Text> || std::is_same_v<T, List> || std::is_same_v<T, Dict>) {
      const auto* shared = std::get_if<std::shared_ptr<const T>>(&data_);
      return shared != nullptr ? shared->get() : nullptr;
    } else {
      return std::get_if<T>(&data_);
    }
  }
  template <class T>
  bool is() const {
    return as<T>() != nullptr;
  }
  bool is_none() const { return is<std::nullptr_t>(); }
  bool is_integer() const { return is<int64_t>() || is<bool>(); }
  bool is_number() const { return is_integer() || is<double>(); }
  bool is_mapping() const;
  bool is_true() const;

  // These throw TemplateError for another type.
  int64_t integer() const;
  double number() const;
  const Text& text() const;
  const Entries& entries() const;
  /// What a loop goes over.
  std::shared_ptr<const List> iterated() const;
  Values items() const;
  /// Of a namespace.
  void assign(const std::string& name, const Value& value) const;

  [[noreturn]] void refuse(std::string_view wanted) const;
  bool operator==(const Value& other) const;
  bool operator<(const Value& other) const;

 private:
  friend struct Extent;
  std::variant<Undefined, std::nullptr_t, bool, int64_t, double, std::shared_ptr<const Text>,
               std::shared_ptr<const List>, std::shared_ptr<const Dict>, Loop, Macro>
      data_;
};

/// Bounds the recursion and the work of printing, comparing or freeing a value.
struct Extent {
  /// Throws TemplateError at the limits.
  void include(const Value& value);

  size_t depth = 1;
  size_t size = 1;
};

struct List {
  Values items;
  Value::Sequence kind;
  Extent extent;
};

struct Dict {
  const Value* find(const Value& key) const;

  mutable Entries entries;
  bool is_namespace;
  Extent extent;
};

}  // namespace fulmen::detail::jinja
