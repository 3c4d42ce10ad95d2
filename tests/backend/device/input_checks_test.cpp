// What a CPU refuses, a GPU refuses in the same words, and before any checkpoint holds it.
#include <fulmen/backend/kernels/linear_cross_entropy.h>
#include <fulmen/metrics/regression.h>

#include "support/archives.h"
#include "support/data_files.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

class InputChecksOnDevice : public testing::Test {
 protected:
  // The last line of each device's error.
  std::vector<std::string> refusals(const std::string& archive,
                                    const std::map<std::string, at::Tensor>& rows,
                                    std::vector<std::string> words = {}) const {
    const fs::path config = config_for_archive(folder, archive_path(archive));
    write_tensors(folder / "rows.safetensors", rows);
    words.insert(words.end(), {"--trainer.num_sanity_val_steps=0", "--trainer.accelerator", ""});
    std::vector<std::string> lines;
    std::vector<bool> have_saved;
    for (const char* accelerator : {"cpu", "cuda"}) {
      words.back() = accelerator;
      const TempDir root;
      const Result result = run_in(root, "fit", config, words);
      have_saved.push_back(fs::exists(last_checkpoint(root)));
      EXPECT_EQ(result.status, 2) << result.err;
      lines.push_back(result.err.substr(result.err.rfind('\n', result.err.size() - 2)));
    }
    EXPECT_EQ(have_saved[1], have_saved[0]);
    return lines;
  }

  TempDir folder;
  at::Tensor tokens = at::ones({12, 5}, at::kLong);
};

TEST_F(InputChecksOnDevice, AClassMetricRefusesARealTarget) {
  for (const std::string metric : {"accuracy", "auroc"}) {
    for (const std::string option : {"--model.metrics=", "--model.train_metrics="}) {
      const std::vector<std::string> lines =
          refusals("classifier", {{"x", at::ones({12, 4})}, {"y", at::full({12}, 0.25)}},
                   {"--model=Mlp", "--model.sizes=[4, 1]", "--model.loss=mse", option + metric});
      EXPECT_THAT(lines[0], HasSubstr("got the label 0.25"));
      EXPECT_EQ(lines[1], lines[0]);
    }
  }
}

TEST_F(InputChecksOnDevice, AnExportedModelRefusesALabelOutOfRange) {
  const at::Tensor labels = tokens.clone();
  labels[9][3] = 7;
  const std::vector<std::string> lines = refusals("recurrent", {{"x", tokens}, {"y", labels}});
  EXPECT_THAT(lines[0], HasSubstr("Target 7 is out of bounds"));
  EXPECT_EQ(lines[1], lines[0]);
}

TEST_F(InputChecksOnDevice, AnExportedModelRefusesATokenOutOfRange) {
  const at::Tensor inputs = tokens.clone();
  inputs[9][3] = -1;
  for (const std::string& line : refusals("recurrent", {{"x", inputs}, {"y", tokens}}))
    EXPECT_THAT(line, AllOf(HasSubstr("failed in 'embedding'"), HasSubstr("out of range")));
}

TEST_F(InputChecksOnDevice, TheChunkedLossAndPerplexityRefuseATargetOutOfRange) {
  for (const int64_t rows : {2, 1024}) {
    Probe probe(1024);
    probe.step = [&](const Batch& batch, int64_t /*index*/) {
      return Loss(linear_cross_entropy(batch["g"].expand({rows, 1}), probe.w.unsqueeze(1),
                                       batch["g"].to(at::kLong).expand({rows})));
    };
    EXPECT_THAT(error_of<c10::Error>([&] { fit(probe, gradients_of({1, 1024, 1}), {}); }),
                HasSubstr("Target 1024 is out of bounds"));
  }
  Probe probe(3);
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    probe.log("perplexity", Perplexity(), probe.w.unsqueeze(0), batch["g"]);
    return Loss(probe.w.sum());
  };
  EXPECT_THAT(error_of<c10::Error>([&] { fit(probe, gradients_of({1, 3}), {}); }),
              HasSubstr("Target 3 is out of bounds"));
}

}  // namespace
}  // namespace fulmen::test
