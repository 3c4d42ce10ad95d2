#include <fulmen/trainer/readers/dataset_reader.h>
#include <fulmen/trainer/readers/stream_reader.h>

namespace fulmen::detail {

Batch BatchItem::for_hooks() const {
  if (has_samples) return batch;
  Batch empty;
  for (const auto& [name, tensor] : batch)
    empty.set(name, tensor.defined() && tensor.dim() > 0 ? tensor.narrow_copy(0, 0, 0) : tensor);
  return empty;
}

std::unique_ptr<BatchReader> make_reader(const DataLoader& loader, const ReaderOptions& options,
                                         const Placement& placement, ErrorContext& errors) {
  if (loader.stream())
    return std::make_unique<StreamReader>(loader.stream(), options, *placement.group, errors);
  return std::make_unique<DatasetReader>(loader, options, placement, errors);
}

}  // namespace fulmen::detail
