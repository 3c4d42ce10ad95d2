#include <ATen/TensorOperators.h>
#include <fulmen/backend/device/backlog.h>
#include <fulmen/core/text.h>
#include <fulmen/metrics/metric_names.h>
#include <fulmen/trainer/metric_set.h>

namespace fulmen {

void MetricSetOptions::describe(Schema& schema) {
  schema.field("metrics", metrics,
               "Scores to log as val_NAME and test_NAME, such as [auroc, f1, confusion_matrix]");
  schema.field("train_metrics", train_metrics, "The same, over each epoch of training");
}

MetricSet::MetricSet(const MetricSetOptions& options) : options_(options) {
  configure_for_data({});
}

void MetricSet::configure_for_data(const DataInfo& info) {
  const auto named = [&](const std::vector<std::string>& names, const char* option) {
    Named all;
    for (const std::string& name : names) {
      all.push_back(
          {detail::lowercase(name),
           detail::metric_named(name, option, info.positive_class, /*from_logits=*/true),
           detail::metric_named(name, option, info.positive_class, /*from_logits=*/false)});
    }
    return all;
  };
  evaluation_ = named(options_.metrics, "metrics");
  training_ = named(options_.train_metrics, "train_metrics");
  target_mean_ = info.target_mean;
  target_std_ = info.target_std;
}

void MetricSet::log(Module& module, const std::string& split, at::Tensor output, at::Tensor target,
                    bool is_probability) const {
  if (!has_any(split)) return;
  output = output.detach().to(c10::promoteTypes(output.scalar_type(), at::kFloat));
  if (target_mean_ != 0 || target_std_ != 1) {
    output = output.to(at::kDouble) * target_std_ + target_mean_;
    target = target.to(at::kDouble) * target_std_ + target_mean_;
  }
  // Models of sequences put the classes last, and models of pictures second.
  if (output.dim() == 3 && output.sizes().slice(0, 2) == target.sizes()) {
    output = output.flatten(0, 1);
    target = target.flatten();
  }
  for (const auto& [name, of_logits, of_probabilities] : of(split)) {
    const auto naming_option = [is_training = split == "train", name](const auto& work) {
      try {
        work();
      } catch (const InputError& error) {
        throw OptionError(is_training ? "model.train_metrics" : "model.metrics",
                          "has '" + name + "', but " + error.what());
      }
    };
    detail::Backlog::within(naming_option, [&] {
      module.log(split + "_" + name, is_probability ? of_probabilities : of_logits, output, target,
                 {.prog_bar = split != "train"});
    });
  }
}

}  // namespace fulmen
