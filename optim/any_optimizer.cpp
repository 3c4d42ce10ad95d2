#include <fulmen/core/error.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/optim/custom_optimizer.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

namespace fulmen::detail {
namespace {

namespace stock = torch::optim;

bool visit_stock_options(stock::OptimizerOptions& options, const auto& visit) {
  return visit_as<stock::SGDOptions, stock::AdamOptions, stock::AdamWOptions, stock::RMSpropOptions,
                  stock::AdagradOptions>(options, visit);
}

double* momentum_in(auto& options) {
  if constexpr (requires { options.betas(); }) {
    return &std::get<0>(options.betas());
  } else if constexpr (requires { options.momentum(); }) {
    return &options.momentum();
  } else {
    return nullptr;
  }
}

}  // namespace

bool is_first_order(stock::Optimizer& optimizer) {
  // The exact class: a user's subclass may step in any way.
  const std::type_info& type = typeid(optimizer);
  return dynamic_cast<PerParameterState*>(&optimizer) != nullptr || type == typeid(stock::SGD) ||
         type == typeid(stock::Adam) || type == typeid(stock::AdamW) ||
         type == typeid(stock::RMSprop) || type == typeid(stock::Adagrad);
}

bool is_lbfgs(stock::Optimizer& optimizer) {
  return dynamic_cast<stock::LBFGS*>(&optimizer) != nullptr;
}

std::vector<GroupSettings> group_settings(stock::Optimizer& optimizer) {
  std::vector<GroupSettings> all;
  for (auto& group : optimizer.param_groups()) {
    GroupSettings& settings = all.emplace_back();
    if (const auto* own = dynamic_cast<const GroupOptions*>(&group.options())) {
      settings = own->settings();
      continue;
    }
    try {
      settings.lr = group.options().get_lr();
    } catch (const c10::Error&) {
      // Overriding get_lr is optional for a user's optimizer.
      settings.lr = std::numeric_limits<double>::quiet_NaN();
    }
    visit_stock_options(group.options(), [&](auto& options) {
      settings.weight_decay = options.weight_decay();
      if (const double* momentum = momentum_in(options)) settings.momentum = *momentum;
    });
  }
  return all;
}

void set_momentum(stock::Optimizer& optimizer, size_t group, double momentum) {
  stock::OptimizerOptions& options = optimizer.param_groups().at(group).options();
  if (visit_as<GroupOptions>(options, [&](auto& own) { own.set_momentum(momentum); })) return;
  double* target = nullptr;
  visit_stock_options(options, [&](auto& typed) { target = momentum_in(typed); });
  if (target == nullptr) refuse_momentum();
  *target = momentum;
}

void refuse_momentum() {
  throw OptionError("lr_scheduler.cycle_momentum",
                    "needs a momentum, which this optimizer lacks. Set it to false.");
}

}  // namespace fulmen::detail
