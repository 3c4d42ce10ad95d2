#include <c10/core/InferenceMode.h>
#include <fulmen/core/text.h>
#include <fulmen/data/images/decoder.h>
#include <fulmen/data/text/tokenizer_writer.h>

#include <future>

#include "support/archives.h"
#include "support/noise.h"
#include "support/pictures.h"
#include "support/regression.h"
#include "support/tables.h"

namespace fulmen::test {
namespace {

using Cells = std::vector<std::string>;

// Without the header.
std::vector<Cells> rows_in(const fs::path& csv) {
  std::vector<Cells> rows;
  for (const std::string& line : detail::split(read_text(csv), '\n')) {
    if (!line.empty()) rows.push_back(detail::split(line, ','));
  }
  return {rows.begin() + 1, rows.end()};
}

class Predicting : public OnTable {
 protected:
  std::vector<Cells> by_command(const std::string& option, const std::string& value) const {
    fs::remove(inputs / "out.csv");
    EXPECT_TRUE(succeeded(from_last("predict", {option, value, "--output", inputs / "out.csv"})));
    return rows_in(inputs / "out.csv");
  }
  std::vector<Cells> by_command(const std::string& table) const {
    return by_command("--data.predict", inputs.write("new.csv", table));
  }
};

TEST_F(Predicting, RowsGiveWhatTheCommandGivesInEveryPrecision) {
  const std::vector<fulmen::Row> rows = {{{"weight", 12.5}, {"colour", "red"}},
                                         {{"weight", "40"}, {"colour", " Sky Blue"}},
                                         {{"weight", std::nullopt}, {"colour", "gr\u00FCn"}},
                                         {{"weight", 3}, {"colour", "mauve"}},
                                         {{"weight", -999}, {"colour", std::nullopt}}};
  for (const std::string& precision : precisions()) {
    SCOPED_TRACE(precision);
    fs::remove_all(root.path());
    ASSERT_TRUE(
        succeeded(fit_on(pets_csv(), {"--trainer.precision", precision, "--data.na_values=[-999]",
                                      "--trainer.callbacks=[EMAWeightAveraging]"})));
    const auto wanted =
        by_command("weight,colour\n12.5,red\n40, Sky Blue\n,gr\u00FCn\n3,mauve\n-999,\n");
    const Predictor model(last_of(root));
    const std::vector<Prediction> together = model.predict_rows(rows);
    ASSERT_EQ(together.size(), wanted.size());
    for (size_t row = 0; row < rows.size(); ++row) {
      EXPECT_EQ(together[row].label, wanted[row][1]);
      EXPECT_EQ(together[row].probabilities.at("yes"), std::stof(wanted[row][3]));
      // One row takes another path, and a product of another shape rounds otherwise.
      EXPECT_NEAR(model.predict_row(rows[row]).probabilities.at("yes"), std::stof(wanted[row][3]),
                  precision == "32-true" ? 1e-6 : 2e-3);
    }
  }
}

TEST_F(Predicting, ARegressionIsInItsOwnUnitsAndNeedsNoFileOfTheRun) {
  ASSERT_TRUE(succeeded(fit_on(pets_csv(), {"--data.target=weight"})));
  const auto wanted = by_command("colour,adopted\nred,yes\n");
  const TempDir elsewhere;
  fs::copy(last_of(root), elsewhere / "model.safetensors");
  fs::remove(inputs / "pets.csv");
  fs::remove_all(root.path());
  const Predictor model(elsewhere / "model.safetensors");
  const fulmen::Row row = {{"Colour", "red"}, {"adopted", "yes"}, {"name", "Rex"}};
  EXPECT_EQ(model.predict_row(row).value, std::stod(wanted[0][1]));
  EXPECT_EQ(model.predict_row(row).outputs["output"].item<double>(), std::stod(wanted[0][1]));
  EXPECT_FALSE(fs::exists(root.path()));
}

TEST_F(Predicting, BadInputIsRefusedAndDoesNoHarm) {
  ASSERT_TRUE(succeeded(fit_on(pets_csv())));
  const Predictor model("last", {}, {{"trainer.default_root_dir", root.path()}});
  const fulmen::Row good = {{"weight", 12.5}, {"colour", "red"}};
  const auto before = model.predict_row(good).probabilities;
  const auto refusal = [&](const std::vector<fulmen::Row>& rows) {
    return error_of<InputError>([&] { model.predict_rows(rows); });
  };
  EXPECT_THAT(refusal({{{"wieght", 1}, {"colour", "red"}}}), HasSubstr("Did you mean 'wieght'"));
  EXPECT_THAT(refusal({{{"weight", "3 kg"}, {"colour", "red"}}}),
              HasSubstr("'3 kg', which is no number"));
  EXPECT_THAT(refusal({{{"weight", INFINITY}, {"colour", "red"}}}),
              HasSubstr("cannot be computed"));
  EXPECT_THAT(refusal({good, {{"weight", 1}}}), HasSubstr("row 2: has other columns"));
  EXPECT_THAT(error_of([&] { model.predict_text("red"); }),
              HasSubstr("TableData, which takes no texts"));
  EXPECT_THAT(error_of([&] { model.predict({{"x", at::ones({1, 9})}}); }),
              HasSubstr("holds 9 values"));
  EXPECT_THAT(error_of([&] { Predictor{root.path()}; }), HasSubstr("is a folder"));
  EXPECT_THAT(error_of([&] { Predictor{root / "none.safetensors"}; }),
              HasSubstr("none.safetensors"));
  const c10::InferenceMode as_a_host_may;
  EXPECT_EQ(model.predict_row(good).probabilities, before);
}

TEST_F(Predicting, ACategoryIsKnownInAnyFormOrElseMarked) {
  std::string table = "size;tame;y\n";
  for (int row = 0; row < 40; ++row)
    table += std::string(row % 2 == 0 ? "0,1;" : "1,5;") + (row % 3 == 0 ? "yes;" : "no;") +
             std::to_string(row) + ",5\n";
  ASSERT_TRUE(succeeded(fit_on(table, {"--data.target=y", "--data.categorical=[size]"})));
  const Predictor model(last_of(root));
  const Prediction typed = model.predict_row({{"size", 0.1F}, {"tame", true}});
  EXPECT_EQ(typed.value, model.predict_row({{"size", "0,1"}, {"tame", "yes"}}).value);
  EXPECT_THAT(typed.unseen, IsEmpty());
  const auto ask = [&] {
    EXPECT_THAT(model.predict_row({{"size", 7}, {"tame", "no"}}).unseen, ElementsAre("size"));
  };
  EXPECT_THAT(stderr_of(ask), HasSubstr("value of 'size'"));
  EXPECT_EQ(stderr_of(ask), "");
}

TEST_F(Predicting, LastStaysWithTheRunsOfItsOwnKind) {
  ASSERT_TRUE(succeeded(fit_on(pets_csv())));
  Predictor model(last_of(root));
  ASSERT_TRUE(succeeded(fit_on(pets_csv(), {"--trainer.max_epochs=5"})));
  ASSERT_TRUE(succeeded(fit_on(pets_csv(), {"--data.target=weight"})));
  EXPECT_THAT(stderr_of([&] { model.update("last"); }), HasSubstr(last_of(root, 1).string()));
  const fulmen::Row row = {{"weight", 12.5}, {"colour", "red"}};
  EXPECT_EQ(model.predict_row(row).probabilities,
            Predictor(last_of(root, 1)).predict_row(row).probabilities);
}

TEST_F(Predicting, ThreadsGetTheSameAnswersThoughTheFileIsOverwritten) {
  ASSERT_TRUE(succeeded(fit_on(pets_csv(), {"--trainer.precision=O2"})));
  const Predictor model(last_of(root));
  root.write(last_of(root), "gone");
  const auto answers = [&] {
    std::vector<float> all(300);
    for (int weight = 0; weight < 300; ++weight)
      all[weight] =
          model.predict_row({{"weight", weight}, {"colour", "red"}}).probabilities.at("yes");
    return all;
  };
  const std::vector<float> alone = answers();
  EXPECT_EQ(stderr_of([&] {
              std::array<std::future<std::vector<float>>, 6> threads;
              for (auto& thread : threads) thread = std::async(std::launch::async, answers);
              for (auto& thread : threads) EXPECT_EQ(thread.get(), alone);
            }),
            "");
}

TEST_F(Predicting, PicturesGiveWhatTheCommandGives) {
  write_pictures(inputs / "train/night", 6, 0);
  write_pictures(inputs / "train/day", 6, 150);
  ASSERT_TRUE(succeeded(run_in(root, "fit", inputs.write("pictures.yaml", R"(model: Mlp
trainer: {max_epochs: 1}
data: {class_path: ImageFolderData, init_args: {train: train, size: 8}}
)"))));
  const Cells wanted = by_command("--data.predict", inputs / "train/day/0.png").at(0);
  const Predictor model(last_of(root));
  const std::string file = read_text(inputs / "train/day/0.png");
  const at::Tensor pixels = detail::Decoder::open(file)->decode({0, 0, 16, 12});
  for (const Picture& picture : {Picture(read_text(inputs / "train/day/0.png")), Picture(pixels),
                                 Picture(pixels.permute({2, 0, 1}))})
    EXPECT_EQ(model.predict_picture(picture).probabilities.at("day"), std::stof(wanted[2]));
  EXPECT_THAT(error_of([&] { model.predict_picture("0.png"); }), HasSubstr("and not its name"));
  EXPECT_THAT(error_of([&] { model.predict_pictures({file, file.substr(0, 300)}); }),
              HasSubstr("picture 2 cannot be read"));
  EXPECT_THAT(error_of([&] { model.predict_picture(pixels / 255); }), HasSubstr("not uint8"));
}

TEST_F(Predicting, AdaptersAnswerAsInTheCommand) {
  fs::create_directory(inputs / "bytes");
  detail::write_byte_vocabulary(inputs / "bytes");
  inputs.write("pairs.csv", "prompt,answer\nWhy?,Because.\nAnd then?,Nothing.\n");
  ASSERT_TRUE(
      succeeded(run_in(root, "fit",
                       inputs.write("lora.yaml", R"(trainer:
  max_epochs: 20
  precision: bf16-mixed
  save_frozen_weights: false
  callbacks: [{class_path: Lora, init_args: {target_modules: all-linear, r: 2}}]
data:
  class_path: PromptAnswerData
  init_args: {path: pairs.csv, val_fraction: 0, tokenizer: bytes, answer_end: "\n"}
optimizer: {class_path: AdamW, init_args: {lr: 0.03}}
model: {class_path: Exported, init_args: {max_new_tokens: 8, path: )" +
                                                     archive_path("llama").string() + "}}"))));
  const std::string wanted = from_last("predict", {}).out;
  const Predictor model(last_of(root));
  const auto answers = [&] {
    const auto all = model.predict_texts({"Why?", "And then?"});
    return all.at(0).text + "\n\n" + all.at(1).text + "\n\n";
  };
  auto other = std::async(std::launch::async, answers);
  EXPECT_EQ(answers(), wanted);
  EXPECT_EQ(other.get(), wanted);
}

TEST_F(Predicting, SamplesTheTextThatTheCommandSamples) {
  inputs.write("text.txt", pets_csv());
  ASSERT_TRUE(succeeded(run_in(root, "fit", inputs.write("gpt.yaml", R"(trainer: {max_steps: 2}
model: {class_path: Gpt, init_args: {n_layer: 1, n_head: 1, n_embd: 8, block_size: 8, max_new_tokens: 20}}
data: {class_path: TextData, init_args: {path: text.txt, block_size: 8, val_fraction: 0, prompts: [red]}}
)"))));
  const std::string wanted = from_last("predict", {}).out;
  const Noise noise;
  EXPECT_EQ(Predictor(last_of(root)).predict_text("red").text + "\n", wanted);
}

struct Served : Regression {
  Served() : Regression(0.5) {}
  Batch predict_step(const Batch& batch, int64_t /*index*/) override {
    return {{"y", second(at::dropout(first(batch["x"]).tanh(), dropout, is_training()))}};
  }
};

TEST(Snapshot, ServesWhileTheFitGoesOnAndChangesNoBitOfIt) {
  const TempDir root;
  const fs::path config = root.write("run.yaml", R"(seed_everything: 1
model: Served
trainer: {precision: 16-mixed, max_steps: 40, enable_checkpointing: false, logger: false}
)");
  const App app = App().add<Served>("Served");
  const Batch probe = regression_rows(0, 3);
  const auto train = [&](bool serves) {
    Experiment experiment = app.load(config);
    FitSession session = experiment.start_fit();
    Predictor model(session.snapshot(), app);
    const auto serve = [&](const std::stop_token& stop) {
      while (serves && !stop.stop_requested())
        EXPECT_TRUE(model.predict(probe)["y"].isfinite().all().item<bool>());
    };
    const std::array servers = {std::jthread(serve), std::jthread(serve)};
    for (int64_t batch = 0; session.is_running(); ++batch) {
      const at::Tensor now = session.context().predict(probe)["y"];
      if (serves) model.update(session.snapshot());
      session.train(regression_rows(4 * batch, 4 * batch + 4));
      EXPECT_TRUE(!serves || model.predict(probe)["y"].equal(now));
    }
    session.finish();
    return experiment.module<Served>().flat_weights();
  };
  const at::Tensor alone = train(false);
  const Noise noise;
  EXPECT_TRUE(train(true).equal(alone));
}

TEST(Snapshot, SaysWhatItNeedsToBuildTheModule) {
  Served module;
  Trainer trainer(quiet({.precision = "bf16-mixed"}));
  FitSession session = trainer.start_fit(module);
  session.train(regression_rows(0, 8));
  State snapshot = session.snapshot();
  EXPECT_THAT(error_of([&] { Predictor{snapshot}; }),
              HasSubstr("a function that builds the module"));
  const Predictor model(snapshot, [] { return std::make_unique<Served>(); });
  const Batch probe = regression_rows(0, 3);
  EXPECT_TRUE(model.predict(probe)["y"].equal(session.context().predict(probe)["y"]));
  snapshot.set_text("config", "model: {class_path: Served}");
  EXPECT_THAT(error_of([&] { Predictor{snapshot}; }), HasSubstr(R"(App().add<Served>("Served"))"));
}

TEST(Snapshot, ReleasedCheckpointsOpen) {
  for (const std::string name : {"format_1", "format_1_table", "format_1_callbacks", "format_3"}) {
    const fs::path path = source_path("tests/checkpoints/" + name + ".safetensors");
    const State weights = read_safetensors(path).part("model");
    const at::Tensor x = at::ones({1, weights.tensor("layers.0.weight").size(1)});
    EXPECT_TRUE(Predictor(path).predict({{"x", x}})["output"].isfinite().all().item<bool>())
        << name;
  }
}

}  // namespace
}  // namespace fulmen::test
