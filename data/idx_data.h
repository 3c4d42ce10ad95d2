#pragma once

#include <fulmen/data/data_module.h>

namespace fulmen {

struct IdxDataOptions {
  std::filesystem::path path;
  double val_fraction = 0.1;
  int64_t crop_padding = 4;
  bool flip = true;
  DataLoaderOptions loader = {.batch_size = 128, .shuffle = true};

  void describe(Schema& schema);
};

/// Labelled images in MNIST's four IDX files, gzipped or not. In a batch, "x" is
/// [batch, channel, height, width], standardized by the training images, and "y" holds the labels.
/// Training images are cropped and flipped at random.
class IdxData : public DataModule {
 public:
  using Options = IdxDataOptions;
  explicit IdxData(const Options& options);

  std::optional<DataLoader> train_dataloader() override;
  std::optional<DataLoader> val_dataloader() override;
  std::optional<DataLoader> test_dataloader() override;
  std::optional<DataLoader> predict_dataloader() override { return test_dataloader(); }

 private:
  struct Split {
    int64_t size() const { return labels.size(0); }

    at::Tensor images;
    at::Tensor labels;
    std::string source;
  };

  /// The images and labels whose file names hold one of these words.
  Split read_split(const std::vector<std::string>& words) const;
  /// The training files, of which the first `train_size_` rows are trained on.
  const Split& training_files();
  DataLoader loader_over(const Split& split, int64_t begin, int64_t end, bool training);

  Options options_;
  Split training_files_;
  int64_t train_size_ = 0;
  at::Tensor mean_;
  at::Tensor spread_;
};

}  // namespace fulmen
