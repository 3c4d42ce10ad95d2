#pragma once

#include <fulmen/core/state.h>

#include <functional>

namespace fulmen::detail {

/// What it takes to turn `base` into `other`, apart from the entries that `stays`: entries for a
/// checkpoint to keep under `name`.
State difference(const State& base, const State& other, const std::string& name,
                 const std::function<bool(const std::string&)>& stays = {});
/// The checkpoint with the difference of that name applied, if it has one.
State with_difference(State checkpoint, const std::string& name);

}  // namespace fulmen::detail
