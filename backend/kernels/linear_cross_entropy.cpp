#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <fulmen/backend/device/index_check.h>
#include <fulmen/backend/interception.h>
#include <fulmen/backend/kernels/exponential.h>
#include <fulmen/backend/kernels/fast_kernels.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/gemm.h>
#include <fulmen/backend/kernels/linear_cross_entropy.h>
#include <fulmen/backend/kernels/products.h>
#include <fulmen/backend/kernels/second_derivative.h>
#include <fulmen/backend/kernels/tied_embedding.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <fulmen/backend/kernels/widening.h>
#include <fulmen/backend/linear_layers.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <cmath>

namespace fulmen {
namespace detail {
namespace {

// Fewer logits than this fit in a cache, and are left to LibTorch.
constexpr int64_t kFewestChunkedLogits = int64_t{1} << 20;
// Each chunk reads the whole weight and its gradient, so smaller chunks are slower.
constexpr int64_t kLogitsInChunk = int64_t{1} << 24;
constexpr int64_t kFewestRowsInChunk = 64;

// Returns the loss of one row of logits, and replaces them by its gradient.
[[gnu::always_inline]] inline double loss_of_row(float* row, int count, int64_t target,
                                                 float smoothing) {
  float largest = -HUGE_VALF;
#pragma omp simd reduction(max : largest)
  for (int i = 0; i < count; ++i) largest = row[i] > largest ? row[i] : largest;
  const double at_target = row[target] - largest;
  double sum = 0;
  double all = 0;
  // In float32, a sum over the whole vocabulary would lose digits.
  for (int start = 0; start < count; start += 1024) {
    float part_of_sum = 0;
    float part_of_all = 0;
    const int end = std::min(count, start + 1024);
#pragma omp simd reduction(+ : part_of_sum, part_of_all)
    for (int i = start; i < end; ++i) {
      part_of_all += row[i] - largest;
      part_of_sum += row[i] = exponential(row[i] - largest);
    }
    sum += part_of_sum;
    all += part_of_all;
  }
  const auto share = static_cast<float>(1 / sum);
  const float spread = smoothing / static_cast<float>(count);
#pragma omp simd
  for (int i = 0; i < count; ++i) row[i] = row[i] * share - spread;
  row[target] -= 1 - smoothing;
  // A logit of minus infinity counts only under smoothing.
  return std::log(sum) - (1 - smoothing) * at_target - (smoothing > 0 ? spread * all : 0);
}

// The same for each row of a chunk. The logits are first rounded to `type`, as a layer's would be.
double loss_of_chunk(const at::Tensor& logits, const at::Tensor& targets, at::ScalarType type,
                     double smoothing) {
  const int64_t count = logits.size(1);
  const FlatValues values(logits);
  const int64_t* target = targets.const_data_ptr<int64_t>();
  std::vector<double> losses(logits.size(0));
  at::parallel_for(0, logits.size(0), 1, [&](int64_t begin, int64_t end) {
    std::vector<float> spare(type == at::kFloat ? 0 : count);
    for (int64_t index = begin; index < end; ++index) {
      const FlatValues stored = values.from(index * count);
      float* row = stored.is_narrow() ? spare.data() : static_cast<float*>(stored.data);
      const FlatValues narrow = stored.is_narrow() ? stored : FlatValues(spare.data(), type);
      if (stored.type != type) round_activations(row, narrow, count);
      if (type != at::kFloat) widen_values(narrow, row, count);
      losses[index] = vectorized([=] {
        return loss_of_row(row, static_cast<int>(count), target[index],
                           static_cast<float>(smoothing));
      });
      if (stored.is_narrow()) round_activations(row, stored, count);
    }
  });
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}

// Gradients of logits are at most 1, and most are far smaller. A GPU multiplies them in float16 at
// this many times their size, since the loss scale is not known yet.
double headroom_in(at::ScalarType type) { return type == at::kHalf ? 0x1p15 : 1; }

// The same on a GPU, which cannot drop rows without a wait: those with a target of -1 count as 0.
at::Tensor loss_of_chunk_on_gpu(const at::Tensor& logits, const at::Tensor& targets,
                                double smoothing) {
  const at::Tensor is_ignored = targets.lt(0).unsqueeze(1);
  const at::Tensor places = targets.clamp_min(0).unsqueeze(1);
  const at::Tensor rows = logits.to(at::kFloat);
  const double spread = smoothing / static_cast<double>(rows.size(1));
  rows.sub_(rows.amax(1, /*keepdim=*/true));
  const at::Tensor losses = rows.gather(1, places).mul_(smoothing - 1);
  if (smoothing > 0) losses.sub_(rows.sum(1, /*keepdim=*/true), spread);
  const at::Tensor sums = rows.exp_().sum(1, /*keepdim=*/true);
  rows.div_(sums).sub_(spread);
  rows.scatter_(1, places, rows.gather(1, places).sub_(1 - smoothing)).masked_fill_(is_ignored, 0);
  if (!rows.is_same(logits)) logits.copy_(rows.mul_(headroom_in(logits.scalar_type())));
  return losses.add_(sums.log()).masked_fill_(is_ignored, 0).sum(at::kDouble);
}

void add_product(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                 bool is_first) {
  if (!sum.is_cpu()) {
    if (is_first) sum.zero_();
    if (left.scalar_type() == at::kFloat) {
      sum.addmm_(left, right);
    } else {
      sum.add_(at::mm(left, right, at::kFloat), 1 / headroom_in(left.scalar_type()));
    }
    return;
  }
  if (gemm_takes(left.scalar_type())) return multiply_into(sum, left, right, is_first ? 0 : 1);
  if (is_first) {
    sum.copy_(at::mm(left, right));
  } else {
    sum.add_(at::mm(left, right));
  }
}

// The sum of the rows' losses. The forward pass also finds the gradients, while it has a chunk's
// logits, and the backward pass only scales them.
struct ChunkedCrossEntropy : torch::autograd::Function<ChunkedCrossEntropy> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const at::Tensor& target, double smoothing, bool with_gradients) {
    const at::ScalarType type = input.scalar_type();
    const bool on_gpu = !input.is_cpu();
    // On a CPU never float16: the loss scale is not known yet, and small gradients would vanish.
    const at::ScalarType working =
        on_gpu || (type == at::kBFloat16 && has_native_products(type)) ? type : at::kFloat;
    const std::vector<at::Tensor> operands = {input, weight, bias.value_or(at::Tensor())};
    std::vector<at::Tensor> gradients;
    gradients.reserve(operands.size());
    for (const at::Tensor& operand : operands) {
      gradients.push_back(with_gradients && operand.requires_grad()
                              ? operand.new_empty(operand.sizes(), at::kFloat)
                              : at::Tensor());
    }
    if (gradients[2].defined()) gradients[2].zero_();

    const at::Tensor matrix = converted(weight, working);
    const auto added = bias ? std::optional(bias->to(working)) : std::nullopt;
    // A GPU holds 16-bit logits in float32 too.
    const int64_t most_logits = kLogitsInChunk / (on_gpu && type != at::kFloat ? 2 : 1);
    const int64_t most_rows = std::max(most_logits / weight.size(0), kFewestRowsInChunk);
    const int64_t chunks = (input.size(0) - 1) / most_rows + 1;
    at::Tensor loss = input.new_zeros({}, at::kDouble);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const auto part = [&](const at::Tensor& all) {
        return all.slice(0, all.size(0) * chunk / chunks, all.size(0) * (chunk + 1) / chunks);
      };
      const at::Tensor rows = part(input).to(working);
      const at::Tensor logits = at::linear(rows, matrix, added);
      if (on_gpu) {
        loss += loss_of_chunk_on_gpu(logits, part(target), smoothing);
      } else {
        loss += loss_of_chunk(logits, part(target), type, smoothing);
      }
      if (gradients[0].defined()) add_product(part(gradients[0]), logits, matrix, true);
      if (gradients[1].defined()) add_product(gradients[1], logits.t(), rows, chunk == 0);
      if (gradients[2].defined())
        gradients[2].add_(logits.sum(0, false, at::kFloat), 1 / headroom_in(working));
    }
    context->save_for_backward(
        {input, weight, operands[2], target, gradients[0], gradients[1], gradients[2]});
    context->saved_data["smoothing"] = smoothing;
    return loss.to(at::kFloat);
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& upstreams) {
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    std::vector<at::Tensor> gradients(saved.begin() + 4, saved.end());
    if (c10::GradMode::is_enabled()) {
      gradients = differentiable_gradients(
          {saved[0], saved[1], saved[2]}, upstreams.front(), [&](const auto& in) {
            return at::cross_entropy_loss(at::linear(in[0], in[1], in[2]).to(at::kFloat), saved[3],
                                          {}, at::Reduction::Sum, /*ignore_index=*/-1,
                                          context->saved_data["smoothing"].toDouble());
          });
    } else {
      const bool is_needed_again = torch::autograd::get_current_graph_task_keep_graph();
      for (at::Tensor& gradient : gradients) {
        if (!gradient.defined()) continue;
        gradient =
            is_needed_again ? gradient * upstreams.front() : gradient.mul_(upstreams.front());
        gradient = converted(gradient, saved[0].scalar_type());
      }
    }
    gradients.resize(6);
    return gradients;
  }
};

bool suits_chunks(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
                  const LinearCrossEntropyOptions& options) {
  const at::Tensor& bias = options.bias;
  const auto suits = [&](const at::Tensor& tensor) {
    return tensor.device() == input.device() && is_plain_on_any_device(tensor);
  };
  return uses_fast_kernels() && suits(input) && suits(weight) && !is_intercepted(weight) &&
         (!bias.defined() || (suits(bias) && bias.sizes().equals({weight.size(0)}))) &&
         weight.dim() == 2 && input.dim() > 1 && input.size(-1) == weight.size(1) &&
         target.device() == input.device() && target.scalar_type() == at::kLong &&
         target.sizes().equals({input.numel() / input.size(-1)}) &&
         target.numel() * weight.size(0) >= kFewestChunkedLogits &&
         (options.reduction == at::Reduction::Mean || options.reduction == at::Reduction::Sum) &&
         options.label_smoothing >= 0 && options.label_smoothing <= 1;
}

at::Tensor loss_in_chunks(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                          const at::Tensor& target, const LinearCrossEntropyOptions& options) {
  const c10::DeviceType device = input.device().type();
  const bool autocasts = at::autocast::is_autocast_enabled(device);
  const at::ScalarType type =
      autocasts ? at::autocast::get_autocast_dtype(device) : input.scalar_type();
  if (!autocasts &&
      (weight.scalar_type() != type || (bias.defined() && bias.scalar_type() != type)))
    return {};
  const c10::impl::ExcludeDispatchKeyGuard in_own_types(c10::autocast_dispatch_keyset);
  const auto sum_over = [&](const at::Tensor& rows, const at::Tensor& classes) {
    return ChunkedCrossEntropy::apply(rows.to(type), with_late_gradient(weight).to(type),
                                      bias.defined() ? std::optional(bias.to(type)) : std::nullopt,
                                      classes, options.label_smoothing,
                                      c10::GradMode::is_enabled());
  };
  const at::Tensor counts = target.ne(options.ignore_index);
  const bool is_mean = options.reduction == at::Reduction::Mean;
  if (device != c10::kCPU) {
    const at::Tensor classes = checked_targets(target, weight.size(0), options.ignore_index);
    const at::Tensor sum = sum_over(input.flatten(0, -2), classes.where(counts, -1));
    // As LibTorch's, the mean of no rows is NaN, and its gradient 0.
    const at::Tensor count = counts.sum();
    return is_mean ? (sum / count.clamp_min(1)).masked_fill(count.eq(0), NAN) : sum;
  }
  // Ignored rows, such as padding or a prompt, are not even multiplied.
  const at::Tensor kept = counts.nonzero().squeeze(1);
  const at::Tensor classes = target.index_select(0, kept);
  if (kept.numel() == 0 || classes.min().item<int64_t>() < 0 ||
      classes.max().item<int64_t>() >= weight.size(0))
    return {};
  const at::Tensor sum = sum_over(input.flatten(0, -2).index_select(0, kept), classes);
  note_dense_gradient(weight, sum);
  return is_mean ? sum / kept.numel() : sum;
}

}  // namespace

at::Tensor chunked_cross_entropy(const at::Tensor& input, const at::Tensor& weight,
                                 const at::Tensor& target,
                                 const LinearCrossEntropyOptions& options) {
  if (!suits_chunks(input, weight, target, options)) return {};
  static const Operation kOperation{
      .name = "linear_cross_entropy", .kind = Operation::Kind::product, .has_poles = true};
  return run_fused(kOperation, {input, weight, options.bias}, [&](const auto& in) {
    return loss_in_chunks(in[0], in[1], in[2], target, options);
  });
}

}  // namespace detail

at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& target,
                                const LinearCrossEntropyOptions& options) {
  const at::Tensor classes = target.flatten();
  at::Tensor loss = detail::chunked_cross_entropy(input, weight, classes, options);
  if (loss.defined()) return loss;
  loss =
      at::cross_entropy_loss(at::linear(input, weight, options.bias).reshape({-1, weight.size(0)}),
                             detail::checked_targets(classes, weight.size(0), options.ignore_index),
                             {}, options.reduction, options.ignore_index, options.label_smoothing);
  return options.reduction == at::Reduction::None ? loss.view(target.sizes()) : loss;
}

}  // namespace fulmen
