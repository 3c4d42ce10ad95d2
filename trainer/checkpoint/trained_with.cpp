#include <fmt/format.h>
#include <fulmen/core/text.h>
#include <fulmen/data/fingerprint.h>
#include <fulmen/trainer/checkpoint/trained_with.h>

namespace fulmen::detail {
namespace {

std::vector<FixedOption> fixed_options_of(const Stateful& owner) {
  const auto* fixed = dynamic_cast<const HasFixedOptions*>(&owner);
  return fixed != nullptr ? fixed->fixed_options() : std::vector<FixedOption>();
}

std::string key_of(const std::string& section, const FixedOption& option) {
  return fmt::format("fixed.{}.{}", section, option.name);
}

// Not the value itself, which may be a secret from the environment.
std::string stored_form(const FixedOption& option) {
  return fmt::format("{:016x}", fingerprint(option.value));
}

}  // namespace

void save_fixed_options(State& checkpoint, const Stateful& owner, const std::string& section) {
  for (const FixedOption& option : fixed_options_of(owner))
    checkpoint.set_text(key_of(section, option), stored_form(option));
}

void check_fixed_options(const State& checkpoint, const Stateful& owner, const std::string& section,
                         const std::vector<FixedOption::Kind>& checked) {
  for (const FixedOption& option : fixed_options_of(owner)) {
    const bool is_content = option.kind == FixedOption::Kind::content;
    // Earlier checkpoints have only this, in which null may stand for any value.
    const std::string setting = fmt::format("settings.{}.init_args.{}", section, option.name);
    const bool was_typed =
        !is_content && checkpoint.contains(setting) && checkpoint.text(setting) != "null";
    const std::string key = key_of(section, option);
    const bool differs = checkpoint.contains(key)
                             ? checkpoint.text(key) != stored_form(option)
                             : was_typed && checkpoint.text(setting) != option.value;
    if (!differs || std::ranges::count(checked, option.kind) == 0) continue;
    const std::string difference =
        is_content
            ? "does not hold what the checkpoint was trained with. Put that back"
            : fmt::format("is {}, but the checkpoint was trained with {}. Set it back",
                          option.value, was_typed ? checkpoint.text(setting) : "another value");
    throw OptionError(section + "." + option.name,
                      printable(fmt::format("{}, or {}.", difference, kOnlyWeightsAdvice)));
  }
}

State state_of_built_in_data(const State& checkpoint, const Settings& settings, bool is_ckpt_path) {
  State state = checkpoint.part("data");
  constexpr const char* kClass = "data.class_path";
  const State saved = checkpoint.part("settings");
  const bool has_record = state.contains("split.trained") || state.contains("text.passages");
  const bool has_other_class = saved.contains(kClass) && settings.contains(kClass) &&
                               saved.text(kClass) != settings.at(kClass);
  if (has_record || has_other_class) return state;
  State released = saved.part("data.init_args");
  released.set_integer("is_ckpt_path", is_ckpt_path ? 1 : 0);
  if (checkpoint.contains("progress.samples"))
    released.set_integer("samples", checkpoint.integer("progress.samples"));
  state.set_part(kReleasedKey, released);
  state.set_integer(kReleasedKey, 1);
  return state;
}

}  // namespace fulmen::detail
