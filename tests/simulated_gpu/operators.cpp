// Registers a kernel under LibTorch's CUDA key for each operator that has one on a card.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "simulated_gpu/card_rules.h"
#include "simulated_gpu/host_twins.h"
#include "simulated_gpu/memory.h"
#include "simulated_gpu/runtime.h"
#include "simulated_gpu/timeline.h"

namespace fulmen::simulated {
namespace {

using torch::jit::Stack;
constexpr c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);
constexpr c10::DispatchKeySet kCuda(c10::DispatchKey::CUDA);

void change_all(Stack& values, c10::function_ref<at::Tensor(const at::Tensor&)> change) {
  for (c10::IValue& value : values) value = with_tensors_changed(value, change);
}

// A card sums these in float32 and rounds once. A CPU is slow at them in 16 bits, or lacks them.
bool computes_in_float32(const c10::OperatorHandle& op) {
  return !op.schema().is_mutable() &&
         is_among(base_name(op), {"addmm", "addmv", "avg_pool3d", "avg_pool3d_backward", "baddbmm",
                                  "bmm", "convolution", "convolution_backward", "mm"});
}

// Runs the CPU's kernel on the device's memory, under the card's rules.
class OnHost final : public c10::OperatorKernel {
 public:
  explicit OnHost(const c10::OperatorHandle& op) : rules_(op), widens_(computes_in_float32(op)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) const {
    const std::vector<c10::Argument>& parameters = op.schema().arguments();
    Stack own = torch::jit::pop(*stack, parameters.size());
    const c10::DeviceGuard on_gpu(rules_.apply(own));
    if (op.schema().name() != "aten::_local_scalar_dense") Timeline::instance().queue_kernel();
    HostTwins twins;
    change_all(own, [&](const at::Tensor& tensor) { return twins.on_host(tensor); });
    for (size_t place = 0; place < own.size(); ++place) {
      c10::IValue& value = own[place];
      if (value.isDevice()) value = c10::Device(c10::kCPU);
      if (parameters[place].name() == "generator")
        value = draw_from(value.isNone() ? at::Generator() : value.toGenerator());
    }
    try {
      run(op, own);
    } catch (const c10::Error& error) {
      TORCH_CHECK(!rules_.is_device_assertion(error), "CUDA error: device-side assert triggered");
      throw;
    }
    twins.write_back();
    change_all(own, [&](const at::Tensor& tensor) { return twins.on_device(tensor); });
    std::ranges::move(own, std::back_inserter(*stack));
  }

 private:
  void run(const c10::OperatorHandle& op, Stack& own) const {
    const at::ScalarType type = widens_ ? own.front().toTensor().scalar_type() : at::kFloat;
    const bool is_narrow = c10::isReducedFloatingType(type);
    if (is_narrow) {
      change_all(own, [&](const at::Tensor& tensor) {
        TORCH_CHECK(tensor.scalar_type() == type, "expected scalar type ", type, " but found ",
                    tensor.scalar_type());
        return tensor.to(at::kFloat);
      });
    }
    op.redispatchBoxed(kCpu, &own);
    if (is_narrow) change_all(own, [&](const at::Tensor& tensor) { return tensor.to(type); });
  }

  CardRules rules_;
  bool widens_;
};

// For a kernel that touches no values, such as a view's.
void as_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

bool touches_no_values(const c10::OperatorHandle& op) {
  const std::vector<c10::Argument>& results = op.schema().returns();
  const c10::AliasInfo* alias = results.empty() ? nullptr : results.front().alias_info();
  return (alias != nullptr && !alias->isWrite()) || is_among(base_name(op), {"is_set_to", "set"});
}

c10::DeviceGuard allocating_on(std::optional<c10::Device> gpu, std::optional<bool> is_pinned) {
  TORCH_CHECK(is_pinned != true, "Only dense CPU tensors can be pinned");
  at::globalContext().lazyInitDevice(c10::kCUDA);
  return c10::DeviceGuard(gpu.value_or(c10::Device(c10::kCUDA)));
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type,
                 std::optional<at::Layout> /*layout*/, std::optional<c10::Device> gpu,
                 std::optional<bool> is_pinned, std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard = allocating_on(gpu, is_pinned);
  return at::detail::empty_generic(sizes, &device_allocator(), kCuda, c10::dtype_or_default(type),
                                   format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                         std::optional<c10::Device> gpu, std::optional<bool> is_pinned) {
  const c10::DeviceGuard guard = allocating_on(gpu, is_pinned);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator(), kCuda,
                                           c10::dtype_or_default(type));
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  Timeline& timeline = Timeline::instance();
  const bool crosses = to.is_cuda() != from.is_cuda() && to.numel() > 0;
  const at::Tensor& host = to.is_cuda() ? from : to;
  // Any other goes through a buffer that is not pinned.
  const bool is_direct = crosses && to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
                         host.is_non_overlapping_and_dense() && is_pinned(host.const_data_ptr());
  if (!crosses) timeline.queue_kernel();
  if (crosses && (!non_blocking || (to.is_cpu() && !is_direct)))
    timeline.wait_for_all(to.is_cuda() ? "a copy to the GPU" : "a copy to the host");
  HostTwins twins;
  twins.on_host(to).copy_(twins.on_host(from));
  if (is_direct && non_blocking) timeline.queue_copy(host, /*is_download=*/to.is_cpu());
  return to;
}

// Only a card's kernels take a wider result than their operands.

at::Tensor mm_as(const at::Tensor& left, const at::Tensor& right, at::ScalarType type) {
  TORCH_CHECK(left.dtype() == right.dtype() && left.device() == right.device() &&
                  (type == at::kFloat || type == left.scalar_type()),
              "mm: the operands must be alike, and out_dtype theirs or float32");
  Timeline::instance().queue_kernel();
  HostTwins twins;
  return twins.on_device(twins.on_host(left).to(type).mm(twins.on_host(right).to(type)));
}

template <at::Tensor (*function)(const at::Tensor&, int64_t, bool)>
at::Tensor softmax(const at::Tensor& input, int64_t dim, bool half_to_float) {
  Timeline::instance().queue_kernel();
  HostTwins twins;
  const at::Tensor values = twins.on_host(input);
  return twins.on_device(function(half_to_float ? values.to(at::kFloat) : values, dim, false));
}

template <at::Tensor (*function)(const at::Tensor&, const at::Tensor&, int64_t, at::ScalarType)>
at::Tensor softmax_backward(const at::Tensor& upstream, const at::Tensor& output, int64_t dim,
                            at::ScalarType input_type) {
  Timeline::instance().queue_kernel();
  HostTwins twins;
  return twins.on_device(
      function(twins.on_host(upstream), twins.on_host(output), dim, output.scalar_type())
          .to(input_type));
}

// The CPU's would draw from the CPU's generator.
std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double rate,
                                           std::optional<bool> is_training) {
  const double kept = is_training == false ? 1 : 1 - rate;
  const at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(kept);
  return {input.mul(mask).mul_(kept > 0 ? 1 / kept : 0), mask};
}

bool has_kernel_on_card(const c10::OperatorHandle& op) {
  // CMake lists the headers that LibTorch installs for CUDA's kernels.
  static const std::set<std::string> kNames = {
#include "cuda_operators.inc"
  };
  return kNames.contains(base_name(op)) || kNames.contains(base_name(op) + "_");
}

// A composite kernel outranks a fallback, so each operator is registered by name.
[[gnu::constructor]] void install_operators() {
  torch::Library& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty)
      .impl("empty_strided", empty_strided)
      .impl("copy_", copy)
      .impl("record_stream", [](at::Tensor& /*tensor*/, c10::Stream /*stream*/) {})
      .impl("mm.dtype", mm_as)
      .impl("_softmax", softmax<at::_softmax>)
      .impl("_log_softmax", softmax<at::_log_softmax>)
      .impl("_softmax_backward_data", softmax_backward<at::_softmax_backward_data>)
      .impl("_log_softmax_backward_data", softmax_backward<at::_log_softmax_backward_data>)
      .impl("native_dropout", dropout);

  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA))
      continue;
    // LibTorch's own choice among CUDA's convolutions would end at kernels that no CPU has.
    const bool is_convolution = name.overload_name.empty() &&
                                is_among(base_name(*op), {"convolution", "convolution_backward"});
    if (!is_convolution &&
        !(op->hasKernelForDispatchKey(c10::DispatchKey::CPU) && has_kernel_on_card(*op)))
      continue;
    library.impl(c10::toString(name).c_str(),
                 touches_no_values(*op)
                     ? torch::CppFunction::makeFromBoxedFunction<&as_on_cpu>()
                     : torch::CppFunction::makeFromBoxedFunctor(std::make_unique<OnHost>(*op)));
  }
}

}  // namespace
}  // namespace fulmen::simulated
