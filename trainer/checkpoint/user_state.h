#pragma once

#include <fulmen/trainer/hooks/dispatcher.h>

namespace fulmen::detail {

/// The module, the data and the callbacks, as owners of parts of a checkpoint.
class UserState {
 public:
  UserState(Module& module, DataModule& data,
            const std::vector<std::shared_ptr<Callback>>& callbacks, Dispatcher& hooks)
      : module_(module), data_(data), callbacks_(callbacks), hooks_(hooks) {}

  Module& module() const { return module_; }
  DataModule& data() const { return data_; }

  State state_of(const Stateful& owner) const;
  void load(Stateful& owner, const State& state) const;
  /// Adds every owner's part.
  void save(State& checkpoint) const;
  /// Gives every owner its part, but for `restored`, which has it already and may be null.
  void restore(const State& checkpoint, bool resumes, const Stateful* restored) const;

  /// What the callbacks offer in place of the module's weights, in their order.
  std::vector<State> weights_to_save() const;
  /// The names of the parts that belong to the callbacks that save.
  std::vector<std::string> savers() const;

 private:
  std::vector<std::pair<std::string, Stateful*>> parts() const;

  Module& module_;
  DataModule& data_;
  const std::vector<std::shared_ptr<Callback>>& callbacks_;
  Dispatcher& hooks_;
};

/// Warns of each key that `left` has state under. `kind` is what such state belongs to.
void warn_of_unclaimed_state(const State& left, const std::string& kind);

}  // namespace fulmen::detail
