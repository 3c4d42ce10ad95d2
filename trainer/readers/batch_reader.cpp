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

std::unique_ptr<BatchReader> ReaderFactory::make(const DataLoader& loader,
                                                 const ReaderOptions& options) const {
  if (loader.stream())
    return std::make_unique<StreamReader>(loader.stream(), options, *placement_.group, errors_);
  return std::make_unique<DatasetReader>(loader, options, placement_, errors_);
}

Readers ReaderFactory::make_all(const std::vector<DataLoader>& loaders,
                                const ReaderOptions& options) const {
  Readers readers;
  for (const DataLoader& loader : loaders) readers.push_back(make(loader, options));
  if (std::ranges::all_of(readers, [](const auto& reader) { return reader->size() == 0; }))
    readers.clear();
  return readers;
}

}  // namespace fulmen::detail
