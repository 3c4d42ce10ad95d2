#include <ATen/ScalarOps.h>
#include <fulmen/models/exported/operators.h>

#include <set>

namespace fulmen::detail {

std::optional<c10::OperatorHandle> tensor_operator_named(const std::string& target) {
  constexpr std::string_view kPrefix = "torch.ops.aten.";
  // These read files, print, start a backward pass, or point a tensor at other memory.
  static const std::set<std::string> kRefused = {
      "from_file", "save", "_print",   "warn",           "_backward",          "backward",
      "set_",      "set",  "set_data", "_reshape_alias", "_reshape_alias_copy"};
  const size_t dot = target.rfind('.');
  if (!target.starts_with(kPrefix) || dot < kPrefix.size()) return std::nullopt;
  const std::string name = target.substr(kPrefix.size(), dot - kPrefix.size());
  const std::string overload = target.substr(dot + 1);
  if (kRefused.contains(name) || name.starts_with("_test_")) return std::nullopt;
  return c10::Dispatcher::singleton().findSchema(
      {"aten::" + name, overload == "default" ? "" : overload});
}

std::optional<size_t> argument_named(const GraphNode& node, const std::string& name) {
  if (!node.op) return std::nullopt;
  const std::vector<c10::Argument>& arguments = node.op->schema().arguments();
  const auto found = std::ranges::find(arguments, name, &c10::Argument::name);
  return found != arguments.end() ? std::optional<size_t>(found - arguments.begin()) : std::nullopt;
}

void BakedMode::add(const GraphNode& node) {
  const auto operand = [&](std::initializer_list<const char*> names) -> const Operand* {
    for (const char* name : names) {
      if (const auto place = argument_named(node, name)) return &node.operands[*place];
    }
    return nullptr;
  };
  const Operand* rate = operand({"p", "dropout", "dropout_p"});
  const Operand* statistics = operand({"running_mean"});
  if (rate != nullptr && rate->constant.isDouble() && rate->constant.toDouble() == 0) return;
  if (statistics != nullptr && statistics->kind == Operand::Kind::constant) return;
  if (const Operand* flag = operand({"train", "training"}); flag && flag->constant.isBool()) {
    (flag->constant.toBool() ? training : evaluation) = true;
  } else if (node.op && node.op->hasTag(at::Tag::nondeterministic_seeded)) {
    // Drop-path is spelled with `bernoulli_`. Noise from `randn` is drawn in either mode.
    training = training || rate != nullptr;
  }
}

at::Tensor wrapped_number(const c10::IValue& number) {
  return at::native::wrapped_scalar_tensor(number.toScalar());
}

}  // namespace fulmen::detail
