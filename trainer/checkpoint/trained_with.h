#pragma once

#include <fulmen/data/built_in_data.h>
#include <fulmen/trainer/settings.h>

// What a checkpoint was trained with: the options that its weights depend on, and its samples.
namespace fulmen::detail {

/// Adds the fixed options of the model or the data, if it has any. `section` is "model" or "data".
void save_fixed_options(State& checkpoint, const Stateful& owner, const std::string& section);

/// Throws OptionError if one of them is not the checkpoint's, of the kinds that are `checked`.
void check_fixed_options(const State& checkpoint, const Stateful& owner, const std::string& section,
                         const std::vector<FixedOption::Kind>& checked);

/// The state of a built-in data module. Where the checkpoint has no record of its samples, this has
/// what it tells of them instead. `settings` are the present run's.
State state_of_built_in_data(const State& checkpoint, const Settings& settings, bool is_ckpt_path);

}  // namespace fulmen::detail
