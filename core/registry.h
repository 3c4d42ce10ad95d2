#pragma once

#include <fulmen/core/schema.h>

#include <map>
#include <memory>

namespace fulmen::detail {

/// The options of one object that is yet to be built.
template <class Base, class... Args>
struct Blueprint {
  Schema schema;
  /// Builds the object from the values that the schema has read.
  std::function<std::unique_ptr<Base>(Args...)> build;
};

/// The classes derived from `Base` that a config can name. Each is constructed from `Args`,
/// followed by its `Options` if it has that member type.
template <class Base, class... Args>
class Registry {
 public:
  using Plan = Blueprint<Base, Args...>;
  struct Entry {
    std::string summary;
    Plan (*blueprint)();
  };

  /// A later class of the same name replaces the earlier one.
  template <class T>
  void add(const std::string& name, std::string summary) {
    entries_[name] = {std::move(summary), &blueprint_of<T>};
  }

  const std::map<std::string, Entry>& entries() const { return entries_; }

 private:
  template <class T>
  static Plan blueprint_of() {
    Plan plan;
    if constexpr (requires { typename T::Options; }) {
      auto options = std::make_shared<typename T::Options>();
      options->describe(plan.schema);
      plan.build = [options](Args... args) { return std::make_unique<T>(args..., *options); };
    } else {
      plan.build = [](Args... args) { return std::make_unique<T>(args...); };
    }
    return plan;
  }

  std::map<std::string, Entry> entries_;
};

}  // namespace fulmen::detail
