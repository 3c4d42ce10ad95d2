#include <ATen/ATen.h>
#include <ATen/InferSize.h>
#include <ATen/autocast_mode.h>
#include <fulmen/backend/dispatch.h>
#include <fulmen/backend/interception.h>
#include <fulmen/backend/kernels/activations.h>
#include <fulmen/backend/kernels/batch_norm.h>
#include <fulmen/backend/kernels/convolution.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/linear.h>
#include <fulmen/backend/kernels/linear_cross_entropy.h>
#include <fulmen/backend/kernels/rms_norm.h>
#include <fulmen/backend/kernels/rotary.h>
#include <fulmen/models/exported/fusions.h>
#include <fulmen/precision/forward_watch.h>

#include <numbers>

namespace fulmen::detail {
namespace {

using Captured = c10::ArrayRef<c10::IValue>;

const auto call = Pattern::call;
const auto capture = Pattern::capture;
const auto chain = Pattern::chain;
const auto either = Pattern::either;
const auto exactly = Pattern::number;

Pattern operator*(const Pattern& a, const Pattern& b) { return call({"mul.Tensor"}, {a, b}); }
Pattern operator+(const Pattern& a, const Pattern& b) { return call({"add.Tensor"}, {a, b}); }

// `first`, and then the captures from `from` to `to`.
std::vector<Pattern> with_captures(std::vector<Pattern> first, size_t from, size_t to) {
  for (size_t place = from; place <= to; ++place) first.push_back(capture(place));
  return first;
}

// What `x[:]` and `x.float()` leave in a graph.
Pattern whole_slice() { return call({"slice.Tensor"}, {{}, {}, exactly(0), exactly(0x1p63)}); }
Pattern to_float32() { return call({"to.dtype"}, {{}, exactly(static_cast<int>(at::kFloat))}); }

at::Tensor tensor_in(const c10::IValue& value) {
  return value.isNone() ? at::Tensor() : value.toTensor();
}

// A trace has turned `x.to(weight.dtype)` into a cast to float32, so a layer's input may be wider
// than its weight. In a step, autocast or the interceptor sees to that.
at::Tensor in_type_of(const at::Tensor& weight, const at::Tensor& input) {
  const bool is_seen_to =
      active_interceptor() != nullptr || at::autocast::is_autocast_enabled(input.device().type());
  return is_seen_to ? input : input.to(weight.dtype());
}

// As GPT-2 spells it.
Fusion gelu_with_tanh() {
  const Pattern x = capture(0);
  const Pattern cube = call({"pow.Tensor_Scalar"}, {x, exactly(3)});
  const Pattern inner = (x + cube * exactly(0.044715)) * exactly(std::sqrt(2 / std::numbers::pi));
  const auto run = [](Captured in) {
    return is_plain(in[0].toTensor()) ? at::gelu(in[0].toTensor(), "tanh") : at::Tensor();
  };
  return {x * exactly(0.5) * (call({"tanh"}, {inner}) + exactly(1)), run, 1};
}

Fusion swiglu() {
  const auto run = [](Captured in) { return fast_swiglu(in[0].toTensor(), in[1].toTensor()); };
  return {call({"silu"}, {capture(0)}) * capture(1), run, 2};
}

// bfloat16, if the products that read a result would round it to that anyway. Or else `usual`.
at::ScalarType result_type(const c10::IValue& only_products_read_it, at::ScalarType usual) {
  const ForwardWatch* watch = ForwardWatch::active();
  const bool has_other_rules =
      c10::impl::tls_is_dispatch_key_included(kFloat8Key) ||
      (watch != nullptr ? watch->rules().has_float32_layers : active_interceptor() != nullptr);
  const bool rounds = at::autocast::is_autocast_enabled(c10::kCPU)
                          ? at::autocast::get_autocast_dtype(c10::kCPU) == at::kBFloat16
                          : watch != nullptr && watch->rules().narrow == at::kBFloat16;
  return only_products_read_it.toBool() && rounds && !has_other_rules ? at::kBFloat16 : usual;
}

// As Llama and T5 spell it.
Fusion rms_norm(bool with_weight) {
  const Pattern squares = call({"pow.Tensor_Scalar"}, {capture(0), exactly(2)});
  const Pattern mean = call({"mean.dim"}, {squares, capture(1), exactly(1)});
  const Pattern normalized = capture(0) * call({"rsqrt"}, {mean + capture(2)});
  const auto run = [](Captured in) {
    const at::Tensor& x = in[0].toTensor();
    const at::Tensor& epsilon = in[2].toTensor();
    const at::Tensor weight = tensor_in(in[in[4].isNone() ? 3 : 4]);
    if (!is_plain_float32(x) || !in[1].isIntList() ||
        in[1].toIntVector() != std::vector<int64_t>{-1} ||
        !epsilon.unsafeGetTensorImpl()->is_wrapped_number())
      return at::Tensor();
    // A model that was exported in bfloat16 rounds before it multiplies by its weight.
    const at::ScalarType type = in[4].isNone() ? at::kFloat : weight.scalar_type();
    return rms_norm_as(result_type(in[5], type), x, weight, epsilon.item<double>());
  };
  const Pattern rounded = either(
      {call({"to.dtype"}, {normalized, exactly(static_cast<int>(at::kBFloat16))}) * capture(4),
       chain(to_float32(), normalized) * capture(3)});
  return {.pattern = with_weight ? rounded : normalized,
          .run = run,
          .place_count = 6,
          .may_round = true};
}

// As Llama spells it.
Fusion rotary_embedding() {
  const auto half = [](const Pattern& start, const Pattern& end, size_t dim) {
    return call({"slice.Tensor"}, {capture(0), capture(dim), start, end});
  };
  const Pattern second = call({"neg"}, {half(capture(4), exactly(0x1p63), 6)});
  const Pattern swapped =
      call({"cat"}, {Pattern::list({second, half(exactly(0), capture(3), 5)}), exactly(-1)});
  const auto run = [](Captured in) {
    const at::Tensor& x = in[0].toTensor();
    const auto is = [&](size_t place, int64_t value) {
      return in[place].isInt() && in[place].toInt() == value;
    };
    if (x.dim() != 4 || x.scalar_type() == at::kHalf || !is(3, x.size(3) / 2) ||
        !is(4, x.size(3) / 2) || !is(5, 3) || !is(6, 3))
      return at::Tensor();
    const at::Tensor& cos = in[1].toTensor();
    return rotary_embedding_as(result_type(in[7], at::result_type(x, cos)), x, cos,
                               in[2].toTensor());
  };
  return {.pattern = capture(0) * capture(1) + swapped * capture(2),
          .run = run,
          .place_count = 8,
          .may_round = true};
}

Fusion linear_layer() {
  const auto run = [](Captured in) {
    return linear_if_faster(in[0].toTensor(), in[1].toTensor(), tensor_in(in[2]));
  };
  return {call({"linear"}, with_captures({}, 0, 2)), run, 3};
}

// Keys and values that are copied for each head of queries, as `transformers` does under a mask.
Fusion grouped_attention() {
  const auto repeated = [](size_t place) {
    const Pattern spaced = call({"unsqueeze"}, {chain(whole_slice(), capture(place)), exactly(2)});
    return call({"reshape"}, {call({"expand"}, {chain(whole_slice(), spaced), capture(place + 1)}),
                              capture(place + 2)});
  };
  const auto run = [](Captured in) {
    const at::Tensor& query = in[0].toTensor();
    for (const size_t place : {1, 4}) {
      const at::Tensor& shared = in[place].toTensor();
      if (query.dim() != 4 || shared.dim() != 4 || shared.numel() == 0) return at::Tensor();
      const at::Tensor copies = shared.unsqueeze(2).expand(in[place + 1].toIntVector());
      const at::DimVector shape{shared.size(0), query.size(1), shared.size(2), shared.size(3)};
      if (copies.dim() != 5 || copies.numel() != shared.numel() * copies.size(2) ||
          at::infer_size_dv(in[place + 2].toIntVector(), copies.numel()) != shape)
        return at::Tensor();
    }
    // The interpreter reconciles mixed types, one operator at a time.
    for (const at::Tensor& other : {in[1].toTensor(), in[4].toTensor(), tensor_in(in[7])}) {
      if (other.defined() && other.is_floating_point() && other.dtype() != query.dtype() &&
          !at::autocast::is_autocast_enabled(c10::kCPU))
        return at::Tensor();
    }
    return at::scaled_dot_product_attention(
        query, in[1].toTensor(), in[4].toTensor(), in[7].toOptional<at::Tensor>(), in[8].toDouble(),
        in[9].toBool(), in[10].toOptional<double>(), /*enable_gqa=*/true);
  };
  return {call({"scaled_dot_product_attention"},
               with_captures({capture(0), repeated(1), repeated(4)}, 7, 10)),
          run, 11};
}

// The first eight places are batch norm's own operands, which the interpreter may adjust.
template <bool with_shortcut, bool with_relu>
Fusion batch_norm() {
  std::vector<Pattern> operands = with_captures({}, 0, 7);
  operands.emplace_back();
  Pattern pattern = call({"batch_norm"}, operands);
  if (with_shortcut) pattern = call({"add.Tensor", "add_.Tensor"}, {pattern, capture(8)});
  if (with_relu) pattern = call({"relu", "relu_"}, {pattern});
  const auto run = [](Captured in) {
    if (!in[5].toBool()) return at::Tensor();
    return fast_batch_norm(in[0].toTensor(),
                           {tensor_in(in[1]), tensor_in(in[2]), tensor_in(in[3]), tensor_in(in[4]),
                            in[6].toDouble(), in[7].toDouble()},
                           tensor_in(in[8]), with_relu);
  };
  return {pattern, run, 9};
}

// A linear layer, perhaps without its last position, whose rows go to a cross entropy.
Fusion output_layer() {
  const Pattern same_values = either({whole_slice(), to_float32(), call({"contiguous"}, {{}})});
  const Pattern same_order =
      either({same_values, call({"view", "reshape", "flatten.using_ints"}, {{}, {}, {}})});
  const Pattern logits = chain(same_values, call({"linear"}, with_captures({}, 0, 2)));
  const Pattern kept = either({logits, call({"slice.Tensor"}, with_captures({logits}, 3, 5))});
  const Pattern classes_second =
      either({call({"transpose.int"}, with_captures({chain(same_values, kept)}, 6, 7)),
              chain(same_order, kept)});
  const auto run = [](Captured in) {
    at::Tensor input = in[0].toTensor();
    const at::Tensor& target = in[8].toTensor();
    const auto dim_at = [&](size_t place) {
      return at::maybe_wrap_dim(in[place].toInt(), input.dim());
    };
    if (!in[3].isNone()) {
      if (dim_at(3) == input.dim() - 1) return at::Tensor();
      input = input.slice(dim_at(3), in[4].toOptional<int64_t>(), in[5].toOptional<int64_t>());
    }
    const bool rows_follow_targets = in[6].isNone()
                                         ? target.dim() == 1
                                         : input.dim() == 3 && dim_at(6) * dim_at(7) == 2 &&
                                               target.sizes() == input.sizes().slice(0, 2);
    if (!rows_follow_targets || !in[9].isNone()) return at::Tensor();
    const at::Tensor& weight = in[1].toTensor();
    return chunked_cross_entropy(
        in_type_of(weight, input), weight, target.flatten(),
        {tensor_in(in[2]), in[10].toInt(), in[11].toInt(), in[12].toDouble()});
  };
  return {call({"cross_entropy_loss"}, with_captures({classes_second}, 8, 12)), run, 13,
          /*may_skip_outputs=*/true, /*runs_on_gpu=*/true};
}

}  // namespace

const std::vector<Fusion>& fusions() {
  static const std::vector<Fusion> kFusions = {gelu_with_tanh(),
                                               rms_norm(true),
                                               rms_norm(false),
                                               swiglu(),
                                               rotary_embedding(),
                                               grouped_attention(),
                                               batch_norm<true, true>(),
                                               batch_norm<true, false>(),
                                               batch_norm<false, true>(),
                                               batch_norm<false, false>(),
                                               output_layer(),
                                               linear_layer()};
  return kFusions;
}

const Fusion& channels_last_convolution() {
  const auto run = [](Captured in) {
    // Smaller batches of images do not repay the copies of the weights.
    constexpr int64_t kSmallestConverted = 1 << 19;
    constexpr auto kLayout = at::MemoryFormat::ChannelsLast;
    const at::Tensor& input = in[0].toTensor();
    const at::Tensor& weight = in[1].toTensor();
    if (input.dim() != 4 || weight.dim() != 4 || in[3].toListRef().empty() ||
        in[4].toListRef().empty() ||
        (input.numel() < kSmallestConverted && input.suggest_memory_format() != kLayout))
      return at::Tensor();
    const at::Tensor images = in_type_of(weight, input);
    return channels_last_conv2d(images.contiguous(kLayout), weight, in[2].toOptional<at::Tensor>(),
                                in[3].toIntVector(), in[4].toIntVector(), in[5].toIntVector(),
                                in[6].toInt());
  };
  static const Fusion kFusion{call({"conv2d"}, with_captures({}, 0, 6)), run, 7};
  return kFusion;
}

}  // namespace fulmen::detail
