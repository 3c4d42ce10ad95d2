#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/checkpoint/user_state.h>

namespace fulmen::detail {
namespace {

// Callbacks of one class are numbered in the order of the list, which may have changed since. Those
// whose state has an "identity" find their own by that; the others take the rest in order.
void match_by_identity(std::vector<std::pair<std::string, Stateful*>>& parts, const State& saved) {
  std::map<std::string, std::vector<size_t>> by_class;
  for (size_t index = 0; index < parts.size(); ++index) {
    const std::string& key = parts[index].first;
    if (key.starts_with("callbacks.")) by_class[key.substr(0, key.rfind('.') + 1)].push_back(index);
  }
  for (auto& [start, members] : by_class) {
    std::vector<std::string> keys;
    while (saved.contains(fmt::format("{}{}.identity", start, keys.size())))
      keys.push_back(start + std::to_string(keys.size()));
    if (keys.empty()) continue;
    const size_t saved_count = keys.size();
    std::erase_if(members, [&](size_t index) {
      const State own = parts[index].second->state_dict();
      const auto key = std::ranges::find_if(keys, [&](const std::string& candidate) {
        return own.contains("identity") &&
               saved.text(candidate + ".identity") == own.text("identity");
      });
      if (key == keys.end()) return false;
      parts[index].first = *key;
      keys.erase(key);
      return true;
    });
    for (size_t place = 0; place < members.size(); ++place) {
      parts[members[place]].first =
          place < keys.size() ? keys[place] : start + std::to_string(saved_count + place);
    }
  }
}

}  // namespace

std::vector<std::pair<std::string, Stateful*>> UserState::parts() const {
  std::vector<std::pair<std::string, Stateful*>> all = {{"module", &module_}, {"data", &data_}};
  std::map<std::string, int> seen;
  for (const auto& callback : callbacks_) {
    const std::string name = callback->state_key();
    all.emplace_back(fmt::format("callbacks.{}.{}", name, seen[name]++), callback.get());
  }
  return all;
}

State UserState::state_of(const Stateful& owner) const {
  State own;
  hooks_.invoke(owner, "state_dict", [&] { own = owner.state_dict(); });
  return own;
}

void UserState::load(Stateful& owner, const State& state) const {
  hooks_.invoke(owner, "load_state_dict", [&] { owner.load_state_dict(state); });
}

void UserState::save(State& checkpoint) const {
  for (const auto& [name, owner] : parts()) checkpoint.set_part(name, state_of(*owner));
}

void UserState::restore(const State& checkpoint, bool resumes, const Stateful* restored) const {
  State left = checkpoint;
  auto owners = parts();
  match_by_identity(owners, checkpoint);
  for (const auto& [name, pointer] : owners) {
    Stateful& owner = *pointer;
    const State own = checkpoint.part(name);
    left.erase_part(name);
    if (own.empty() || &owner == restored) continue;
    if (resumes && !overrides(owner, Stateful(), &Stateful::load_state_dict)) {
      throw InputError(fmt::format(
          "the checkpoint holds '{}', but {} has no load_state_dict to take it. Override that, or "
          "take only the weights with weights_path.",
          name, class_name(typeid(owner))));
    }
    load(owner, own);
  }
  // An evaluation has no need of the callbacks that trained.
  if (resumes) warn_of_unclaimed_state(left.part("callbacks"), "callback");
}

std::vector<State> UserState::weights_to_save() const {
  std::vector<State> offered;
  for (const auto& callback : callbacks_)
    hooks_.invoke(*callback, "weights_to_save",
                  [&] { offered.push_back(callback->weights_to_save()); });
  return offered;
}

std::vector<std::string> UserState::savers() const {
  std::vector<std::string> names;
  for (const auto& [name, owner] : parts()) {
    const auto* callback = dynamic_cast<const Callback*>(owner);
    if (callback != nullptr && callback->role() == Callback::Role::checkpoint)
      names.push_back(name);
  }
  return names;
}

void warn_of_unclaimed_state(const State& left, const std::string& kind) {
  std::set<std::string> keys;
  const auto add_keys = [&](const auto& entries) {
    for (const auto& [name, value] : entries) keys.insert(name.substr(0, name.find('.')));
  };
  add_keys(left.tensors());
  add_keys(left.texts());
  for (const std::string& key : keys) {
    warn(printable(fmt::format(
        "the checkpoint holds the state of a {} '{}', which this run does not have. If you have "
        "renamed the class, override its state_key to return the old name.",
        kind, key)));
  }
}

}  // namespace fulmen::detail
