#pragma once

#include <fulmen/data/built_in_data.h>
#include <fulmen/data/holdout.h>

namespace fulmen {

struct IdxDataOptions {
  std::filesystem::path path;
  double val_fraction = 0.1;
  int64_t crop_padding = 4;
  bool flip = false;
  DataLoaderOptions loader = {.batch_size = 128, .shuffle = true};
  bool allow_overlap = false;

  void describe(Schema& schema);
};

/// Labelled images in MNIST's four IDX files, gzipped or not. In a batch, "x" is
/// [batch, channel, height, width], standardized by the training images, and "y" holds the labels.
/// Training images are cropped at random.
class IdxData : public detail::BuiltInData {
 public:
  using Options = IdxDataOptions;
  explicit IdxData(const Options& options);

  State state_dict() const override;
  void load_state_dict(const State& state) override;
  void load_split(const State& state) override;
  bool encode_pictures(std::span<const Picture> pictures, detail::TakeBatch take) override;

 private:
  struct Files {
    at::Tensor images;
    at::Tensor labels;
    std::string source;
  };

  /// The images and labels whose file names hold one of these words.
  Files read_files(const std::vector<std::string>& words) const;
  detail::Samples samples_in(const Files& files) const;
  /// Splits them, and takes the mean and the spread from them unless a checkpoint has told those.
  void read_training_files();
  std::optional<DataLoader> loader_of(detail::Split split) override;

  Options options_;
  detail::Holdout holdout_;
  Files training_files_;
  detail::SplitRows rows_;
  at::Tensor mean_;
  at::Tensor spread_;
};

}  // namespace fulmen
