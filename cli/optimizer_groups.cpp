#include <fmt/format.h>
#include <fulmen/cli/optimizer_groups.h>
#include <fulmen/core/name_patterns.h>
#include <fulmen/core/text.h>

#include <unordered_set>

namespace fulmen::detail {
namespace {

std::vector<ParameterGroup> parameters_of_groups(const std::vector<GroupChoice>& choices,
                                                 const Module& module) {
  std::vector<NamePatterns> patterns;
  patterns.reserve(choices.size());
  for (const GroupChoice& choice : choices)
    patterns.emplace_back(choice.patterns.value_or(std::vector<std::string>()));
  const size_t rest = std::ranges::find_if(choices, &GroupChoice::has_the_rest) - choices.begin();
  std::vector<ParameterGroup> groups(choices.size());
  std::unordered_set<const void*> placed;
  for (const auto& item : module.named_parameters()) {
    size_t place = rest;
    for (size_t other = choices.size(); other-- > 0;) {
      if (patterns[other].matches(item.key())) place = other;
    }
    // A tied weight goes by its first name.
    if (!placed.insert(item.value().unsafeGetTensorImpl()).second) continue;
    if (place < groups.size()) {
      groups[place].parameters.push_back(item.value());
    } else if (item.value().requires_grad()) {
      throw OptionError("optimizer.groups",
                        printable(fmt::format("has no group for '{}'. Add one without 'parameters' "
                                              "for all the rest, or list it in a Freeze callback.",
                                              item.key())));
    }
  }
  for (const NamePatterns& own : patterns) own.refuse_unmatched("optimizer.groups", "no parameter");
  return groups;
}

// Refuses an optimizer option from the command line that every parameter group overrides.
void refuse_overridden(const OptimizerChoice& optimizer, const std::vector<GroupChoice>& choices,
                       const std::vector<ParameterGroup>& groups) {
  const Node* arguments = optimizer.source.find("init_args");
  if (arguments == nullptr) return;
  for (const Node& option : arguments->children) {
    const auto in_config = [&](const GroupChoice& choice) {
      return choice.written.find(option.key) != nullptr;
    };
    const auto in_module = [&](const ParameterGroup& group) {
      return option.key == "lr" ? group.lr.has_value()
                                : option.key == "weight_decay" && group.weight_decay.has_value();
    };
    if (!option.where.is_command_line() || groups.empty() ||
        !(choices.empty() ? std::ranges::all_of(groups, in_module)
                          : std::ranges::all_of(choices, in_config)))
      continue;
    option.where.fail(fmt::format(
        "option 'optimizer.{}' would have no effect, since each parameter group has its own. Set "
        "it for a group in optimizer.groups.",
        option.key));
  }
}

}  // namespace

void use_optimizer(RunOptions& options, const OptimizerChoice& optimizer,
                   const std::vector<GroupChoice>& groups) {
  if (!groups.empty()) {
    options.parameter_groups = [groups](const Module& module) {
      return parameters_of_groups(groups, module);
    };
  }
  options.optimizer = [optimizer, groups](const std::vector<ParameterGroup>& parameters) {
    refuse_overridden(optimizer, groups, parameters);
    auto built = optimizer.build(parameters);
    if (!groups.empty() && built->param_groups().size() != groups.size()) {
      throw OptionError(
          "optimizer.groups",
          "needs an optimizer that keeps its groups as they are given. Leave it out.");
    }
    for (size_t place = 0; place < groups.size(); ++place) {
      const auto alone = groups[place].options.build({parameters[place]});
      built->param_groups()[place].set_options(alone->param_groups().at(0).options().clone());
    }
    return built;
  };
}

}  // namespace fulmen::detail
