#include <ATen/autocast_mode.h>
#include <c10/core/impl/COW.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/linear_layers.h>
#include <fulmen/precision/weight_casts.h>
#include <torch/csrc/autograd/custom_function.h>

namespace fulmen::detail {
namespace {

// A smaller weight is cast as fast as it is looked up.
constexpr int64_t kSmallestKeptCast = 1 << 14;

// The casts of the weights in one storage. A tensor's version misses writes through `data()` and
// `data_ptr()`. So the storage is marked copy-on-write, with no other owner: whoever then asks to
// write removes the mark, and copies nothing.
class StorageCasts {
 public:
  explicit StorageCasts(c10::Storage storage) : storage_(std::move(storage)) {}
  StorageCasts(const StorageCasts&) = delete;
  StorageCasts& operator=(const StorageCasts&) = delete;
  ~StorageCasts() {
    if (is_marked()) storage_.mutable_data();
  }

  at::Tensor cast_of(const at::Tensor& weight, at::ScalarType type) {
    if (!is_marked()) {
      casts_.clear();
      c10::impl::cow::lazy_clone_storage(*storage_.unsafeGetStorageImpl());
    }
    for (const auto& [offset, cast] : casts_) {
      if (offset == weight.storage_offset() && cast.dtype() == type && same_layout(cast, weight))
        return cast;
    }
    return casts_.emplace_back(weight.storage_offset(), converted(weight, type)).second;
  }

 private:
  bool is_marked() const { return c10::impl::cow::is_cow_data_ptr(storage_.data_ptr()); }

  c10::Storage storage_;
  std::vector<std::pair<int64_t, at::Tensor>> casts_;
};

thread_local std::unordered_map<const c10::StorageImpl*, StorageCasts> weight_casts;

struct WeightCastScope : DispatchKeyScope {
  WeightCastScope() : DispatchKeyScope(kWeightCastKey) {}
  ~WeightCastScope() { forget_weight_casts(); }
};

// Each use has a node of its own, so that the uses' gradients add up in float32.
struct CastWeight : torch::autograd::Function<CastWeight> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& weight,
                            at::ScalarType type) {
    const c10::Storage& storage = weight.storage();
    StorageCasts& casts =
        weight_casts.try_emplace(storage.unsafeGetStorageImpl(), storage).first->second;
    return casts.cast_of(weight, type).variable_data();
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* /*context*/,
                                          const std::vector<at::Tensor>& upstreams) {
    const at::Tensor& upstream = upstreams.front();
    return {c10::GradMode::is_enabled() ? upstream.to(at::kFloat) : converted(upstream, at::kFloat),
            {}};
  }
};

at::Tensor layer_with_kept_cast(const LinearCall& call) {
  const at::Tensor& matrix = call.matrix;
  const at::TensorBase& base = matrix.is_view() ? matrix._base() : matrix;
  if (matrix.numel() < kSmallestKeptCast || !at::autocast::is_autocast_enabled(c10::kCPU) ||
      !base.is_leaf() || !base.requires_grad() || !is_plain_float32(matrix) || !is_flat(matrix))
    return call.usual();
  const at::ScalarType type = at::autocast::get_autocast_dtype(c10::kCPU);
  return at::linear(call.input, CastWeight::apply(call.weight(), type), call.bias);
}

}  // namespace

void install_weight_casts() {
  static const LinearKernels<kWeightCastKey, layer_with_kept_cast> kKernels;
}

void enter_weight_casts(ForwardScope& scope) { scope.enter<WeightCastScope>(); }

void forget_weight_casts() { weight_casts.clear(); }

}  // namespace fulmen::detail
