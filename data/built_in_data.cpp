#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <fmt/format.h>
#include <fulmen/data/built_in_data.h>

#include <numeric>

namespace fulmen::detail {

void load_all(const Dataset& samples, int64_t batch_size, TakeBatch take) {
  for (int64_t first = 0; first < samples.size(); first += batch_size) {
    std::vector<int64_t> rows(std::min(batch_size, samples.size() - first));
    std::iota(rows.begin(), rows.end(), first);
    take(samples.load(rows, /*seed=*/0));
  }
}

void load_all(std::span<const Picture> pictures, int64_t batch_size,
              c10::function_ref<at::Tensor(const Picture&)> encode, TakeBatch take) {
  constexpr int64_t kNoLabel = -100;
  std::vector<at::Tensor> batch;
  for (size_t index = 0; index < pictures.size(); ++index) {
    try {
      batch.push_back(encode(pictures[index]));
    } catch (const InputError& error) {
      throw InputError(fmt::format("picture {} cannot be read: {}.", index + 1, error.what()));
    }
    if (std::ssize(batch) < batch_size && index + 1 < pictures.size()) continue;
    take({{"x", at::stack(batch)}, {"y", at::full({std::ssize(batch)}, kNoLabel, at::kLong)}});
    batch.clear();
  }
}

DataLoaderOptions options_for(Split split, DataLoaderOptions options) {
  if (split != Split::train) options.shuffle = options.drop_last = false;
  return options;
}

void describe_allow_overlap(Schema& schema, bool& allow_overlap) {
  schema.field("allow_overlap", allow_overlap, "Let a score have samples that were trained on");
}

std::optional<double> ReleasedOptions::number(const std::string& name) const {
  return is_set(name) ? Node::scalar(options_.text(name)).as_number() : std::nullopt;
}

bool ReleasedOptions::had_source(const std::filesystem::path& path) const {
  const auto name_of = [](const std::filesystem::path& whole) {
    return (whole.has_filename() ? whole : whole.parent_path()).filename();
  };
  for (const char* option : {"path", "train"}) {
    if (is_set(option)) return name_of(options_.text(option)) == name_of(path);
  }
  return options_.integer("is_ckpt_path") != 0;
}

}  // namespace fulmen::detail
