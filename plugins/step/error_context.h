#pragma once

#include <c10/util/ScopeExit.h>
#include <fulmen/core/text.h>
#include <fulmen/distributed/group.h>

namespace fulmen::detail {

/// Knows whose code is running, so that an error or a stalled rank can be put down to it.
class ErrorContext {
 public:
  struct Function {
    // NOLINTNEXTLINE(google-explicit-constructor): most are only a name.
    Function(const std::convertible_to<std::string_view> auto& text, bool is_step = false)
        : name(text), takes_batch(is_step) {}
    std::string_view name;
    /// It is one of the module's steps, so a failure may be the data's.
    bool takes_batch;
  };

 private:
  struct Frame {
    const std::type_info* owner = nullptr;
    Function function = "";
  };

  [[nodiscard]] auto enter(Frame frame) {
    group_->note_activity(frame.owner, frame.function.name);
    return c10::make_scope_exit(
        [this, outer = std::exchange(frame_, frame), failures = std::uncaught_exceptions()] {
          if (std::uncaught_exceptions() == failures) frame_ = outer;
          group_->note_activity(outer.owner, outer.function.name);
        });
  }

 public:
  explicit ErrorContext(Group& group) : group_(&group) {}

  /// Runs `owner`'s function of this name. If it throws, the context stays as it was then.
  decltype(auto) run(const auto& owner, Function function, const auto& code) {
    const auto leave = enter({&typeid(owner), function});
    return code();
  }
  /// The same for a stage of the step that no one class owns.
  void run_stage(std::string_view name, const auto& code) {
    const auto leave = enter({nullptr, name});
    code();
  }

  /// Null outside user code, and in a stage.
  const std::type_info* owner() const { return frame_.owner; }
  std::string_view function() const { return frame_.function.name; }
  bool is_in_step() const { return frame_.function.takes_batch; }
  std::string text() const {
    if (owner() != nullptr) return class_name(*owner()) + "::" + std::string(function());
    return function().empty() ? "a schedule, a logger or another thread" : std::string(function());
  }

 private:
  Group* group_;
  Frame frame_;
};

}  // namespace fulmen::detail
