#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/optim/optimizer.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <sstream>

namespace fulmen::detail {
namespace {

namespace stock = torch::optim;

// Calls `visit` with `object` as whichever of the types it is. Returns false if it is none.
template <class... Types>
bool visit_as(auto& object, const auto& visit) {
  const auto attempt = [&](auto* typed) {
    if (typed != nullptr) visit(*typed);
    return typed != nullptr;
  };
  return (attempt(dynamic_cast<Types*>(&object)) || ...);
}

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

// Calls `visit` with an empty state of the type that a stock optimizer keeps for each parameter.
bool visit_stock_state_type(stock::Optimizer& optimizer, const auto& visit) {
  return visit_as<stock::SGD>(optimizer, [&](auto&) { visit(stock::SGDParamState()); }) ||
         visit_as<stock::Adam>(optimizer, [&](auto&) { visit(stock::AdamParamState()); }) ||
         visit_as<stock::AdamW>(optimizer, [&](auto&) { visit(stock::AdamWParamState()); }) ||
         visit_as<stock::RMSprop>(optimizer, [&](auto&) { visit(stock::RMSpropParamState()); }) ||
         visit_as<stock::Adagrad>(optimizer, [&](auto&) { visit(stock::AdagradParamState()); });
}

void for_each_tensor(auto& state, const auto& visit) {
  if constexpr (requires { state.momentum_buffer(); }) {
    visit("momentum_buffer", state.momentum_buffer());
  }
  if constexpr (requires { state.exp_avg(); }) {
    visit("exp_avg", state.exp_avg());
    visit("exp_avg_sq", state.exp_avg_sq());
    visit("max_exp_avg_sq", state.max_exp_avg_sq());
  }
  if constexpr (requires { state.square_avg(); }) {
    visit("square_avg", state.square_avg());
    visit("grad_avg", state.grad_avg());
  }
  if constexpr (requires { state.sum(); }) visit("sum", state.sum());
}

template <class Stock>
State save_stock_state(Stock& own) {
  State state;
  if constexpr (requires { own.step(); }) state.set_integer("step", own.step());
  for_each_tensor(own, [&](const char* name, const at::Tensor& tensor) {
    if (tensor.defined()) state.set_tensor(name, tensor);
  });
  return state;
}

template <class Stock>
std::unique_ptr<Stock> load_stock_state(const State& state, const at::Tensor& parameter) {
  auto own = std::make_unique<Stock>();
  if constexpr (requires { own->step(); }) own->step(state.integer("step"));
  for_each_tensor(*own, [&](const char* name, at::Tensor& tensor) {
    // A changed option, such as amsgrad, may need a tensor that the saved run did not.
    tensor = at::zeros_like(parameter.detach());
    if (state.contains(name)) tensor.copy_(state.tensor(name));
  });
  return own;
}

at::Tensor to_archive(const stock::Optimizer& optimizer) {
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::ostringstream stream;
  archive.save_to(stream);
  std::string bytes = std::move(stream).str();
  return at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone();
}

}  // namespace

bool is_first_order(stock::Optimizer& optimizer) {
  // The exact class: a user's subclass may step in any way.
  const std::type_info& type = typeid(optimizer);
  return dynamic_cast<BuiltinOptimizer*>(&optimizer) != nullptr || type == typeid(stock::SGD) ||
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

bool set_momentum(stock::Optimizer& optimizer, size_t group, double momentum) {
  stock::OptimizerOptions& options = optimizer.param_groups().at(group).options();
  if (visit_as<GroupOptions>(options, [&](auto& own) { own.set_momentum(momentum); })) return true;
  double* target = nullptr;
  visit_stock_options(options, [&](auto& typed) { target = momentum_in(typed); });
  if (target != nullptr) *target = momentum;
  return target != nullptr;
}

State save_optimizer(stock::Optimizer& optimizer, const std::vector<NamedParameter>& parameters) {
  State state;
  state.set_text("class", class_name(typeid(optimizer)));
  const auto save_builtin = [&](const BuiltinOptimizer& builtin) {
    for (const auto& [name, tensor] : parameters) {
      state.set_part("state." + name, builtin.state_of(tensor));
    }
  };
  const auto save_stock = [&]<class Stock>(const Stock&) {
    for (const auto& [name, tensor] : parameters) {
      const auto found = optimizer.state().find(tensor.unsafeGetTensorImpl());
      if (found == optimizer.state().end()) continue;
      state.set_part("state." + name, save_stock_state(dynamic_cast<Stock&>(*found->second)));
    }
  };
  if (!visit_as<BuiltinOptimizer>(optimizer, save_builtin) &&
      !visit_stock_state_type(optimizer, save_stock)) {
    state.set_tensor("archive", to_archive(optimizer));
  }
  return state;
}

void load_optimizer(stock::Optimizer& optimizer, const std::vector<NamedParameter>& parameters,
                    const State& state) {
  if (const std::string name = class_name(typeid(optimizer)); name != state.text("class")) {
    warn(fmt::format("the checkpoint holds the state of {}, so {} starts afresh.",
                     state.text("class"), name));
    return;
  }
  const auto load_builtin = [&](BuiltinOptimizer& builtin) {
    for (const auto& [name, tensor] : parameters) {
      builtin.load_state_of(tensor, state.part("state." + name));
    }
  };
  const auto load_stock = [&]<class Stock>(const Stock&) {
    for (const auto& [name, tensor] : parameters) {
      const State own = state.part("state." + name);
      if (own.empty()) continue;
      optimizer.state()[tensor.unsafeGetTensorImpl()] = load_stock_state<Stock>(own, tensor);
    }
  };
  if (!visit_as<BuiltinOptimizer>(optimizer, load_builtin) &&
      !visit_stock_state_type(optimizer, load_stock)) {
    const at::Tensor& bytes = state.tensor("archive");
    torch::serialize::InputArchive archive;
    archive.load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
    optimizer.load(archive);
  }
}

}  // namespace fulmen::detail
