#include "support/program.h"

namespace fulmen::test {
namespace {

class Report : public testing::Test {
 protected:
  struct Step {
    double train_loss;
    double grad_norm = 0.5;
    double loss_scale = 1024;
    double lr = 0.1;
    bool skipped = false;
  };

  // A run of steps that are healthy until `change` has had its say.
  fs::path write_run(const std::string& name, const std::function<void(Step&, int)>& change,
                     const std::string& config = "trainer: {gradient_clip_val: 1}",
                     int steps = 100) const {
    std::ostringstream rows;
    rows << "step,epoch,lr,grad_norm,loss_scale,step_skipped,train_loss\n";
    for (int number = 0; number < steps; ++number) {
      Step step{1 + 10.0 / (10 + number)};
      if (change) change(step, number);
      rows << number << ",0," << step.lr << ',' << step.grad_norm << ',' << step.loss_scale << ','
           << step.skipped << ',' << step.train_loss << '\n';
    }
    folder.write(name + "/config.yaml", config);
    return folder.write(name + "/metrics.csv", rows.str()).parent_path();
  }

  Result report(std::vector<std::string> words) const {
    words.insert(words.begin(), {"report", "--output", folder / "page.html"});
    return run(words);
  }
  std::string page_on(const std::vector<std::string>& runs) const {
    EXPECT_TRUE(succeeded(report(runs)));
    return read_text(folder / "page.html");
  }
  std::string findings_on(const std::function<void(Step&, int)>& change) const {
    return report({write_run("run", change)}).out;
  }

  TempDir folder;
};

TEST_F(Report, DrawsAHealthyRunAndFindsNothing) {
  const std::string page = page_on({write_run("run", {})});
  for (const char* part :
       {"Nothing stands out", ">Losses<", ">Learning rate<", "clip at 1<", ">Loss scale<"})
    EXPECT_THAT(page, HasSubstr(part));
  for (const char* part : {"<script", "src=", "href=", "class=\"marks\"", "nan"})
    EXPECT_THAT(page, Not(HasSubstr(part)));
}

TEST_F(Report, SaysInWordsWhatLooksWrong) {
  EXPECT_THAT(findings_on([](Step& step, int number) { step.grad_norm = number < 98 ? 3 : 0.5; }),
              HasSubstr("98% of steps were clipped: the median norm is 3"));
  EXPECT_THAT(findings_on([](Step& step, int number) {
                step.skipped = number % 4 == 1;
                if (step.skipped) step.grad_norm = INFINITY;
              }),
              AllOf(HasSubstr("25% of steps were skipped (25 of 100)"), Not(HasSubstr("clipped"))));
  EXPECT_THAT(findings_on([](Step& step, int number) { step.loss_scale = number < 50 ? 1024 : 1; }),
              HasSubstr("The loss scale fell from 1024 to 1"));
  EXPECT_THAT(findings_on([](Step& step, int number) { step.train_loss *= number < 70 ? 1 : NAN; }),
              HasSubstr("'train_loss' was not finite in 30 of 100 rows, first at step 70"));
  EXPECT_THAT(findings_on([](Step& step, int number) { step.train_loss *= number < 80 ? 1 : 5; }),
              HasSubstr("'train_loss' has diverged"));
  EXPECT_THAT(findings_on([](Step& step, int /*number*/) {
                step = {.train_loss = 2, .grad_norm = 0, .lr = 0};
              }),
              AllOf(HasSubstr("has not fallen"), HasSubstr("was zero in 100%"),
                    HasSubstr("rate was 0 in 100%")));
  EXPECT_THAT(findings_on([](Step& step, int number) {
                step.skipped = number < 9 && number != 5;
                step.loss_scale = 1 << std::max(10, 20 - number);
              }),
              Not(HasSubstr("skipped")));
  EXPECT_THAT(report({write_run("short", {}, "amp: {}", 5)}).out, HasSubstr("5 row(s), too few"));
  folder.write("run/metrics.csv", "step,val_loss\n9,3\n19,1\n29,2\n");
  EXPECT_THAT(report({folder / "run"}).out, HasSubstr("'val_loss' was lowest at step 19"));
  folder.write("run/metrics.csv", "step,val_loss\n");
  folder.write("run/skipped_steps.csv", "step,loss_scale,reason\n0,64,a\n2,32,a\n");
  EXPECT_THAT(report({folder / "run"}).out, HasSubstr("Nothing was logged"));
  folder.write("run/skipped_steps.csv", "step,loss_scale,reason\n0,1,a\n");
  EXPECT_THAT(report({folder / "run"}).out, HasSubstr("1 step(s) were skipped before a row"));
}

TEST_F(Report, ShowsSkipsBetweenTheRowsTheLayersAndWhatDiffers) {
  for (const char* scale : {"1e9", "1"}) {
    ASSERT_TRUE(succeeded(
        run_in(folder, "fit", mlp_config(),
               {"--trainer.precision=16-mixed", "--amp.init_scale", scale,
                "--trainer.log_every_n_steps=20", "--trainer.callbacks+=GradientMonitor"})));
  }
  const std::string page = page_on({folder.path()});
  const std::string skips = std::to_string(
      std::ranges::count(read_text(folder / "version_0/skipped_steps.csv"), '\n') - 1);
  EXPECT_THAT(page, testing::ContainsRegex(
                        "version_0</td><td>16-mixed</td><td>0 to [0-9]+</td><td>" + skips + "<"));
  EXPECT_THAT(page, HasSubstr("class=\"marks\""));
  EXPECT_THAT(page, HasSubstr("<td>amp.init_scale</td>"));
  EXPECT_THAT(page, Not(HasSubstr("<td>trainer.precision</td>")));
  EXPECT_THAT(page, testing::ContainsRegex("<td>layers.1</td>[^b]*<b>[1-9]"));
}

TEST_F(Report, FindsGradientsThatVanishInFloat16Only) {
  folder.write("run/metrics.csv",
               "step,gradients/a/zeros,gradients/a/headroom,gradients/b/zeros,gradients/b/"
               "headroom\n0,0.8,38,0.9,5\n");
  folder.write("run/config.yaml", "trainer: {precision: 16-mixed}");
  EXPECT_THAT(report({folder / "run"}).out, HasSubstr("in 1 layer(s); in 'a', 80%"));
  folder.write("run/config.yaml", "trainer: {precision: bf16-mixed}");
  EXPECT_THAT(report({folder / "run"}).out, Not(HasSubstr("vanish")));
}

TEST_F(Report, KeepsUsersNamesAsText) {
  const fs::path first = write_run("<i>&'", {}, "model: {'<i>': '<i>'}");
  const fs::path second = write_run("other", {});
  folder.write("other/metrics.csv",
               "step,<i>loss,\"'=<i>,\"\"a\n\xFF\",gradients/<i>/norm\n0,nan,1,1\n1,1,2,2\n");
  folder.write("other/skipped_steps.csv", "step,loss_scale,reason\n1,1,<i>\n");
  const std::string page = page_on({first, second});
  EXPECT_THAT(page, Not(HasSubstr("<i>")));
  EXPECT_THAT(page, HasSubstr("&#60;i&#62;&#38;&#39;"));
  EXPECT_THAT(page, HasSubstr(">=&#60;i&#62;,&#34;a\n\xEF\xBF\xBD<"));
}

TEST_F(Report, StaysSmallOnManyStepsAndKeepsALoneSpike) {
  const std::string page = page_on({write_run(
      "long", [](Step& step, int number) { step.grad_norm = number == 54321 ? 2e6 : 0.5; },
      "amp: {}", 200'000)});
  EXPECT_LT(page.size(), 100'000);
  EXPECT_THAT(page, AllOf(HasSubstr(">1000000<"), HasSubstr("reached 2e+06")));
}

TEST_F(Report, ReadsARunThatIsStillWritingAndRefusesWhatIsNone) {
  folder.write("live/metrics.csv", "\xEF\xBB\xBFloss,step\r\n2,0\r\n1,1\r\n0.");
  EXPECT_THAT(page_on({folder / "live"}), HasSubstr("<td>0 to 1</td>"));
  const auto error_on = [&](const std::string& rows) {
    const Result result = report({folder.write("bad/metrics.csv", rows).parent_path()});
    EXPECT_EQ(result.status, 2);
    return result.err;
  };
  EXPECT_THAT(error_on("step,loss\n0,1\n1,high\n"),
              HasSubstr("metrics.csv:3: 'loss' holds 'high'"));
  EXPECT_THAT(error_on("step,loss\n0\n"), HasSubstr("metrics.csv:2: the row has 1 cells"));
  EXPECT_THAT(error_on(""), HasSubstr("there is no column 'step'"));
  EXPECT_THAT(report({folder / "none"}).err, HasSubstr("does not exist"));
  EXPECT_THAT(report({}).err, HasSubstr("fulmen report RUN_DIR..."));
  EXPECT_EQ(report({folder / "live", "--output", folder / "live/metrics.csv"}).status, 2);
  EXPECT_THAT(read_text(folder / "live/metrics.csv"), HasSubstr("loss,step"));
}

}  // namespace
}  // namespace fulmen::test
