#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <vector>

namespace fulmen {

/// The guards that live while a forward pass runs, such as an AutocastGuard. They end in the
/// reverse of the order in which they were entered.
class [[nodiscard]] ForwardScope {
 public:
  explicit ForwardScope(c10::Device device) : device_(device) {}
  ForwardScope(ForwardScope&&) noexcept = default;
  ForwardScope& operator=(ForwardScope&&) = delete;
  ~ForwardScope() {
    while (!guards_.empty()) guards_.pop_back();
  }

  c10::Device device() const { return device_; }

  /// Constructs a `Guard` from the arguments, and keeps it until the forward pass ends.
  template <class Guard, class... Arguments>
  void enter(Arguments&&... arguments) {
    guards_.push_back(std::make_shared<Guard>(std::forward<Arguments>(arguments)...));
  }

 private:
  c10::Device device_;
  std::vector<std::shared_ptr<void>> guards_;
};

}  // namespace fulmen
