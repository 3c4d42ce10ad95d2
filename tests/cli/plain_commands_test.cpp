// The commands that take no config. read_back.py and package.sh put their output to use.
#include <nlohmann/json.hpp>
#include <torch/version.h>

#include "support/process.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

TEST(Version, NamesLibTorchAndTheKernelsInUse) {
  const Result result =
      Process({"--version"}, "export ATEN_CPU_CAPABILITY=default OMP_NUM_THREADS=1").wait();
  ASSERT_TRUE(succeeded(result));
  EXPECT_THAT(result.out,
              AllOf(testing::StartsWith("fulmen 0."), HasSubstr("\nLibTorch " TORCH_VERSION "\n"),
                    HasSubstr("CPU kernels: portable, on 1 thread"),
                    HasSubstr("not products or convolutions")));
}

struct OwnBell : Callback {
  struct Options {
    double volume = 0.5;
    void describe(Schema& schema) {
      schema.field("volume", volume, "How \"loud\"").min(0).below(1);
    }
  };
  explicit OwnBell(const Options& /*options*/) {}
};

TEST(List, ShowsAProgramsOwnClassesAndNarrowsToASection) {
  App app;
  app.add<OwnBell>("OwnBell", "Rings");
  EXPECT_THAT(run({"list"}, app).out, AllOf(HasSubstr("OwnBell"), HasSubstr("AdamW")));
  EXPECT_THAT(run({"list", "callbacks"}, app).out,
              AllOf(HasSubstr("Rings"), Not(HasSubstr("AdamW"))));
  const Result misspelled = run({"list", "calbacks"});
  EXPECT_EQ(misspelled.status, 2);
  EXPECT_THAT(misspelled.err, HasSubstr("Did you mean 'callbacks'?"));
}

TEST(JsonSchema, DescribesAProgramsOwnOptions) {
  const auto schema =
      nlohmann::json::parse(run({"schema"}, App().add<OwnBell>("OwnBell", "Rings")).out);
  nlohmann::json volume;
  for (const auto& rule : schema.at("definitions").at("callbacks").at("allOf")) {
    const auto& arguments = rule.at("then").at("properties").at("init_args");
    if (arguments.at("description") == "Rings") volume = arguments.at("properties").at("volume");
  }
  EXPECT_EQ(volume.at("description"), "How \"loud\"");
  EXPECT_EQ(volume.at("default"), 0.5);
  EXPECT_EQ(volume.at("minimum"), 0);
  EXPECT_EQ(volume.at("exclusiveMaximum"), 1);
}

TEST(Init, WritesAProjectAndQuotesItsFolderInTheCommands) {
  const TempDir outer;
  const Result result = run({"init", outer / "a/it's $HOME"});
  ASSERT_TRUE(succeeded(result));
  EXPECT_THAT(result.out,
              HasSubstr("  cd '" + outer.path().string() + R"(/a/it'\''s $HOME')" + "\n"));
  EXPECT_THAT(result.out, HasSubstr("-DCMAKE_BUILD_TYPE=Release"));
  for (const char* name : {"CMakeLists.txt", "callback.h", "config.yaml", "module.h"})
    EXPECT_EQ(read_text(outer / "a/it's $HOME" / name),
              read_text(source_path("cli/starter") / name));
}

TEST(Init, ReplacesNothingAndThenWritesNothing) {
  const TempDir folder;
  folder.write("module.h", "mine");
  const Result result = run({"init", folder.path()});
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, HasSubstr("module.h: is there already"));
  EXPECT_EQ(read_text(folder / "module.h"), "mine");
  EXPECT_FALSE(fs::exists(folder / "config.yaml"));
}

TEST(PlainCommands, SayHowTheyAreUsed) {
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{"init"}, "fulmen init DIR"},
      {{"init", "--force"}, "fulmen init DIR"},
      {{"schema", "out.json"}, "the command is: fulmen schema"},
      {{"--trainer.precision=16", "list"}, "'list' takes no options"},
      {{"shema"}, "Did you mean 'schema'?"}};
  for (const auto& [words, message] : cases) {
    const Result result = run(words);
    EXPECT_EQ(result.status, 2);
    EXPECT_THAT(result.err, HasSubstr(message));
  }
}

}  // namespace
}  // namespace fulmen::test
