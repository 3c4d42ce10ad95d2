#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <fulmen/distributed/message.h>
#include <fulmen/plugins/step/diagnosis.h>
#include <fulmen/precision/graph_nodes.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

namespace fulmen::detail {
namespace {

// The batches that are watched after a failure, since only some may cause it.
constexpr int64_t kWatchedPasses = 200;
// The same for a loss whose cause is unknown, which may be an overflow of one sample in an epoch.
constexpr int64_t kPassesToFindCause = 5000;

// "SqrtBackward0" says which operation it is, and a custom function has its class's name.
std::string name_of(const torch::autograd::Node& node) {
  const std::string name = node.name();
  const size_t start = name.find('<');
  return start == std::string::npos ? name : name.substr(start + 1, name.rfind('>') - start - 1);
}

std::shared_ptr<std::string> watch_backward(const at::Tensor& loss,
                                            const std::map<uint64_t, ForwardWatch::Place>& places) {
  using Gradients = torch::autograd::variable_list;
  auto origin = std::make_shared<std::string>();
  for_each_node(loss, [&](torch::autograd::Node& node) {
    // A parameter's node outlives the pass.
    if (node.num_outputs() == 0) return;
    const auto after = places.upper_bound(node.sequence_nr());
    std::string where = name_of(node);
    if (after != places.begin()) where += " " + std::prev(after)->second.text();
    node.add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
        [origin, where](const Gradients& results, const Gradients& /*given*/) {
          const auto bad =
              origin->empty() ? std::ranges::find_if_not(results, is_finite) : results.end();
          if (bad != results.end()) {
            *origin = fmt::format("in the backward pass, {} gave {}", where,
                                  ValueRange(*bad).has_nan ? "NaN" : "an infinity");
          }
          return results;
        }));
  });
  return origin;
}

}  // namespace

ForwardWatch::Checks Diagnosis::checks_for(c10::Device device, bool is_float16) const {
  using enum ForwardWatch::Checks;
  const bool trains = c10::GradMode::is_enabled();
  if (trains && is_watched()) return all;
  if (device.is_cpu()) return usual;
  if (!is_float16) return none;
  if (trains) return passes_ == 0 && !is_resumed_ ? usual : none;
  return watches_evaluation || distrusts_evaluation_ || watch_.float32_layers().count() > 0 ? usual
                                                                                            : none;
}

void Diagnosis::set_batch(DataCheck check) {
  data_ = std::make_shared<DataCheck>(std::move(check));
  watch_.take_origin();
}

void Diagnosis::follow(const at::Tensor& loss) {
  const size_t layers = watch_.float32_layers().count();
  Pass pass{.loss = loss.is_cpu() ? Readback() : Readback(loss),
            .was_finite = !loss.is_cpu() || is_finite(loss),
            .data = data_,
            .forward_origin = watch_.take_origin(),
            .number = passes_,
            .float32_layers = layers};
  const auto places = watch_.take_places();
  if (is_watched()) pass.backward_origin = watch_backward(loss, places);
  // The cure was what the watch was for.
  if (is_watched() && layers > layers_before_watch_) watched_until_ = 0;
  ++passes_;
  // A long window must not hold all its batches.
  if (pass.is_on_cpu() && !open_.empty() && !open_.back().backward_origin &&
      open_.back().has_finite_loss())
    open_.pop_back();
  open_.push_back(std::move(pass));
}

Cause Diagnosis::cause(bool is_late) {
  const std::vector<Pass>& passes = is_late ? ended_ : open_;
  const auto in_data = [](const Pass& pass, bool with_infinities) {
    return pass.data ? (*pass.data)(with_infinities) : "";
  };
  const auto both = [](const std::string& data, const std::string& origin) {
    return data + (data.empty() || origin.empty() ? "" : ", and ") + origin;
  };
  news_.clear();
  const auto failed = std::ranges::find_if_not(passes, &Pass::has_finite_loss);
  if (failed == passes.end()) {
    for (auto pass = passes.begin(); pass != passes.end() && news_.empty(); ++pass)
      news_ = both(in_data(*pass, false), pass->backward_origin ? *pass->backward_origin : "");
    return {news_};
  }
  news_ = in_data(*failed, /*with_infinities=*/false);
  const std::string infinite = news_.empty() ? in_data(*failed, /*with_infinities=*/true) : "";
  blames_data_ = !news_.empty() || !infinite.empty();
  // An infinity in the data may be a mask, so what has followed is named too.
  if (news_.empty()) news_ = both(infinite, failed->forward_origin);
  is_unexplained_ = news_.empty();
  if (is_unexplained_) news_ = "the loss is not finite either";
  return {news_, /*is_in_loss=*/true};
}

Cause Diagnosis::cause_on_any_rank(Group& group) {
  const Cause own = cause(/*is_late=*/false);
  news_.clear();
  const std::vector<std::string> all = group.exchange(
      "the cause of a skipped step", MessageWriter().text(own.text).number(own.is_in_loss).bytes());
  Cause best;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    MessageReader reader(all[rank]);
    const std::string text = reader.text();
    const bool is_in_loss = reader.number<bool>();
    if (text.empty() || best.is_in_loss || (!is_in_loss && !best.text.empty())) continue;
    best = {rank > 0 ? fmt::format("on rank {}, {}", rank, text) : text, is_in_loss};
  }
  return best;
}

void Diagnosis::conclude(bool has_failed, bool scale_may_help) {
  const std::vector<Pass>& passes = ended_;
  const int64_t count = std::exchange(is_unexplained_, false) ? kPassesToFindCause : kWatchedPasses;
  if (std::exchange(blames_data_, false) || !has_failed || passes.empty()) return;
  const Pass& last = passes.back();
  const size_t layers = watch_.float32_layers().count();
  const bool is_ordinary = scale_may_help && std::ranges::all_of(passes, &Pass::has_finite_loss);
  if (layers > last.float32_layers || (is_ordinary && !last.is_on_cpu())) return;
  // A GPU's next pass is mostly under way. To leave it out always makes a resumed run alike.
  if (watched_until_ <= passes_) watched_from_ = last.number + (last.is_on_cpu() ? 1 : 2);
  watched_until_ =
      is_ordinary ? std::max(watched_until_, last.number + 2) : last.number + 2 + count;
  layers_before_watch_ = layers;
}

State Diagnosis::state_dict() const {
  State state;
  if (distrusts_evaluation_) state.set_integer("distrusts_evaluation", 1);
  if (watched_until_ <= passes_) return state;
  state.set_integer("from", std::max<int64_t>(watched_from_ - passes_, 0));
  state.set_integer("until", watched_until_ - passes_);
  state.set_integer("layers", static_cast<int64_t>(layers_before_watch_));
  return state;
}

void Diagnosis::load_state_dict(const State& state) {
  is_resumed_ = true;
  distrusts_evaluation_ = state.contains("distrusts_evaluation");
  watched_until_ = 0;
  if (!state.contains("until")) return;
  watched_from_ = passes_ + state.integer("from");
  watched_until_ = passes_ + state.integer("until");
  layers_before_watch_ = state.integer("layers");
}

}  // namespace fulmen::detail
