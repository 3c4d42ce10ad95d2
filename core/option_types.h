#pragma once

#include <fulmen/core/error.h>
#include <fulmen/core/node.h>

#include <array>
#include <chrono>
#include <concepts>
#include <limits>
#include <map>
#include <utility>

namespace fulmen {

using Duration = std::chrono::duration<double>;

/// A number of batches (an integer) or a fraction of an epoch (a floating-point number).
/// As in Lightning, `1` is one batch and `1.0` is all of them.
class BatchCount {
 public:
  // NOLINTBEGIN(google-explicit-constructor): `.limit_val_batches = 0.5` should just work.
  BatchCount(std::integral auto count) : value_(static_cast<double>(count)), is_fraction_(false) {}
  BatchCount(double fraction) : value_(fraction), is_fraction_(fraction <= 1) {}
  // NOLINTEND(google-explicit-constructor)

  double value() const { return value_; }
  bool is_fraction() const { return is_fraction_; }
  /// The batches that this comes to in an epoch of `total`. A count may exceed the total.
  int64_t of(int64_t total) const {
    return static_cast<int64_t>(is_fraction_ ? value_ * static_cast<double>(total) : value_);
  }

 private:
  double value_;
  bool is_fraction_;
};

namespace detail {

/// Thrown by a codec; the schema adds the option's name.
struct BadValue : InputError {
  BadValue(Location at, std::string text)
      : InputError((at.label.empty() ? "" : at.label + ": ") + "the value " + text),
        where(std::move(at)),
        problem(std::move(text)) {}
  Location where;
  std::string problem;
};

[[noreturn]] void refuse_value(const Node& node, std::string_view expected);

/// Refuses "7,16,3", which may also be meant as one number with separators.
void refuse_list_without_brackets(const Node& node);

/// Reads and writes one type of option. Each supported type specializes it.
template <class T>
struct Codec {
  static_assert(
      sizeof(T) == 0,
      "An option is a bool, a number, a string, a path, a Duration or a BatchCount, or an "
      "optional, vector, array or map of those. For an enum, use a string with one_of.");
  static std::string name();
  static T read(const Node& node);
  static Node write(const T& value);
};

template <>
struct Codec<bool> {
  static std::string name() { return "true or false"; }
  static bool read(const Node& node);
  static Node write(bool value) { return Node::scalar(value ? "true" : "false"); }
};

template <>
struct Codec<double> {
  static std::string name() { return "number"; }
  static double read(const Node& node);
  static Node write(double value);
};

template <>
struct Codec<std::string> {
  static std::string name() { return "text"; }
  static std::string read(const Node& node);
  static Node write(const std::string& value) { return Node::string(value); }
};

template <>
struct Codec<std::filesystem::path> {
  static std::string name() { return "path"; }
  static std::filesystem::path read(const Node& node);
  static Node write(const std::filesystem::path& value);
};

template <>
struct Codec<BatchCount> {
  static std::string name() { return "count or fraction"; }
  static BatchCount read(const Node& node);
  static Node write(BatchCount value);
};

template <>
struct Codec<Duration> {
  static std::string name() { return "duration"; }
  static Duration read(const Node& node);
  static Node write(Duration value);
};

template <std::integral T>
struct Codec<T> {
  static std::string name() { return "integer"; }
  static T read(const Node& node) {
    const auto value = node.as_integer();
    if (!value) refuse_value(node, "a whole number");
    if (!std::in_range<T>(*value)) {
      refuse_value(node, "from " + std::to_string(std::numeric_limits<T>::min()) + " to " +
                             std::to_string(std::numeric_limits<T>::max()));
    }
    return static_cast<T>(*value);
  }
  static Node write(T value) { return Node::scalar(std::to_string(value)); }
};

template <>
struct Codec<float> : Codec<double> {
  static float read(const Node& node) { return static_cast<float>(Codec<double>::read(node)); }
};

/// A part of the config that its owner reads later.
template <>
struct Codec<Node> {
  static std::string name() { return ""; }
  static Node read(const Node& node) { return node; }
  static Node write(const Node& node) { return node; }
};

template <class T>
struct Codec<std::optional<T>> {
  static std::string name() { return Codec<T>::name(); }
  static std::optional<T> read(const Node& node) {
    return node.is_null() ? std::nullopt : std::optional<T>(Codec<T>::read(node));
  }
  static Node write(const std::optional<T>& value) {
    return value ? Codec<T>::write(*value) : Node();
  }
};

template <class T>
struct Codec<std::vector<T>> {
  static std::string name() { return "list of " + Codec<T>::name(); }
  static std::vector<T> read(const Node& node) {
    if (node.is_map()) refuse_value(node, "a list, such as [a, b]");
    if constexpr (std::is_arithmetic_v<T>) refuse_list_without_brackets(node);
    if (!node.is_list()) return {Codec<T>::read(node)};
    std::vector<T> items;
    items.reserve(node.children.size());
    for (const Node& item : node.children) items.push_back(Codec<T>::read(item));
    return items;
  }
  static Node write(const std::vector<T>& items) {
    Node node = Node::list();
    for (const T& item : items) node.children.push_back(Codec<T>::write(item));
    return node;
  }
};

template <class Key, class T>
struct Codec<std::map<Key, T>> {
  static std::string name() { return "map of " + Codec<Key>::name() + " to " + Codec<T>::name(); }
  static std::map<Key, T> read(const Node& node) {
    if (!node.is_map()) refuse_value(node, "a " + name() + ", such as {0: 8, 4: 2}");
    std::map<Key, T> items;
    for (const Node& entry : node.children) {
      const Key key = Codec<Key>::read(Node::scalar(entry.key, entry.key_where));
      if (!items.emplace(key, Codec<T>::read(entry)).second)
        throw BadValue(entry.key_where, "has the key " + entry.key + " twice. Remove one.");
    }
    return items;
  }
  static Node write(const std::map<Key, T>& items) {
    Node node = Node::map();
    for (const auto& [key, item] : items)
      node.set(Codec<Key>::write(key).text, Codec<T>::write(item));
    return node;
  }
};

template <class T, size_t N>
struct Codec<std::array<T, N>> {
  static std::string name() {
    return "list of " + std::to_string(N) + " " + Codec<T>::name() + "s";
  }
  static std::array<T, N> read(const Node& node) {
    refuse_list_without_brackets(node);
    if (!node.is_list() || node.children.size() != N) refuse_value(node, "a " + name());
    std::array<T, N> items{};
    for (size_t i = 0; i < N; ++i) items[i] = Codec<T>::read(node.children[i]);
    return items;
  }
  static Node write(const std::array<T, N>& items) {
    return Codec<std::vector<T>>::write({items.begin(), items.end()});
  }
};

}  // namespace detail
}  // namespace fulmen
