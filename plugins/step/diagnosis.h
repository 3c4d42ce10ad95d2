#pragma once

#include <fulmen/backend/device/transfer.h>
#include <fulmen/distributed/group.h>
#include <fulmen/precision/forward_watch.h>

namespace fulmen::detail {

/// Why gradients are not finite.
struct Cause {
  /// "" if it is not known.
  std::string text;
  /// The loss was not finite either, so no loss scale can help.
  bool is_in_loss = false;
};

/// Finds out why gradients are not finite, and so decides how closely passes are watched. On a GPU
/// that costs waits, so only its first pass is watched, and those after a failure.
class Diagnosis {
 public:
  /// Names a sample of the batch that is not finite, or gives "". Infinities count on request.
  using DataCheck = std::function<std::string(bool with_infinities)>;

  explicit Diagnosis(ForwardWatch& watch) : watch_(watch) {}

  ForwardWatch::Checks checks_for(c10::Device device, bool is_float16) const;
  /// Whether a GPU checks passes without gradients, in float16.
  bool watches_evaluation = true;
  /// An evaluation has given a value that is not finite, so all later ones are checked.
  void distrust_evaluation() { distrusts_evaluation_ = true; }

  /// Before a training batch's forward pass.
  void set_batch(DataCheck check);
  /// Ahead of the loss's backward pass.
  void follow(const at::Tensor& loss);
  void end_window() {
    ended_.clear();
    ended_.swap(open_);
  }

  /// `is_late` asks about the window that has ended.
  Cause cause(bool is_late);
  /// The same for the open window, and the same on all ranks, which must all call it.
  Cause cause_on_any_rank(Group& group);
  /// Once the loss scale has had its update for the window that has ended.
  void conclude(bool has_failed, bool scale_may_help);
  /// The latest cause, once. Rank 0 speaks for the others.
  std::string take_news() { return std::exchange(news_, ""); }

  State state_dict() const;
  void load_state_dict(const State& state);

 private:
  struct Pass {
    /// Empty on a CPU, where `was_finite` is known at once.
    Readback loss;
    bool was_finite = true;
    std::shared_ptr<DataCheck> data;
    std::string forward_origin;
    /// The backward pass fills it in.
    std::shared_ptr<std::string> backward_origin;
    int64_t number = 0;
    size_t float32_layers = 0;

    bool is_on_cpu() const { return loss.is_empty(); }
    bool has_finite_loss() const { return is_on_cpu() ? was_finite : is_finite(loss.wait()); }
  };

  bool is_watched() const { return watched_from_ <= passes_ && passes_ < watched_until_; }

  ForwardWatch& watch_;
  std::shared_ptr<DataCheck> data_;
  std::vector<Pass> open_;
  std::vector<Pass> ended_;
  int64_t passes_ = 0;
  int64_t watched_from_ = 0;
  int64_t watched_until_ = 0;
  size_t layers_before_watch_ = 0;
  bool is_resumed_ = false;
  bool distrusts_evaluation_ = false;
  bool blames_data_ = false;
  bool is_unexplained_ = false;
  std::string news_;
};

}  // namespace fulmen::detail
