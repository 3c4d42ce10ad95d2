// Compares every step and the final weights with Lightning's, on the cases in reference/cases.
#include <fulmen/core/formats/safetensors.h>

#include <cmath>

#include "support/ranks.h"

namespace fulmen::test {
namespace {

std::vector<std::string> case_names() {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(source_path("tests/reference/cases")))
    names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

double distance(const State& from, const State& to) {
  double total = 0;
  for (const auto& [name, tensor] : from.tensors())
    total = std::hypot(total, tensor.dist(to.tensor(name)).item<double>());
  return total;
}

class Reference : public testing::TestWithParam<std::string> {
 protected:
  Result run_on_two_ranks(const std::string& strategy) const {
    return Process(two_ranks({"fit", "--config", source / "config.yaml",
                              "--trainer.default_root_dir", folder.path(), "--data.batch_size=8"},
                             strategy),
                   "export OMP_NUM_THREADS=1")
        .wait();
  }
  void expect_lightnings_numbers(const std::string& version = "version_0") const;

  fs::path source = source_path("tests/reference/cases") / GetParam();
  TempDir folder;
};

INSTANTIATE_TEST_SUITE_P(Case, Reference, testing::ValuesIn(case_names()));

void Reference::expect_lightnings_numbers(const std::string& version) const {
  const std::map<std::string, double> tolerances = {{"fp32", 1e-4}, {"fp16", 1e-2}, {"bf16", 3e-2}};
  const double tolerance = tolerances.at(GetParam().substr(0, 4));
  const auto expected = rows_with(source / "expected/metrics.csv", "step_skipped");
  const auto actual = rows_with(folder / version / "metrics.csv", "step_skipped");
  ASSERT_EQ(column_of(actual, "step"), column_of(expected, "step"));
  const Row limits = {{"epoch", 0}, {"step_skipped", 0},       {"loss_scale", 1e-6},
                      {"lr", 1e-5}, {"train_loss", tolerance}, {"grad_norm", 3 * tolerance}};
  for (size_t step = 0; step < expected.size(); ++step) {
    for (const auto& [column, limit] : limits) {
      const double wanted = expected[step].at(column);
      if (!std::isfinite(wanted)) continue;
      EXPECT_NEAR(actual[step].at(column), wanted, limit * std::abs(wanted))
          << column << " at step " << step;
    }
  }

  const State end = read_safetensors(source / "expected/weights.safetensors");
  const State weights =
      read_safetensors(folder / version / "checkpoints/last.safetensors").part("model");
  EXPECT_LE(distance(end, weights),
            tolerance * distance(end, read_safetensors(source / "init.safetensors")));
}

TEST_P(Reference, AgreesWithLightning) {
  ASSERT_TRUE(succeeded(run_in(folder, "fit", source / "config.yaml")));
  expect_lightnings_numbers();
}

TEST_P(Reference, AgreesOnTwoRanksWithHalfTheBatchEach) {
  ASSERT_TRUE(succeeded(run_on_two_ranks("ddp")));
  expect_lightnings_numbers();
}

TEST_P(Reference, AgreesUnderZero) {
  ASSERT_TRUE(succeeded(run_on_two_ranks("zero")));
  expect_lightnings_numbers();
}

TEST_P(Reference, AgreesOnDeviceWithEitherKindOfKernels) {
  for (const char* kernels : {"aten", "cuda"}) {
    ASSERT_TRUE(succeeded(run_in(folder, "fit", source / "config.yaml",
                                 {"--trainer.accelerator", test_accelerator(),
                                  "--trainer.devices=1", "--trainer.update_kernels", kernels})));
  }
  expect_lightnings_numbers("version_0");
  expect_lightnings_numbers("version_1");
}

TEST(LightningsPrintedConfig, Runs) {
  const TempDir folder;
  ASSERT_TRUE(
      succeeded(run_in(folder, "fit", source_path("tests/reference/printed_by_lightning.yaml"),
                       {"--trainer.log_every_n_steps=1"})));
  const Row last = rows_with(folder / "version_0/metrics.csv", "lr-AdamW").back();
  EXPECT_EQ(last.at("epoch"), 2);
  EXPECT_NEAR(last.at("lr"), 0.00125, 1e-12);
}

}  // namespace
}  // namespace fulmen::test
