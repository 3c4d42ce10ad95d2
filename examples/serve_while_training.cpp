// One thread trains a surrogate of a simulation from YAML, while another serves its predictions:
//   serve_while_training examples/serve_while_training.yaml [PRECISION]
#include <fulmen/fulmen.h>
#include <torch/nn/modules/linear.h>

#include <future>
#include <iostream>

namespace {

// How far a ball flies, from its speed and its angle.
fulmen::Batch simulate(int64_t throws) {
  const auto x = torch::rand({throws, 2});
  const auto speed = x.narrow(1, 0, 1);
  const auto angle = x.narrow(1, 1, 1);
  return {{"x", x}, {"y", speed.square() * (3.1416 * angle).sin()}};
}

class Surrogate : public fulmen::Module {
 public:
  fulmen::Loss training_step(const fulmen::Batch& batch, int64_t /*index*/) override {
    return torch::mse_loss(distance(batch), batch["y"]);
  }
  fulmen::Batch predict_step(const fulmen::Batch& batch, int64_t /*index*/) override {
    return {{"y", distance(batch)}};
  }

 private:
  torch::Tensor distance(const fulmen::Batch& batch) { return output_(hidden_(batch["x"]).relu()); }

  torch::nn::Linear hidden_ = register_module("hidden", torch::nn::Linear(2, 64));
  torch::nn::Linear output_ = register_module("output", torch::nn::Linear(64, 1));
};

void train(fulmen::FitSession& session, fulmen::Predictor& served) {
  for (int64_t step = 1; session.train(simulate(64)); ++step) {
    if (step % 50 == 0) served.update(session.snapshot());
  }
  served.update(session.snapshot());
  session.finish();
}

double error_of(const fulmen::Predictor& served) {
  const fulmen::Batch request = simulate(256);
  return (served.predict(request)["y"] - request["y"]).abs().mean().item<double>();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.empty()) throw fulmen::InputError("Name the config, and perhaps a precision.");
  fulmen::Overrides overrides;
  if (words.size() > 1) overrides.emplace_back("trainer.precision", words[1]);

  const fulmen::App app = fulmen::App().add<Surrogate>("Surrogate");
  fulmen::Experiment experiment = app.load(words[0], overrides);
  fulmen::FitSession session = experiment.start_fit();
  fulmen::Predictor served(session.snapshot(), app);

  std::future<void> training = std::async(std::launch::async, [&] { train(session, served); });
  while (training.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready)
    std::cout << "Served a request, with an error of " << error_of(served) << '\n';
  training.get();
  std::cout << "The served model's error is now " << error_of(served) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
