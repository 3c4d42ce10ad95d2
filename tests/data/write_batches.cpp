// The fulmen program with one more model, which learns nothing and saves the batches that it gets.
// The Python tests compare those, and their metrics, with what Python's libraries give.
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/data/answer_data.h>
#include <fulmen/fulmen.h>
#include <fulmen/trainer/metric_set.h>

namespace {

class Recorder : public fulmen::Module {
 public:
  struct Options {
    /// Unset, nothing is kept.
    std::optional<std::filesystem::path> path;
    bool is_encoder_decoder = false;
    fulmen::MetricSetOptions scores;

    void describe(fulmen::Schema& schema) {
      schema.field("path", path, "Gets each batch as SPLIT.INDEX.NAME");
      schema.field("is_encoder_decoder", is_encoder_decoder,
                   "Asks for the batches of such a model");
      scores.describe(schema);
    }
  };

  explicit Recorder(const Options& options)
      : path_(options.path),
        is_encoder_decoder_(options.is_encoder_decoder),
        metrics_(options.scores) {}

  void setup(fulmen::Context& context, fulmen::Stage /*stage*/) override {
    if (is_encoder_decoder_)
      dynamic_cast<fulmen::detail::AnswerData&>(context.data()).serve_encoder_decoder();
  }
  fulmen::Loss training_step(const fulmen::Batch& batch, int64_t /*index*/) override {
    record("train", batch);
    return weight_.sum();
  }
  void validation_step(const fulmen::Batch& batch, int64_t /*index*/) override {
    record("val", batch);
  }
  void test_step(const fulmen::Batch& batch, int64_t /*index*/) override { record("test", batch); }
  fulmen::Batch predict_step(const fulmen::Batch& batch, int64_t /*index*/) override {
    record("predict", batch);
    return {};
  }
  fulmen::Optimizers configure_optimizers() override {
    return std::make_unique<fulmen::SGD>(parameters());
  }
  void teardown(fulmen::Context& context, fulmen::Stage /*stage*/) override {
    if (path_ && context.is_global_zero()) fulmen::write_safetensors(*path_, batches_);
  }

 private:
  void record(const std::string& split, const fulmen::Batch& batch) {
    if (metrics_.has_any(split)) metrics_.log(*this, split, batch["x"], batch["y"]);
    if (!path_ || context().sanity_checking()) return;
    const std::string start = split + "." + std::to_string(counts_[split]++) + ".";
    for (const auto& [name, tensor] : batch) batches_.set_tensor(start + name, tensor.clone());
  }

  std::optional<std::filesystem::path> path_;
  bool is_encoder_decoder_;
  fulmen::MetricSet metrics_;
  at::Tensor weight_ = register_parameter("weight", at::zeros({1}));
  fulmen::State batches_;
  std::map<std::string, int64_t> counts_;
};

}  // namespace

int main(int argc, char** argv) { return fulmen::App().add<Recorder>("Recorder").run(argc, argv); }
