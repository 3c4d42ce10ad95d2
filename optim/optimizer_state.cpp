#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/optim/archive_state.h>
#include <fulmen/optim/custom_optimizer.h>
#include <fulmen/optim/optimizer_state.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <unordered_map>

namespace fulmen::detail {
namespace {

namespace stock = torch::optim;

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
  if constexpr (requires { state.H_diag(); }) {
    visit("d", state.d());
    visit("H_diag", state.H_diag());
    visit("prev_flat_grad", state.prev_flat_grad());
  }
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

State state_of(stock::Optimizer& optimizer, const at::Tensor& parameter) {
  if (const auto* own = dynamic_cast<PerParameterState*>(&optimizer))
    return own->state_of(parameter);
  State state;
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  if (found == optimizer.state().end()) return state;
  visit_stock_state_type(optimizer, [&]<class Stock>(const Stock&) {
    state = save_stock_state(dynamic_cast<Stock&>(*found->second));
  });
  return state;
}

void load_state_of(stock::Optimizer& optimizer, const at::Tensor& parameter, const State& state) {
  if (auto* own = dynamic_cast<PerParameterState*>(&optimizer)) {
    own->load_state_of(parameter, state);
  } else if (!state.empty()) {
    visit_stock_state_type(optimizer, [&]<class Stock>(const Stock&) {
      optimizer.state()[parameter.unsafeGetTensorImpl()] =
          load_stock_state<Stock>(state, parameter);
    });
  }
}

// LibTorch's own `save` throws on an LBFGS that has history. All of the state hangs on the first
// parameter; its list `al` is only scratch space.
void* lbfgs_key(stock::Optimizer& optimizer) {
  return optimizer.param_groups().front().params().front().unsafeGetTensorImpl();
}

void for_each_history(stock::LBFGSParamState& own, const auto& visit) {
  visit("old_dirs.", own.old_dirs());
  visit("old_stps.", own.old_stps());
  visit("ro.", own.ro());
}

State save_lbfgs(stock::Optimizer& optimizer) {
  State state;
  const auto found = optimizer.state().find(lbfgs_key(optimizer));
  if (found == optimizer.state().end()) return state;
  auto& own = dynamic_cast<stock::LBFGSParamState&>(*found->second);
  state = save_stock_state(own);
  state.set_integer("func_evals", own.func_evals());
  state.set_integer("n_iter", own.n_iter());
  state.set_number("t", own.t());
  state.set_number("prev_loss", own.prev_loss());
  for_each_history(own, [&](const std::string& prefix, const std::deque<at::Tensor>& history) {
    for (size_t index = 0; index < history.size(); ++index)
      state.set_tensor(prefix + std::to_string(index), history[index]);
  });
  return state;
}

void load_lbfgs(stock::Optimizer& optimizer, const State& state) {
  if (state.empty()) return;
  const auto options = optimizer.param_groups().front().params().front().options();
  auto own = std::make_unique<stock::LBFGSParamState>();
  own->func_evals(state.integer("func_evals")).n_iter(state.integer("n_iter"));
  own->t(state.number("t")).prev_loss(state.number("prev_loss"));
  for_each_tensor(*own, [&](const char* name, at::Tensor& tensor) {
    if (state.contains(name)) tensor = state.tensor(name).to(options);
  });
  const auto limit =
      dynamic_cast<stock::LBFGSOptions&>(optimizer.param_groups().front().options()).history_size();
  for_each_history(*own, [&](const std::string& prefix, std::deque<at::Tensor>& history) {
    for (size_t index = 0; state.contains(prefix + std::to_string(index)); ++index) {
      history.push_back(state.tensor(prefix + std::to_string(index)).to(options));
      if (std::ssize(history) > limit) history.pop_front();
    }
  });
  optimizer.state()[lbfgs_key(optimizer)] = std::move(own);
}

// Each group's parameters by name, in order.
State layout_of(stock::Optimizer& optimizer, const std::vector<NamedParameter>& parameters) {
  std::unordered_map<const void*, std::string> names;
  for (const auto& [name, tensor] : parameters) names[tensor.unsafeGetTensorImpl()] = name;
  State layout;
  for (size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    size_t place = 0;
    for (const at::Tensor& tensor : optimizer.param_groups()[group].params())
      layout.set_text(fmt::format("{}.{}", group, place++), names[tensor.unsafeGetTensorImpl()]);
  }
  return layout;
}

// An optimizer that saves itself goes by position, so its parameters move to where they were.
bool restore_layout(stock::Optimizer& optimizer, const std::vector<NamedParameter>& parameters,
                    const State& saved) {
  const State present = layout_of(optimizer, parameters);
  if (saved.texts().size() != present.texts().size()) return false;
  std::vector<std::vector<at::Tensor>> groups;
  for (auto& group : optimizer.param_groups()) {
    const auto key = [&](size_t place) { return fmt::format("{}.{}", groups.size(), place); };
    std::map<std::string, at::Tensor> by_name;
    for (size_t place = 0; place < group.params().size(); ++place)
      by_name[present.text(key(place))] = group.params()[place];
    std::vector<at::Tensor> ordered;
    for (size_t place = 0; place < by_name.size(); ++place) {
      if (!saved.contains(key(place)) || !by_name.contains(saved.text(key(place)))) return false;
      ordered.push_back(by_name.at(saved.text(key(place))));
    }
    groups.push_back(std::move(ordered));
  }
  for (size_t group = 0; group < groups.size(); ++group)
    optimizer.param_groups()[group].params() = groups[group];
  return true;
}

// A user's subclass of a stock optimizer may keep more than the stock state.
bool saves_itself(stock::Optimizer& optimizer) { return !is_first_order(optimizer); }

std::string state_key_of(stock::Optimizer& optimizer) {
  const auto* stateful = dynamic_cast<const Stateful*>(&optimizer);
  return stateful != nullptr ? stateful->state_key() : class_name(typeid(optimizer));
}

// The archive holds options too. One that the optimizer is now built with another value of takes
// that value; any other goes on from where the optimizer had moved it.
State with_changed_options(State archive, const State& first_options, const State& options) {
  for (const auto& [name, value] : options.tensors()) {
    if (first_options.tensors().contains(name) && !first_options.tensor(name).equal(value))
      archive.set_tensor(name, value);
  }
  for (const auto& [name, text] : options.texts()) {
    if (!first_options.texts().contains(name) || first_options.text(name) != text)
      archive.set_text(name, text);
  }
  return archive;
}

void load_own_state(stock::Optimizer& optimizer, const std::vector<NamedParameter>& parameters,
                    const State& state, const State& options) {
  const std::string name = class_name(typeid(optimizer));
  if (!restore_layout(optimizer, parameters, state.part("layout"))) {
    warn(fmt::format("{} now has other parameters than in the checkpoint, so it starts afresh.",
                     name));
  } else if (auto* stateful = dynamic_cast<Stateful*>(&optimizer)) {
    stateful->load_state_dict(state.part("own"));
  } else if (is_lbfgs(optimizer)) {
    load_lbfgs(optimizer, state.part("own"));
  } else if (const State archive = state.part("archive"); !archive.empty()) {
    load_archived_state(optimizer,
                        with_changed_options(archive, state.part("first_options"), options));
  } else if (state.contains("unsaved_entries")) {
    throw InputError(fmt::format(
        "{} had state for {} parameter(s), but has no save() or state_dict(), so it cannot go on "
        "from there. Derive it from PerParameterState or Stateful; or pass the checkpoint as "
        "weights_path, to start it afresh.",
        name, state.integer("unsaved_entries")));
  } else {
    warn(fmt::format("{} has no save() or state_dict(), so any state of its own starts afresh.",
                     name));
  }
}

}  // namespace

State archived_options(stock::Optimizer& optimizer) {
  State options;
  if (!saves_itself(optimizer) || is_lbfgs(optimizer) ||
      dynamic_cast<Stateful*>(&optimizer) != nullptr)
    return options;
  const State archive = archived_state(optimizer);
  const auto is_option = [](const std::string& name) {
    return name.find(".options.") != std::string::npos;
  };
  for (const auto& [name, value] : archive.tensors()) {
    if (is_option(name)) options.set_tensor(name, value);
  }
  for (const auto& [name, text] : archive.texts()) {
    if (is_option(name)) options.set_text(name, text);
  }
  return options;
}

State save_optimizer(stock::Optimizer& optimizer, const std::vector<NamedParameter>& parameters,
                     const State& first_options, const StateShards& shards) {
  State state;
  state.set_text("class", state_key_of(optimizer));
  if (!saves_itself(optimizer)) {
    for (const auto& [name, tensor] : parameters)
      state.set_part("state." + name, shards.gather(tensor, state_of(optimizer, tensor)));
    return state;
  }
  state.set_part("layout", layout_of(optimizer, parameters));
  if (const auto* stateful = dynamic_cast<const Stateful*>(&optimizer)) {
    state.set_part("own", stateful->state_dict());
  } else if (is_lbfgs(optimizer)) {
    state.set_part("own", save_lbfgs(optimizer));
  } else {
    state.set_part("archive", archived_state(optimizer));
    state.set_part("first_options", first_options);
    if (state.part("archive").empty() && !optimizer.state().empty())
      state.set_integer("unsaved_entries", std::ssize(optimizer.state()));
  }
  return state;
}

void load_optimizer(stock::Optimizer& optimizer, const std::vector<NamedParameter>& parameters,
                    const State& state, const State& first_options, const StateShards& shards) {
  if (const std::string name = state_key_of(optimizer); name != state.text("class")) {
    warn(fmt::format("the checkpoint holds the state of {}, so {} starts afresh.",
                     state.text("class"), name));
    return;
  }
  if (saves_itself(optimizer)) {
    load_own_state(optimizer, parameters, state, first_options);
    return;
  }
  for (const auto& [name, tensor] : parameters)
    load_state_of(optimizer, tensor, shards.scatter(tensor, state.part("state." + name)));
}

}  // namespace fulmen::detail
