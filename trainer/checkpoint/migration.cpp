#include <fmt/format.h>
#include <fulmen/core/node.h>
#include <fulmen/trainer/checkpoint/migration.h>

namespace fulmen::detail {

void migrate(State& checkpoint) {
  const auto lacks = [&](const std::string& name) { return !checkpoint.contains(name); };

  // A plugin that overrode `state_dict` could leave the step's own entries out.
  for (const char* name :
       {"precision.windows", "precision.skipped_windows", "precision.window_open"}) {
    if (lacks(name)) checkpoint.set_integer(name, 0);
  }

  // When each metric was measured.
  const State latest = checkpoint.part("metrics.latest");
  for (const auto& [metric, value] : latest.tensors()) {
    if (const std::string name = "metrics.batches." + metric; lacks(name))
      checkpoint.set_integer(name, checkpoint.integer("progress.total_batches"));
  }

  // A kept batch's share of its window, which only steers an estimate.
  const std::string window = "settings.trainer.accumulate_grad_batches";
  const double batches =
      lacks(window) ? 1 : Node::scalar(checkpoint.text(window)).as_number().value_or(1);
  for (int64_t batch = 0; !lacks(fmt::format("replay.{}.index", batch)); ++batch) {
    if (const std::string name = fmt::format("replay.{}.share", batch); lacks(name))
      checkpoint.set_number(name, 1 / batches);
  }

  // ModelCheckpoint's last file always had one name, in its `dirpath`.
  const State callbacks = checkpoint.part("callbacks");
  for (const auto& [entry, text] : callbacks.texts()) {
    if (!entry.ends_with(".ranked_by")) continue;
    const std::string name =
        fmt::format("callbacks.{}.last.path", entry.substr(0, entry.rfind('.')));
    if (lacks(name)) checkpoint.set_text(name, "last.safetensors");
  }
}

}  // namespace fulmen::detail
