// Learns to balance a pole by DQN. The simulation owns the loop, and asks for one step of training
// after each of its own.
#include <fulmen/fulmen.h>
#include <torch/nn/modules/linear.h>

#include <cmath>
#include <random>

namespace {

// The system of Barto, Sutton and Anderson (1983), with the limits of Gymnasium's CartPole-v0.
struct CartPole {
  static constexpr int kLongest = 200;

  explicit CartPole(std::mt19937& random) {
    for (float& value : state) value = std::uniform_real_distribution(-0.05F, 0.05F)(random);
  }

  // Pushes the cart left (0) or right (1). Returns false once the pole has fallen.
  bool push(int64_t action) {
    auto& [x, speed, angle, spin] = state;
    const float pull =
        ((action == 1 ? 10.0F : -10.0F) + 0.05F * spin * spin * std::sin(angle)) / 1.1F;
    const float cosine = std::cos(angle);
    const float turn = (9.8F * std::sin(angle) - cosine * pull) / (2.0F / 3 - cosine * cosine / 22);
    state = {x + 0.02F * speed, speed + 0.02F * (pull - turn * cosine / 22), angle + 0.02F * spin,
             spin + 0.02F * turn};
    return std::abs(x) < 2.4F && std::abs(angle) < 0.2094F;
  }

  at::Tensor observation() const { return at::tensor(at::ArrayRef<float>(state)).unsqueeze(0); }

  std::array<float, 4> state{};
};

struct Network : torch::nn::Module {
  at::Tensor values(const at::Tensor& state) { return out(hidden(in(state).relu()).relu()); }

  torch::nn::Linear in = register_module("in", torch::nn::Linear(4, 64));
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(64, 64));
  torch::nn::Linear out = register_module("out", torch::nn::Linear(64, 2));
};

class Dqn : public fulmen::Module {
 public:
  Dqn() {
    for (const at::Tensor& weight : target_->parameters()) weight.set_requires_grad(false);
  }

  fulmen::Loss training_step(const fulmen::Batch& batch, int64_t /*index*/) override {
    const at::Tensor future = target_->values(batch["next"]).amax(1, /*keepdim=*/true);
    const at::Tensor chosen = online_->values(batch["state"]).gather(1, batch["action"]);
    return at::smooth_l1_loss(chosen, 1 + 0.99 * batch["is_up"] * future);
  }

  fulmen::Batch predict_step(const fulmen::Batch& batch, int64_t /*index*/) override {
    return {{"action", online_->values(batch["state"]).argmax(1)}};
  }

  void on_train_batch_start(fulmen::Context& context, const fulmen::Batch& /*batch*/,
                            int64_t /*index*/) override {
    if (context.global_step() % 100 != 0) return;
    for (const auto& weight : online_->named_parameters())
      target_->named_parameters()[weight.key()].copy_(weight->detach());
  }

  fulmen::Optimizers configure_optimizers() override {
    return std::make_unique<fulmen::Adam>(online_->parameters(), fulmen::AdamOptions{.lr = 1e-3});
  }

 private:
  std::shared_ptr<Network> online_ = register_module("online", std::make_shared<Network>());
  std::shared_ptr<Network> target_ = register_module("target", std::make_shared<Network>());
};

// Every step of the simulation so far.
class Replay {
 public:
  explicit Replay(int64_t capacity) : rows_(at::empty({capacity, 10})) {}

  void add(const at::Tensor& state, int64_t action, const at::Tensor& next, bool is_up) {
    const at::Tensor rest = at::tensor({static_cast<float>(action), is_up ? 1.0F : 0.0F});
    rows_[size_++] = at::cat({state[0], next[0], rest});
  }

  fulmen::Batch sample() const {
    const auto parts =
        rows_.index_select(0, at::randint(size_, {64}, at::kLong)).split({4, 4, 1, 1}, 1);
    return {{"state", parts[0]},
            {"next", parts[1]},
            {"action", parts[2].to(at::kLong)},
            {"is_up", parts[3]}};
  }

 private:
  at::Tensor rows_;
  int64_t size_ = 0;
};

}  // namespace

int main() {
  constexpr int64_t kMaxSteps = 100'000;
  fulmen::seed_everything(1);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the run is to be repeatable.
  Dqn dqn;
  Replay replay(kMaxSteps);
  fulmen::Trainer trainer({.accelerator = "cpu",
                           .max_steps = kMaxSteps,
                           .gradient_clip_val = 10,
                           .enable_checkpointing = false,
                           .enable_progress_bar = false,
                           .logger = false});
  fulmen::FitSession session = trainer.start_fit(dqn);

  int successes = 0;
  while (successes < 5 && session.is_running()) {
    CartPole pole(random);
    int length = 0;
    for (bool is_up = true; is_up && length < CartPole::kLongest && session.is_running();
         ++length) {
      const at::Tensor state = pole.observation();
      const double chance = 1 - static_cast<double>(session.context().global_step()) / 2000;
      const int64_t action =
          std::bernoulli_distribution(std::max(chance, 0.02))(random)
              ? static_cast<int64_t>(random() % 2)
              : session.context().predict({{"state", state}})["action"].item<int64_t>();
      is_up = pole.push(action);
      replay.add(state, action, pole.observation(), is_up);
      session.train(replay.sample());
    }
    successes = length == CartPole::kLongest ? successes + 1 : 0;
  }
  fulmen::print((successes == 5 ? "Balanced five times in a row, after " : "Not balanced after ") +
                std::to_string(session.context().global_step()) + " steps.");
  session.finish();
}
