#include <fulmen/backend/dispatch.h>
#include <torch/library.h>

#include <map>
#include <mutex>

namespace fulmen::detail {
namespace {

struct BoxedFunction final : c10::OperatorKernel {
  explicit BoxedFunction(Registration::Kernel* kernel) : function(kernel) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    function(op, keys, stack);
  }
  Registration::Kernel* function;
};

// Operators without a kernel of ours must pass through a borrowed key.
void let_others_through(c10::DispatchKey key) {
  if (std::ranges::count(kBorrowedKeys, key) == 0) return;
  static std::mutex mutex;
  static std::map<c10::DispatchKey, torch::Library> fallbacks;
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] =
      fallbacks.try_emplace(key, torch::Library::IMPL, "_", key, __FILE__, __LINE__);
  if (is_new) entry->second.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace

std::shared_ptr<torch::Library> make_library(c10::DispatchKey key) {
  let_others_through(key);
  return std::make_shared<torch::Library>(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
}

Registration::Registration(c10::DispatchKey key, const std::vector<std::string>& operators,
                           Kernel* kernel)
    : library_(make_library(key)) {
  for (const std::string& name : operators) {
    library_->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                     std::make_unique<BoxedFunction>(kernel)));
  }
}

}  // namespace fulmen::detail
