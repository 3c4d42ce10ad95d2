#include <c10/core/GradMode.h>
#include <fulmen/backend/device/index_check.h>
#include <fulmen/models/exported/on_gpu.h>

#include <set>

namespace fulmen::detail {
namespace {

void check_range(c10::IValue& indices, int64_t count) {
  const at::Tensor given = indices.toTensor();
  if (given.is_floating_point() || count == 0) return;
  indices = checked_indices(given, count, {}, [count](double index) {
              TORCH_CHECK_INDEX(false, "index ", static_cast<int64_t>(index),
                                " is out of range for size ", count);
            }).to(given.scalar_type());
}

}  // namespace

void adapt_to_gpu(const c10::FunctionSchema& schema, torch::jit::Stack& operands) {
  static const std::set<std::string> kLosses = {
      "aten::cross_entropy_loss", "aten::nll_loss",         "aten::nll_loss_nd",
      "aten::nll_loss2d",         "aten::nll_loss_forward", "aten::nll_loss2d_forward"};
  static const std::set<std::string> kRecurrent = {"aten::gru", "aten::lstm", "aten::rnn_relu",
                                                   "aten::rnn_tanh"};
  const std::string& name = schema.name();
  const auto operand = [&](const char* argument) -> c10::IValue& {
    return operands[schema.argumentIndexWithName(argument).value()];
  };
  if (name == "aten::embedding") {
    check_range(operand("indices"), operand("weight").toTensor().size(0));
  } else if (name == "aten::gather" || name == "aten::index_select") {
    const at::Tensor& values = operand("self").toTensor();
    if (values.dim() > 0) check_range(operand("index"), values.size(operand("dim").toInt()));
  } else if (name == "aten::one_hot" && operand("num_classes").toInt() > 0) {
    check_range(operand("self"), operand("num_classes").toInt());
  } else if (kLosses.contains(name)) {
    const at::Tensor& scores = operand("self").toTensor();
    operand("target") =
        checked_targets(operand("target").toTensor(), scores.size(scores.dim() > 1 ? 1 : 0),
                        operand("ignore_index").toInt());
  } else if (kRecurrent.contains(name) && !operand("train").toBool() &&
             c10::GradMode::is_enabled()) {
    operand("train") = true;
    operand("dropout") = 0.0;
  }
}

}  // namespace fulmen::detail
