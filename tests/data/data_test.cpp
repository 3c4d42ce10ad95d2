#include <fulmen/core/formats/safetensors.h>
#include <fulmen/data/tensor_data.h>
#include <fulmen/data/text/text_data.h>
#include <fulmen/data/torch_dataset.h>
#include <torch/data/datasets.h>
#include <torch/data/transforms/stack.h>

#include <numeric>
#include <thread>

#include "support/errors.h"
#include "support/files.h"

namespace fulmen::test {
namespace {

using Values = std::vector<int64_t>;

Values drain(DataLoader& loader, const char* name = "x") {
  Values values;
  while (const auto batch = loader.next()) {
    const at::Tensor flat = (*batch)[name].flatten().to(at::kLong).contiguous();
    values.insert(values.end(), flat.data_ptr<int64_t>(), flat.data_ptr<int64_t>() + flat.numel());
  }
  return values;
}

Values all_of(std::optional<DataLoader> loader, const char* name = "x") {
  return loader ? drain(*loader, name) : Values();
}

DataLoader counting(int64_t size, const DataLoaderOptions& options) {
  return DataLoader({{"x", at::arange(size)}}, options);
}

TEST(DataLoader, KeepsOrDropsAShortLastBatch) {
  EXPECT_THAT(all_of(counting(5, {.batch_size = 2})), ElementsAre(0, 1, 2, 3, 4));
  EXPECT_THAT(all_of(counting(5, {.batch_size = 2, .drop_last = true})), ElementsAre(0, 1, 2, 3));
}

TEST(DataLoader, ShufflesEachSampleOnceAtAnySize) {
  for (const int64_t size : {1, 2, 3, 63, 64, 65, 1000, 4097}) {
    Values order = all_of(counting(size, {.batch_size = 7, .shuffle = true, .seed = size}));
    std::ranges::sort(order);
    EXPECT_EQ(order, all_of(counting(size, {.batch_size = size})));
  }
}

TEST(DataLoader, ShufflesBySeedAndEpochAlone) {
  const auto order = [](uint64_t seed, int64_t epoch, int64_t prefetch) {
    DataLoader loader =
        counting(50, {.batch_size = 4, .shuffle = true, .prefetch = prefetch, .seed = seed});
    loader.seek(epoch);
    return drain(loader);
  };
  EXPECT_EQ(order(1, 0, 0), order(1, 0, 3));
  EXPECT_NE(order(1, 0, 0), order(1, 1, 0));
  EXPECT_NE(order(1, 1, 0), order(2, 0, 0));
}

TEST(DataLoader, ShufflesWithoutBias) {
  DataLoader loader = counting(4, {.batch_size = 4, .shuffle = true, .seed = 0});
  std::map<Values, int> counts;
  for (int epoch = 0; epoch < 4800; ++epoch) {
    loader.seek(epoch);
    ++counts[drain(loader)];
  }
  EXPECT_EQ(counts.size(), 24);
  for (const auto& [order, count] : counts) EXPECT_NEAR(count, 200, 60);
}

TEST(DataLoader, ResumesAtThePositionUsedNotThePositionPrefetched) {
  DataLoader first = counting(20, {.batch_size = 3, .shuffle = true, .prefetch = 4, .seed = 1});
  first.seek(5);
  first.next();
  first.next();
  DataLoader second = counting(20, {.batch_size = 3, .shuffle = true, .seed = 2});
  second.load_state_dict(first.state_dict());
  const Values rest = drain(second);
  EXPECT_EQ(rest.size(), 14);
  EXPECT_EQ(rest, drain(first));
}

TEST(DataLoader, LoadsOnAThreadAndPassesErrorsOnInOrder) {
  struct Failing : Dataset {
    int64_t size() const override { return 3; }
    Batch load(std::span<const int64_t> rows, uint64_t /*seed*/) const override {
      if (rows.front() == 1) throw Error("row 1 is bad");
      return {{"elsewhere", at::scalar_tensor(std::this_thread::get_id() != maker)}};
    }
    std::thread::id maker = std::this_thread::get_id();
  };
  DataLoader loader(std::make_shared<Failing>());
  EXPECT_TRUE(loader.next().value_or(Batch())["elsewhere"].item<bool>());
  EXPECT_EQ(error_of([&] { loader.next(); }), "row 1 is bad");
}

TEST(DataLoader, TakesTorchDataSets) {
  struct Squares : torch::data::datasets::Dataset<Squares> {
    torch::data::Example<> get(size_t index) override {
      const at::Tensor value = at::scalar_tensor(static_cast<int64_t>(index));
      return {value, value * value};
    }
    std::optional<size_t> size() const override { return 3; }
  };
  EXPECT_THAT(all_of(DataLoader(from_torch(Squares()), {.batch_size = 2}), "y"),
              ElementsAre(0, 1, 4));
  EXPECT_THAT(all_of(DataLoader(from_torch(Squares().map(torch::data::transforms::Stack<>())),
                                {.batch_size = 2}),
                     "y"),
              ElementsAre(0, 1, 4));
  EXPECT_THAT(all_of(DataLoader(from_torch(torch::data::datasets::TensorDataset(at::arange(3))))),
              ElementsAre(0, 1, 2));
}

TEST(TensorData, NamesTheFileThatIsWrong) {
  const TempDir folder;
  State file;
  file.set_tensor("x", at::zeros({3, 2}));
  file.set_tensor("y", at::zeros({4}));
  write_safetensors(folder / "d.safetensors", file);
  EXPECT_THAT(error_of<InputError>(
                  [&] { TensorData({.train = folder / "d.safetensors"}).train_dataloader(); }),
              HasSubstr("d.safetensors: 'y' has 4 rows, but 'x' has 3"));
}

TEST(TensorData, PadsRowsOfDifferentLengthsToTheBatchsLongest) {
  const TempDir folder;
  State file;
  for (const std::string name : {"labels", "tokens"}) {
    file.set_tensor(name, at::arange(1, 7).to(at::kUInt16));
    file.set_tensor(name + ".lengths", at::tensor({2, 0, 1, 3}));
  }
  file.set_tensor("weight", at::arange(4));
  write_safetensors(folder / "rows", file);
  TensorDataOptions options{.train = folder / "rows", .loader = {.batch_size = 2}};
  const auto rows_of = [&](const char* name) {
    Values values;
    DataLoader loader = TensorData(options).train_dataloader().value();
    while (const auto batch = loader.next()) {
      const at::Tensor own = (*batch)[name];
      values.insert(values.end(), own.const_data_ptr<int64_t>(),
                    own.const_data_ptr<int64_t>() + own.numel());
    }
    return values;
  };
  EXPECT_THAT(rows_of("tokens"), ElementsAre(1, 2, 0, 0, 3, 0, 0, 4, 5, 6));
  EXPECT_THAT(rows_of("labels"), ElementsAre(1, 2, -100, -100, 3, -100, -100, 4, 5, 6));
  EXPECT_THAT(rows_of("weight"), ElementsAre(0, 1, 2, 3));
  options.padding = {{"tokens", 9}};
  options.padding_side = "left";
  EXPECT_THAT(rows_of("tokens"), ElementsAre(1, 2, 9, 9, 9, 9, 3, 4, 5, 6));

  options.padding = {{"token", 9}};
  EXPECT_THAT(error_of<InputError>([&] { TensorData(options).setup(Stage::fit); }),
              HasSubstr("Did you mean 'tokens'?"));
  file.set_tensor("tokens.lengths", at::tensor({2, 0, 1, 4}));
  write_safetensors(folder / "rows", file);
  EXPECT_THAT(error_of<InputError>([&] { rows_of("tokens"); }),
              HasSubstr("add up to the 6 of 'tokens'"));
}

std::string as_text(const Values& tokens) {
  std::string text;
  for (const int64_t token : tokens)
    text += token == TextData::kIgnoredTarget ? '_' : static_cast<char>(token);
  return text;
}

TEST(TensorData, GivesBatchesOfInt64AndFloat32WhateverTheFileHolds) {
  const TempDir folder;
  const at::Tensor values = at::tensor({0, 1, 100}).view({3, 1});
  for (const at::ScalarType type :
       {at::kByte, at::kChar, at::kUInt16, at::kInt, at::kHalf, at::kBFloat16, at::kDouble}) {
    State file;
    file.set_tensor("x", values.to(type));
    file.set_tensor("mask", values.gt(0));
    write_safetensors(folder / "data", file);
    TensorData data({.train = folder / "data", .loader = {.batch_size = 3}});
    const Batch batch = data.train_dataloader()->next().value();
    EXPECT_EQ(batch["x"].scalar_type(), c10::isFloatingType(type) ? at::kFloat : at::kLong);
    EXPECT_TRUE(batch["x"].to(at::kInt).equal(values)) << type;
    EXPECT_EQ(batch["mask"].scalar_type(), at::kBool);
  }
}

TEST(TextData, ValidatesOnEveryLastByteOnce) {
  const TempDir folder;
  TextData data({.path = folder.write("t.txt", "abcdefghijklmnopqr\xC3\xA9"),
                 .block_size = 3,
                 .val_fraction = 0.25,
                 .loader = {.batch_size = 2}});
  EXPECT_EQ(as_text(all_of(data.train_dataloader())), "abcdefghijkl");
  EXPECT_EQ(as_text(all_of(data.train_dataloader(), "y")), "bcdefghijklm");
  EXPECT_THAT(all_of(data.val_dataloader(), "y"),
              ElementsAre('p', 'q', 'r', 0xC3, 0xA9, TextData::kIgnoredTarget));
}

TEST(TextData, TrainsAtEveryOffsetButNeverOnValidationBytes) {
  const TempDir folder;
  TextData data({.path = folder.write("t.txt", "abcdefghijKLMNOPQRST"),
                 .block_size = 4,
                 .val_fraction = 0.5});
  std::set<std::string> blocks;
  auto loader = data.train_dataloader();
  for (int epoch = 0; loader && epoch < 60; ++epoch) {
    loader->seek(epoch);
    const std::string text = as_text(drain(*loader, "y"));
    for (size_t start = 0; start < text.size(); start += 4) blocks.insert(text.substr(start, 4));
  }
  EXPECT_THAT(blocks, ElementsAre("bcde", "cdef", "defg", "efgh", "fghi", "ghij"));
}

TEST(TextData, ReadsTheTextFilesOfAFolderInOrder) {
  const TempDir folder;
  folder.write("b/2.txt", "cd");
  folder.write("a.md", "ab");
  folder.write("c.txt", "e");
  for (const char* left_out : {".git/config", "build/x.txt", "b/run.log", "version_0/metrics.csv"})
    folder.write(left_out, "NO");
  folder.write("binary", std::string("N\0O", 3));
  TextData data(
      {.path = folder.path(), .exclude = {"build/", "*.log"}, .block_size = 4, .val_fraction = 0});
  EXPECT_EQ(as_text(all_of(data.train_dataloader(), "y")), "bcde");
  EXPECT_FALSE(data.val_dataloader());
}

TEST(TextData, RendersOnlyWhatIsSafeToPrint) {
  const TextData data({.path = source_path("LICENSE")});
  EXPECT_EQ(data.render({{"tokens", at::tensor(Values{'a', 0x1B, 0xC3, 0xA9, '\n', 0xC3, 300})}}),
            "a\uFFFD\u00E9\n\uFFFD\uFFFD");
}

}  // namespace
}  // namespace fulmen::test
