#include <fulmen/callbacks/recompute.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/console.h>
#include <fulmen/core/name_patterns.h>
#include <fulmen/trainer/module.h>

namespace fulmen {

void RecomputeOptions::describe(Schema& schema) {
  schema.field("modules", modules, "Patterns of the modules' names, such as 'model.layers.*'")
      .required();
}

Recompute::Recompute(const Options& options) : options_(checked(options, "Recompute")) {}

void Recompute::setup(Context& context, Stage /*stage*/) {
  modules_.clear();
  is_checked_ = false;
  detail::NamePatterns patterns(options_.modules);
  for (const auto& item : context.module().named_modules("", /*include_self=*/false)) {
    if (patterns.matches(item.key())) modules_[item.value().get()] = false;
  }
  patterns.refuse_unmatched("Recompute.modules", "no module of the model");
}

void Recompute::enter_forward(ForwardScope& scope) {
  if (detail::recomputed_modules() != nullptr && detail::recomputed_modules() != &modules_)
    throw InputError("there are two Recompute callbacks. List all the patterns in one.");
  scope.enter<detail::Assignment<detail::RecomputedModules*>>(detail::recomputed_modules(),
                                                              &modules_);
}

void Recompute::on_before_backward(Context& /*context*/, const Loss& /*loss*/) {
  if (std::exchange(is_checked_, true) || modules_.empty()) return;
  detail::warn_if_unused(
      std::ranges::none_of(modules_, [](const auto& entry) { return entry.second; }), "Recompute",
      "since the model calls none of those modules through fulmen::recompute_if_named");
}

}  // namespace fulmen
