#include <ATen/ops/cat.h>
#include <fmt/format.h>
#include <fulmen/backend/device/transfer.h>
#include <fulmen/core/console.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/plugins/step/trained_parameters.h>
#include <fulmen/trainer/hooks/module_runner.h>

namespace fulmen::detail {
namespace {

bool is_spoiled(const at::Tensor& now, const at::Tensor& before) {
  return now.is_floating_point() && now.layout() == at::kStrided && now.sizes() == before.sizes() &&
         now.isfinite().lt(before.isfinite()).any().item<bool>();
}

std::string first_bad_sample(const BatchItem& item, bool with_infinities) {
  for (const auto& [name, tensor] : item.batch) {
    if (is_finite(tensor)) continue;
    const at::Tensor values = tensor.detach().to_dense();
    const at::Tensor places = (with_infinities ? values.isinf() : values.isnan()).nonzero();
    if (places.size(0) == 0) continue;
    std::string sample = fmt::format("batch {}", item.index);
    if (values.dim() > 0 && values.size(0) == item.batch.size()) {
      const auto row = places[0][0].item<int64_t>();
      const std::string known = item.name_sample ? item.name_sample(row) : "";
      sample = known.empty() ? fmt::format("row {} of {}", row, sample) : known;
    }
    return printable(
        fmt::format("{} has {} in '{}'", sample, with_infinities ? "an infinity" : "NaN", name));
  }
  return "";
}

BatchItem item_on_host(BatchItem item, c10::Device device) {
  if (!device.is_cpu()) item.batch = detail::on_host(item.batch);
  return item;
}

}  // namespace

std::optional<BatchItem> ModuleRunner::next_batch(BatchReader& reader) {
  const Span span("waiting for data");
  if (const Dataset* dataset = reader.dataset(); std::exchange(source_dataset_, dataset) != dataset)
    source_ = dataset != nullptr ? dataset->source() : "";
  std::optional<BatchItem> item = reader.next();
  if (item) item->batch = prepared(item->batch);
  return item;
}

Batch ModuleRunner::prepared(const Batch& batch) const {
  return transformed(uploaded(batch, device_),
                     [&](const std::string& name, const at::Tensor& tensor) {
                       return precision_.convert_input(name, tensor, batch[name]);
                     });
}

std::optional<Batch> ModuleRunner::training_batch(const BatchItem& item) const {
  precision_.diagnosis().set_batch([own = item_on_host(item, device_)](bool with_infinities) {
    return first_bad_sample(own, with_infinities);
  });
  if (!item.has_samples && sync_batch_norm_ == nullptr) return std::nullopt;
  if (item.has_samples || item.batch.size() > 1) return item.batch;
  // LibTorch's layers refuse a batch of one.
  return prepared(
      transformed(on_host(item.batch), [](const auto& /*name*/, const at::Tensor& rows) {
        return rows.defined() && rows.dim() > 0 ? at::cat({rows, rows}) : rows;
      }));
}

std::optional<Assignment<std::optional<bool>>> ModuleRunner::sync_batch_norm(
    bool has_samples) const {
  if (sync_batch_norm_ == nullptr) return std::nullopt;
  return std::make_optional<Assignment<std::optional<bool>>>(sync_batch_norm_->has_samples,
                                                             has_samples);
}

std::array<std::string, 2> ModuleRunner::suspects_in(const BatchItem& item) const {
  const BatchItem own = item_on_host(item, device_);
  const bool is_free = std::ranges::all_of(own.batch, [](const auto& entry) {
    return !entry.second.defined() || entry.second.is_cpu();
  });
  return {is_free ? first_bad_sample(own, /*with_infinities=*/false) : "",
          precision_.watch().take_origin()};
}

void ModuleRunner::forward_epoch(BatchReader& reader, int64_t epoch) {
  reader.seek(epoch, 0, std::nullopt);
  while (const std::optional<BatchItem> item = next_batch(reader)) {
    const std::optional<Batch> batch = training_batch(*item);
    if (!batch) continue;
    const auto synchronized = sync_batch_norm(item->has_samples);
    std::vector<std::pair<at::Tensor, at::Tensor>> buffers;
    for (const at::Tensor& buffer : buffers_of(module_)) {
      if (buffer.defined()) buffers.emplace_back(buffer, buffer.clone());
    }
    forward("training_step", [&] { module_.training_step(*batch, item->index); });
    if (!std::ranges::any_of(buffers,
                             [](const auto& pair) { return is_spoiled(pair.first, pair.second); }))
      continue;
    // Integers too, unlike a BufferSnapshot: a batch norm weighs each batch by its count.
    for (const auto& [buffer, before] : buffers) copy_into(buffer, before);
  }
}

}  // namespace fulmen::detail
