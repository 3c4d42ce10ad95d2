#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/console.h>
#include <fulmen/core/random.h>
#include <fulmen/precision/forward_watch.h>

#include <cmath>

namespace fulmen::detail {
namespace {

constexpr const char* kGaveNan = "gave NaN";

// A mask of -1e9 or of a type's lowest value may well turn into minus infinity: a softmax takes
// that alike, unless it fills a whole row.
bool comes_from_mask(const ValueRange& inputs, const ValueRange& range, const Operands& results) {
  const bool has_mask = inputs.low <= -1e8 || (inputs.low >= -65504 && inputs.low < -65400);
  if (!has_mask || range.has_nan || std::isinf(range.high)) return false;
  return !results.front().toTensor().isneginf().all(-1).any().item<bool>();
}

}  // namespace

// An operation with its operands, which can be computed more than once.
class ForwardWatch::Call {
 public:
  Call(const Operation& called, Operands given, Compute compute, const TypeRules& rules)
      : operation(called), operands(std::move(given)), compute_(compute), rules_(rules) {
    if (!operation.is_random) return;
    for_each_float(operands, [this](const at::Tensor& tensor) { device_ = tensor.device(); });
    random_ = random_state(device_);
  }

  void run(Operands& own, bool in_float32) const {
    if (in_float32) return compute_in_float32(operation, own, compute_);
    compute_by_rules(operation, own, compute_, rules_);
  }
  /// With the random numbers of the first time.
  Operands run_again(bool in_float32) const {
    if (operation.is_random) restore_random_state(random_, device_);
    Operands own = operands;
    run(own, in_float32);
    return own;
  }
  /// The same on copies of what it writes, and unseen by autograd.
  Operands trial(bool in_float32) const {
    const c10::AutoGradMode no_grad(false);
    Call copy = *this;
    copy_what_is_written(operation, copy.operands);
    return copy.run_again(in_float32);
  }
  bool is_batch_norm() const { return operation.kind == Operation::Kind::batch_norm; }

  const Operation& operation;
  Operands operands;

 private:
  Compute compute_;
  const TypeRules& rules_;
  c10::Device device_ = c10::kCPU;
  State random_;
};

void ForwardWatch::run(const Operation& operation, Operands& operands, Compute compute) {
  const int64_t number = pass_.operations++;
  Layer* own = float32_layers_.layers().of(operands);
  if (own != nullptr) pass_.layer = own;
  Layer& layer = *pass_.layer;
  const Place place{&layer, running_module, own != nullptr};
  if (pass_.checks == Checks::all) places_[at::sequence_number::peek()] = place;
  const bool in_float32 = layer.float32_from <= number || float32_layers_.names_one_of(operands);
  if (own != nullptr && pass_.uses_masters && !operation.is_in_place &&
      operation.kind != Operation::Kind::product && operation.kind != Operation::Kind::recurrent &&
      operation.kind != Operation::Kind::batch_norm)
    take_masters(operands, *masters_);

  // Recomputation expects the tensors that the first try has saved, too.
  if (layer.float32_from == number && layer.was_retried) {
    const Call call(operation, operands, compute, rules_);
    call.run(operands, /*in_float32=*/false);
    operands = call.run_again(/*in_float32=*/true);
    return;
  }
  if (!is_checked(operation, in_float32)) {
    if (in_float32) return compute_in_float32(operation, operands, compute);
    return compute_by_rules(operation, operands, compute, rules_);
  }

  Call call(operation, operands, compute, rules_);
  if (operation.is_in_place) {
    operands = call.trial(in_float32);
  } else {
    call.run(operands, in_float32);
  }
  const bool overflowed = has_overflowed(call, operands, place);
  // A batch norm has updated its statistics by now, so this pass is lost.
  const bool is_retried = overflowed && !call.is_batch_norm();
  if (overflowed) {
    float32_layers_.add(layer, is_retried ? number : number + 1);
    layer.was_retried = is_retried && !operation.is_in_place;
    rules_.has_float32_layers = true;
    has_overflowed_ = has_overflowed_ || pass_.has_gradients;
  }
  if (is_retried || operation.is_in_place) operands = call.run_again(in_float32 || overflowed);
}

bool ForwardWatch::is_checked(const Operation& operation, bool in_float32) const {
  return pass_.checks == Checks::all ||
         (pass_.checks == Checks::usual &&
          (operation.has_poles || (pass_.is_float16 && !in_float32)));
}

// Whether finite values have overflowed, and may be cured. Any other cause is noted.
bool ForwardWatch::has_overflowed(Call& call, const Operands& results, const Place& place) {
  const bool may_be_cured = cures_ && place.layer->float32_from == Layer::kNever;
  if (call.operation.kind == Operation::Kind::recurrent && pass_.is_float16 && may_be_cured) {
    // Its gates hide an infinite input until the backward pass.
    if (is_beyond_float16(call.operands.front().toTensor())) return true;
  }
  bool is_suspect = pass_.checks == Checks::all || call.operation.has_poles;
  for_each_float(results, [&](const at::Tensor& result) {
    is_suspect = is_suspect || result.scalar_type() == at::kHalf;
  });
  if (!is_suspect || are_finite(results)) return false;
  const ValueRange inputs(call.operands);
  const ValueRange range(results);
  if (!range.is_worse_than(inputs) || comes_from_mask(inputs, range, results)) return false;
  const bool is_overflow =
      pass_.is_float16 && !ValueRange(call.trial(/*in_float32=*/true)).is_worse_than(inputs);
  if (is_overflow && may_be_cured && !call.is_batch_norm()) return true;
  if (is_overflow && !cures_ && !std::exchange(has_warned_, true)) {
    warn(fmt::format("{} {} has overflowed float16, and amp.cure_overflows is false.",
                     call.operation.name, place.text()));
  }
  const char* what = range.has_nan ? kGaveNan : "gave an infinity";
  note_origin({&call.operation, place, is_overflow ? "overflowed float16" : what}, range.has_nan);
  return is_overflow && may_be_cured;
}

void ForwardWatch::note_origin(const Origin& origin, bool is_nan) {
  if (origins_[0].operation == nullptr) {
    origins_[0] = origin;
  } else if (is_nan && origins_[0].what != kGaveNan && origins_[1].operation == nullptr) {
    origins_[1] = origin;
  }
}

std::string ForwardWatch::take_origin() {
  std::string text;
  for (const Origin& origin : std::exchange(origins_, {})) {
    if (origin.operation == nullptr) break;
    text += fmt::format("{}{} {} {}", text.empty() ? "in the forward pass, " : " and then ",
                        origin.operation->name, origin.place.text(), origin.what);
  }
  return text;
}

std::string ForwardWatch::Place::text() const {
  if (module != nullptr && !module->empty()) return fmt::format("in '{}'", *module);
  if (layer->name == kInputsLayer) return "before the first layer";
  return fmt::format("{} '{}'", is_layers_own ? "in" : "after", layer->name);
}

void ForwardWatch::attach(const torch::nn::Module& model, const std::vector<std::string>& keep_fp32,
                          const MasterWeights& masters, bool cures) {
  float32_layers_.attach(model, keep_fp32);
  masters_ = &masters;
  rules_ = {masters.narrow_type(), !keep_fp32.empty()};
  cures_ = cures;
}

void ForwardWatch::adopt(const std::string& names) {
  if (names.empty() || !cures_) return;
  float32_layers_.adopt(names, pass_.operations);
  rules_.has_float32_layers = !float32_layers_.empty();
}

bool ForwardWatch::is_float16(c10::Device device) const {
  return rules_.narrow == at::kHalf ||
         (at::autocast::is_autocast_enabled(device.type()) &&
          at::autocast::get_autocast_dtype(device.type()) == at::kHalf);
}

void ForwardWatch::enter(ForwardScope& scope, Checks checks) {
  // The count of operations goes on, whatever pass this one interrupts.
  struct Guard {
    ~Guard() {
      outer.operations = watch.pass_.operations;
      watch.pass_ = outer;
      watch.float32_layers_.announce();
    }
    ForwardWatch& watch;
    Pass outer;
  };
  scope.enter<Guard>(*this, pass_);
  // What an evaluation has found is no cause of a training step's failure.
  const bool has_gradients = c10::GradMode::is_enabled();
  if (pass_.layer == nullptr && std::exchange(had_gradients_, has_gradients) != has_gradients &&
      has_gradients)
    origins_ = {};
  pass_ = {&float32_layers_.layers().inputs(),
           pass_.operations,
           checks,
           is_float16(scope.device()),
           has_gradients,
           /*uses_masters=*/rules_.narrow == at::kHalf && float32_layers_.count() > 0 &&
               masters_->settings().master_weights};
  const bool has_work = checks != Checks::none || rules_.narrow || rules_.has_float32_layers;
  intercept(scope, has_work ? this : nullptr);
}

std::function<void(ForwardScope&)> ForwardWatch::bookmark() {
  Pass then = pass_;
  then.checks = Checks::none;
  return [this, then](ForwardScope& scope) {
    scope.enter<Assignment<Pass>>(pass_, then);
    intercept(scope, this);
  };
}

}  // namespace fulmen::detail
