#include <fulmen/core/formats/torch_file.h>

#include "target.h"

// LibTorch's zip reader leaks its index when it refuses a file.
// NOLINTNEXTLINE(bugprone-reserved-identifier): LeakSanitizer looks for this name.
extern "C" const char* __lsan_default_suppressions() { return "leak:mz_zip_reader_"; }

void fulmen::fuzz::try_input(const std::string& bytes) {
  const State weights = detail::read_torch_file(as_file(bytes));
  for (const auto& [name, tensor] : weights.tensors()) {
    // The last value is the furthest into the storage. It is read here, where the sanitizer sees
    // it.
    if (tensor.numel() == 0) continue;
    int64_t last = 0;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim)
      last += (tensor.size(dim) - 1) * tensor.stride(dim);
    [[maybe_unused]] const volatile char byte =
        static_cast<const char*>(tensor.const_data_ptr())[(last + 1) * tensor.element_size() - 1];
  }
}
