#pragma once

#include <fulmen/data/built_in_data.h>
#include <fulmen/data/holdout.h>
#include <fulmen/data/images/transform_options.h>

namespace fulmen {

namespace detail {
struct ImageFiles;
}

struct ImageFolderDataOptions {
  /// Prediction from a checkpoint needs none.
  std::optional<std::filesystem::path> train;
  std::optional<std::filesystem::path> val;
  std::optional<std::filesystem::path> test;
  std::optional<std::filesystem::path> predict;
  double val_fraction = 0;
  /// Unset, it is the seed of `seed_everything`.
  std::optional<int64_t> split_seed;
  bool skip_damaged = false;
  int64_t max_pixels = 200'000'000;
  ImageTransformOptions transform;
  DataLoaderOptions loader = {.batch_size = 32, .shuffle = true};
  bool skip_unlabelled = false;
  bool allow_overlap = false;

  void describe(Schema& schema);
};

/// JPEG, PNG and WebP pictures in a folder for each class. In a batch, "x" is
/// [batch, 3, size, size], and "y" holds the labels: the folders' places in sorted order.
class ImageFolderData : public detail::BuiltInData {
 public:
  using Options = ImageFolderDataOptions;
  explicit ImageFolderData(const Options& options);

  DataInfo data_info() override;
  std::string sample_name_column() const override { return "file"; }
  std::string name_of_sample(int64_t index) const override;
  State state_dict() const override;
  void load_state_dict(const State& state) override;
  void load_split(const State& state) override;
  bool encode_pictures(std::span<const Picture> pictures, detail::TakeBatch take) override;
  std::vector<detail::FixedOption> fixed_options() const override;
  const ImageTransformOptions& transform() const { return options_.transform; }

 private:
  /// Lists and checks a folder once.
  std::shared_ptr<const detail::ImageFiles> files_in(const std::filesystem::path& folder,
                                                     const std::string& option);
  /// Takes the classes from the training folder, unless a checkpoint has given them.
  void find_classes();
  std::optional<DataLoader> loader_of(detail::Split split) override;

  Options options_;
  std::vector<std::string> classes_;
  int64_t positive_class_ = 1;
  detail::Holdout holdout_;
  /// The split of the training folder.
  std::optional<detail::SplitRows> rows_;
  /// A checkpoint has told the classes, so its run has accepted what the folders leave out.
  bool is_restored_ = false;
  std::map<std::filesystem::path, std::shared_ptr<const detail::ImageFiles>> files_;
  std::shared_ptr<const detail::ImageFiles> predicted_;
};

}  // namespace fulmen
