#pragma once

#include <fulmen/core/option_types.h>

#include <deque>
#include <functional>
#include <type_traits>

namespace fulmen {

class Schema;

namespace detail {

struct FieldSpec {
  enum class Use : uint8_t { active, without_effect, unsupported };
  struct Bound {
    std::string_view relation;
    double limit;
    std::function<bool(double value, double limit)> holds;
  };

  std::string name;
  std::string help;
  std::string type;
  std::function<void(const Node&)> read;
  std::function<Node()> write;
  Use use = Use::active;
  bool holds_null = false;
  bool holds_numbers = false;
  bool required = false;
  bool must_exist = false;
  bool allow_infinity = false;
  std::vector<Bound> bounds;
  std::vector<std::string> choices;
  std::vector<std::pair<std::string, std::string>> aliases;
};

template <class T>
inline constexpr bool kIsOptional = false;
template <class T>
inline constexpr bool kIsOptional<std::optional<T>> = true;

template <class T>
constexpr bool holds_numbers() {
  if constexpr (requires { typename T::value_type; }) {
    return std::is_floating_point_v<typename T::value_type>;
  } else {
    return std::is_floating_point_v<T>;
  }
}

/// Stores a map's values in the schema's fields. `path` names the map in messages.
void read_options(const Schema& schema, const Node& map, const std::string& path);
/// Every option that has an effect, with its present value.
Node write_options(const Schema& schema);
/// A few lines for each option: type, range, present value and meaning.
std::string options_help(const Schema& schema);
bool has_option(const Schema& schema, std::string_view name);
const std::deque<FieldSpec>& fields_of(const Schema& schema);

}  // namespace detail

/// Narrows what one option accepts. In a list or a map, limits apply to each value.
class Field {
 public:
  Field& min(double limit) { return bound({"at least", limit, std::greater_equal()}); }
  Field& max(double limit) { return bound({"at most", limit, std::less_equal()}); }
  Field& above(double limit) { return bound({"above", limit, std::greater()}); }
  Field& below(double limit) { return bound({"below", limit, std::less()}); }
  /// Accepted in any letter case, and stored as spelled here.
  Field& one_of(std::vector<std::string> choices);
  /// Reads `spelling` as `value`.
  Field& alias(std::string spelling, std::string value);
  Field& required() { return set(spec_->required); }
  /// The path names a file or folder that is there.
  Field& must_exist() { return set(spec_->must_exist); }
  Field& allow_infinity() { return set(spec_->allow_infinity); }

 private:
  friend class Schema;
  explicit Field(detail::FieldSpec& spec) : spec_(&spec) {}
  Field& bound(detail::FieldSpec::Bound added);
  Field& set(bool& flag);

  detail::FieldSpec* spec_;
};

/// Collects the options of one class. An options struct lists its members in
/// `void describe(Schema&)`; that drives parsing, checks, `--help` and the saved config.
class Schema {
 public:
  /// `target` is a bool, a number, a string, a path, a Duration or a BatchCount, or an optional,
  /// vector, array or map of those. Its present value is the default.
  template <class T>
  Field field(const std::string& name, T& target, const std::string& help) {
    return Field(fields_.emplace_back(detail::FieldSpec{
        .name = name,
        .help = help,
        .type = detail::Codec<T>::name(),
        .read = [&target](const detail::Node& node) { target = detail::Codec<T>::read(node); },
        .write = [&target] { return detail::Codec<T>::write(target); },
        .holds_null = detail::kIsOptional<T>,
        .holds_numbers = detail::holds_numbers<T>()}));
  }

  /// An option of Lightning or PyTorch that this class lacks: accepted at null and at `defaults`,
  /// and refused with `advice` at any other value.
  void unsupported(std::string name, std::vector<std::string> defaults, std::string advice);

  /// An option of Lightning or PyTorch that never changes a result: accepted at any value.
  void without_effect(std::string name);

 private:
  friend const std::deque<detail::FieldSpec>& detail::fields_of(const Schema& schema);
  std::deque<detail::FieldSpec> fields_;
};

namespace detail {

/// The schema holds references to the members of `options`, which must outlive it.
Schema schema_of(auto& options) {
  Schema schema;
  options.describe(schema);
  return schema;
}

}  // namespace detail

/// Applies the checks of `describe` to options that were set in C++. Throws InputError.
template <class Options>
Options checked(Options options, const std::string& class_name) {
  const Schema schema = detail::schema_of(options);
  detail::read_options(schema, detail::write_options(schema), class_name);
  return options;
}

}  // namespace fulmen
