#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/model_summary.h>
#include <fulmen/trainer/module.h>

#include <unordered_set>

namespace fulmen {
namespace {

struct Size {
  int64_t values = 0;
  int64_t trainable = 0;
  size_t bytes = 0;
};

Size size_of(const torch::nn::Module& module) {
  Size size;
  std::unordered_set<const void*> seen;
  for (const at::Tensor& parameter : module.parameters()) {
    if (!seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
    size.values += parameter.numel();
    size.trainable += parameter.requires_grad() ? parameter.numel() : 0;
    size.bytes += parameter.nbytes();
  }
  return size;
}

std::string with_commas(int64_t number) {
  std::string text = std::to_string(number);
  for (auto at = std::ssize(text) - 3; at > 0; at -= 3) text.insert(at, ",");
  return text;
}

void add_rows(const torch::nn::Module& parent, const std::string& prefix, int64_t depth_left,
              std::vector<std::vector<std::string>>& rows) {
  if (depth_left == 0) return;
  for (const auto& child : parent.named_children()) {
    const torch::nn::Module& module = *child.value();
    std::string type = detail::class_name(typeid(module));
    if (type.ends_with("Impl")) type.resize(type.size() - 4);
    rows.push_back({prefix + child.key(), type, with_commas(size_of(module).values),
                    module.is_training() ? "train" : "eval"});
    add_rows(module, prefix + child.key() + ".", depth_left - 1, rows);
  }
}

}  // namespace

void ModelSummaryOptions::describe(Schema& schema) {
  schema.field("max_depth", max_depth, "Levels of submodules to list; -1 for all, 0 for no summary")
      .min(-1);
}

ModelSummary::ModelSummary(const Options& options) : options_(checked(options, "ModelSummary")) {}

void ModelSummary::on_fit_start(Context& context) {
  if (options_.max_depth == 0) return;
  const Module& module = context.module();
  std::vector<std::vector<std::string>> rows = {{"Name", "Type", "Parameters", "Mode"}};
  add_rows(module, "", options_.max_depth, rows);
  if (rows.size() > 1) note(detail::table(rows));
  const Size size = size_of(module);
  note(fmt::format("{}: {} parameters, {} trainable, {:.1f} MB", detail::class_name(typeid(module)),
                   with_commas(size.values), with_commas(size.trainable),
                   static_cast<double>(size.bytes) / 1e6));
}

}  // namespace fulmen
