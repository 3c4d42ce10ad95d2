#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <fulmen/callbacks/ranks.h>
#include <fulmen/callbacks/spike_detection.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>

#include <cmath>
#include <fstream>
#include <numeric>

namespace fulmen {

void SpikeDetectionOptions::describe(Schema& schema) {
  schema.field("mode", mode, "Whether a lower or a higher loss is better").one_of({"min", "max"});
  schema.field("window", window, "The latest batches that the mean is taken over").min(1);
  schema.field("warmup", warmup, "Batches at the start of each epoch that are never spikes").min(0);
  schema.field("atol", atol, "A spike is at least this far from the mean");
  schema.field("rtol", rtol, "And at least this many times the mean away from it");
  schema.field("exclude_batches_path", exclude_batches_path,
               "A JSON file, or the folder for skip_batches.json; by default, default_root_dir");
  schema.field("finite_only", finite_only, "A loss that is not finite is a spike too");
}

SpikeDetection::SpikeDetection(const Options& options)
    : options_(checked(options, "SpikeDetection")) {}

double SpikeDetection::mean() const {
  return std::accumulate(losses_.begin(), losses_.end(), 0.0) / static_cast<double>(losses_.size());
}

at::Tensor SpikeDetection::is_spike(const at::Tensor& loss) const {
  // A loss that is not finite only skips its step, so `finite_only` decides whether it is a spike.
  at::Tensor spikes = loss.isfinite().logical_not().mul(options_.finite_only);
  if (losses_.empty()) return spikes;
  const at::Tensor is_worse =
      options_.mode == "min" ? loss.gt(losses_.back()) : loss.lt(losses_.back());
  const double least =
      std::max(std::abs(options_.atol.value_or(0)), std::abs(options_.rtol.value_or(0) * mean()));
  return loss.sub(mean()).abs().ge(least).logical_and(is_worse).where(loss.isfinite(), spikes);
}

void SpikeDetection::on_fit_start(Context& context) {
  detail::warn_if_unused(context.num_batches() >= 0 && context.num_batches() <= options_.warmup,
                         "SpikeDetection", "on epochs that end within its warmup");
}

void SpikeDetection::on_train_batch_end(Context& context, const Loss& loss, const Batch& batch,
                                        int64_t index) {
  const bool counts = detail::loss_counts(context, loss, batch);
  const at::TensorOptions form = at::device(context.device()).dtype(at::kDouble);
  const at::Tensor own = counts ? loss.value.reshape({}).to(form) : at::full({}, NAN, form);
  const at::Tensor spikes = is_spike(own).mul(counts && index >= options_.warmup).to(form);
  const auto judge = [this, &context, index](const at::Tensor& findings) {
    const auto value = findings[0].item<double>();
    if (findings[2].item<bool>()) {
      end_run(context, index,
              findings[1].item<bool>()
                  ? fmt::format("the loss is {:.4g}, and its mean was {:.4g}", value, mean())
                  : "another rank's loss is far from its mean");
    }
    if (!std::isfinite(value)) return;
    losses_.push_back(value);
    while (std::ssize(losses_) > options_.window) losses_.pop_front();
  };
  context.read_later(at::stack({own, spikes, context.all_reduce(spikes, Reduce::max)}), judge);
}

void SpikeDetection::end_run(Context& context, int64_t index, const std::string& finding) const {
  std::filesystem::path path =
      options_.exclude_batches_path.value_or(context.options().default_root_dir);
  if (!options_.exclude_batches_path || path.extension() != ".json") path /= "skip_batches.json";
  bool is_written = false;
  if (context.is_global_zero()) {
    std::error_code shows_below;
    std::filesystem::create_directories(path.parent_path(), shows_below);
    // An earlier list is out of date, but any other file is not ours to replace.
    if (std::filesystem::exists(path, shows_below) && std::ifstream(path).get() != '[')
      path = detail::free_name_beside(path);
    std::ofstream file(path);
    file << (index > 0 ? fmt::format("[{}, {}]\n", index - 1, index) : "[0]\n");
    is_written = file.flush().good();
  }
  // This also keeps the other ranks from ending the job before the file is there.
  is_written = detail::on_any_rank(context, is_written);
  throw TrainingSpikeException(fmt::format(
      "Training spike detected in batch {} of epoch {}: {}. The suspect batches {} {}. Check them "
      "or lower the learning rate, and resume from a checkpoint.",
      index, context.current_epoch(), finding, is_written ? "are in" : "could not be written to",
      path.string()));
}

State SpikeDetection::state_dict() const {
  State state;
  state.set_tensor("losses", at::tensor(std::vector(losses_.begin(), losses_.end()), at::kDouble));
  return state;
}

void SpikeDetection::load_state_dict(const State& state) {
  losses_.clear();
  for (const at::Tensor& loss : state.tensor("losses").unbind())
    losses_.push_back(loss.item<double>());
}

}  // namespace fulmen
