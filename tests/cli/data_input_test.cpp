#include <fulmen/data/text/text_data.h>

#include "support/data_files.h"
#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

class DataInput : public testing::Test {
 protected:
  Result fit_on(const fs::path& file, std::vector<std::string> more = {}) const {
    more.insert(more.begin(), {"--data.train", file});
    return run_in(folder, "fit", mlp_config(), more);
  }
  fs::path rows(const at::Tensor& inputs, const at::Tensor& targets) const {
    return write_tensors(folder / "rows.safetensors", {{"x", inputs}, {"y", targets}});
  }
  static void expect_refused(const Result& result, const std::string& file,
                             const std::string& cause) {
    EXPECT_EQ(result.status, 2) << cause;
    EXPECT_THAT(result.err, testing::ContainsRegex("(" + file + "[^\n]*" + cause + "|" + cause +
                                                   "[^\n]*" + file + ")"));
  }

  TempDir folder;
  at::Tensor x = at::arange(20 * 49).remainder(3).view({20, 49}).to(at::kFloat);
  at::Tensor y = at::arange(20).remainder(10);
};

TEST_F(DataInput, ThatDoesNotFitIsRefusedWithItsFileAndCause) {
  const auto expect = [](const Result& result, const char* cause) {
    expect_refused(result, "rows.safetensors", cause);
  };
  expect(fit_on(folder.write("rows.safetensors", "")), "it is empty");
  expect(fit_on(folder.write("rows.safetensors", read_text(rows(x, y)).substr(0, 900))), "cut off");
  expect(fit_on(rows(x, y.slice(0, 1))), "'y' has 19 rows, but 'x' has 20");
  expect(fit_on(rows(x.slice(0, 0, 0), y.slice(0, 0, 0))), "'x' is empty");
  expect(fit_on(rows(x.slice(1, 1), y)), "starts with 49, but each sample of 'x' holds 48");
  expect(fit_on(rows(x, at::zeros({20, 3}))), "ends with 10, but each sample of 'y' holds 3");
  expect(fit_on(rows(x, y + 1)), "the label 10");
  expect(fit_on(rows(x, y - 1)), "the label -1");
  expect(fit_on(rows(x, y + 0.5)), "the label 0.5");
  expect(fit_on(write_tensors(folder / "rows.safetensors", {{"x", x}})), "reads 'y'");
  expect_refused(fit_on(rows(x, y), {"--data.val",
                                     write_tensors(folder / "held-out", {{"x", x}, {"y", y + 5}})}),
                 "held-out", "the label 10");
}

TEST_F(DataInput, OfAnyTypeTrainsAlike) {
  int version = 0;
  for (const auto type : {at::kFloat, at::kDouble, at::kHalf, at::kInt, at::kByte}) {
    ASSERT_TRUE(succeeded(fit_on(rows(x.to(type), y.to(type))))) << type;
    EXPECT_THAT(differences(read_safetensors(last_of(folder)).part("model"),
                            read_safetensors(last_of(folder, version++)).part("model")),
                IsEmpty());
    EXPECT_TRUE(succeeded(fit_on(rows(x.to(type).view({20, 1, 7, 7}), y.to(type)),
                                 {"--model=ResNet", "--model.depth=8", "--model.in_channels=1",
                                  "--weights_path=null", "--trainer.fast_dev_run=1"})))
        << type;
  }
}

TEST_F(DataInput, ThatIsTooLittleTextOrACutImageFileIsRefused) {
  const auto fit_with = [&](const std::string& model, const std::string& data,
                            const fs::path& path) {
    return run({"fit", "--model", model, "--data", data, "--data.path", path,
                "--trainer.max_steps=1", "--trainer.default_root_dir", folder.path()});
  };
  expect_refused(fit_with("Gpt", "TextData", folder.write("t.txt", "")), "t.txt", "empty");
  expect_refused(fit_with("Gpt", "TextData", folder.write("t.txt", "too short")), "t.txt",
                 "a block needs 65");
  const std::string images = idx_bytes(at::zeros({20, 6, 6}, at::kByte));
  folder.write("train-labels", idx_bytes(y.add(1).to(at::kByte)));
  for (const size_t size : {0, 6, 100}) {
    folder.write("train-images", images.substr(0, size));
    expect_refused(fit_with("ResNet", "IdxData", folder.path()), "train-images", "cut off");
  }
  folder.write("train-images", images);
  expect_refused(fit_with("ResNet", "IdxData", folder.path()), "train-labels", "the label 10");
}

std::string text_of(TextData& data) {
  const at::Tensor tokens = data.val_dataloader().value().next().value()["y"].flatten();
  const at::Tensor bytes = tokens.masked_select(tokens.ge(0)).to(at::kByte);
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
}

// The small one is held in memory, and the large one mapped.
TEST(TextFile, ReadsAlikeInAnyEncodingAndAtAnySize) {
  using namespace std::string_literals;
  const std::vector<std::array<std::string, 2>> forms = {
      {"", "a\xC3\xA9\xF0\x9F\x98\x80\n\n"},
      {"\xEF\xBB\xBF", "a\xC3\xA9\xF0\x9F\x98\x80\r\n\r\n"},
      {"", "a\xC3\xA9\xF0\x9F\x98\x80\r\r"},
      {"\xFF\xFE", "a\0\xE9\0\x3D\xD8\0\xDE\r\0\n\0\n\0"s},
      {"\xFE\xFF", "\0a\0\xE9\xD8\x3D\xDE\0\0\n\0\n"s}};
  for (const int copies : {4, 500'000}) {
    std::string clean;
    for (const auto& [mark, line] : forms) {
      const TempDir folder;
      std::string bytes = mark;
      for (int copy = 0; copy < copies; ++copy) bytes += line;
      if (clean.empty()) clean = bytes;
      TextData data({.path = folder.write("t.txt", bytes),
                     .block_size = 4,
                     .val_fraction = 0.75,
                     .loader = {.batch_size = 1 << 20}});
      EXPECT_TRUE(text_of(data) == clean.substr(clean.size() / 4))
          << copies << testing::PrintToString(line);
    }
  }
}

TEST(TextFile, ThatIsLargeIsMappedAndMayNotShrink) {
  const TempDir folder;
  folder.write("a.txt", "small");
  const fs::path large = folder.write("b.txt", std::string(5'000'000, 'x') + "large");
  folder.write("c.txt", "end");
  TextData data({.path = folder.path(), .block_size = 4, .val_fraction = 9 / 5'000'013.0});
  EXPECT_EQ(text_of(data), "xlargeend");
  EXPECT_THAT(read_text("/proc/self/maps"), HasSubstr(large.string()));
  fs::resize_file(large, 10);
  EXPECT_THAT(error_of<InputError>([&] { text_of(data); }), HasSubstr("b.txt: has become shorter"));
}

}  // namespace
}  // namespace fulmen::test
