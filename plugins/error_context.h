#pragma once

#include <c10/util/ScopeExit.h>
#include <fulmen/core/text.h>
#include <fulmen/distributed/group.h>

namespace fulmen::detail {

/// Knows whose code is running, so that an error or a stalled rank can be put down to it.
class ErrorContext {
 public:
  explicit ErrorContext(Group& group) : group_(&group) {}

  /// Runs `owner`'s function of this name. If it throws, the context stays as it was then.
  decltype(auto) run(const auto& owner, std::string_view function, const auto& code) {
    const auto leave =
        c10::make_scope_exit([this, outer = std::exchange(frame_, {&typeid(owner), function}),
                              failures = std::uncaught_exceptions()] {
          if (std::uncaught_exceptions() == failures) frame_ = outer;
          group_->note_activity(outer.owner, outer.function);
        });
    group_->note_activity(&typeid(owner), function);
    return code();
  }

  /// Null outside user code.
  const std::type_info* owner() const { return frame_.owner; }
  std::string_view function() const { return frame_.function; }
  std::string text() const {
    return owner() != nullptr ? class_name(*owner()) + "::" + std::string(function())
                              : "a schedule, a logger or another thread";
  }

 private:
  struct Frame {
    const std::type_info* owner = nullptr;
    std::string_view function;
  };

  Group* group_;
  Frame frame_;
};

}  // namespace fulmen::detail
