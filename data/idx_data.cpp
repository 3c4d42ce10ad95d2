#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/error.h>
#include <fulmen/core/random.h>
#include <fulmen/data/fingerprint.h>
#include <fulmen/data/idx.h>
#include <fulmen/data/idx_data.h>
#include <fulmen/data/subset.h>

#include <set>

namespace fulmen {
namespace {

class Images : public TensorDataset {
 public:
  struct Treatment {
    at::Tensor mean;
    at::Tensor spread;
    int64_t crop_padding = 0;
    bool flip = false;
  };

  Images(Batch tensors, std::string source, Treatment treatment)
      : TensorDataset(std::move(tensors), std::move(source)), treatment_(std::move(treatment)) {}

  Batch load(std::span<const int64_t> rows, uint64_t seed) const override {
    Batch batch = TensorDataset::load(rows, seed);
    const at::Tensor images =
        treatment_.crop_padding > 0 || treatment_.flip ? augmented(batch["x"], seed) : batch["x"];
    batch.set("x", images.to(at::kFloat).sub_(treatment_.mean).div_(treatment_.spread));
    return batch;
  }

 private:
  at::Tensor augmented(const at::Tensor& images, uint64_t seed) const {
    const int64_t padding = treatment_.crop_padding;
    const at::Tensor padded = at::constant_pad_nd(images, {padding, padding, padding, padding});
    uint64_t draws = 0;
    const auto below = [&](int64_t limit) {
      return static_cast<int64_t>(detail::mix(seed, draws++) % limit);
    };
    std::vector<at::Tensor> crops = padded.unbind();
    for (at::Tensor& crop : crops) {
      crop = crop.narrow(1, below(2 * padding + 1), images.size(2));
      crop = crop.narrow(2, below(2 * padding + 1), images.size(3));
      if (treatment_.flip && below(2) == 1) crop = crop.flip(2);
    }
    return at::stack(crops);
  }

  Treatment treatment_;
};

// Such as train-images-idx3-ubyte.gz, train-images.idx3-ubyte or
// emnist-digits-train-images-idx3-ubyte.
std::filesystem::path find_idx_file(const std::filesystem::path& folder,
                                    const std::vector<std::string>& words,
                                    const std::string& kind) {
  std::set<std::filesystem::path> found;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder, absent)) {
    const std::string name = entry.path().filename().string();
    const bool named = std::ranges::any_of(words, [&](const std::string& word) {
      return name.find(word + "-" + kind) != std::string::npos;
    });
    if (named && !name.starts_with('.') && entry.is_regular_file()) found.insert(entry.path());
  }
  if (found.empty()) {
    throw OptionError(
        "data.path",
        fmt::format("names '{}', which has no file like {}-{}-idx{}-ubyte.gz. For Fashion-MNIST, "
                    "run 'sudo apt install dataset-fashion-mnist', or download its four files from "
                    "https://github.com/zalandoresearch/fashion-mnist and name their folder here.",
                    folder.string(), words.front(), kind, kind == "images" ? 3 : 1));
  }
  // Unpacking often leaves the archive beside the file.
  const std::filesystem::path first = *found.begin();
  found.erase(first.string() + ".gz");
  if (found.size() > 1) {
    throw OptionError("data.path",
                      fmt::format("names a folder with both {} and {}. Keep one data set in it.",
                                  first.filename().string(), found.rbegin()->filename().string()));
  }
  return first;
}

}  // namespace

void IdxDataOptions::describe(Schema& schema) {
  schema
      .field("path", path,
             "The folder with train-images, train-labels, t10k-images and t10k-labels")
      .required();
  schema
      .field("val_fraction", val_fraction,
             "The share, at the training files' end, kept for validation")
      .min(0)
      .below(1);
  schema.field("crop_padding", crop_padding, "Pad training images by this, and crop them at random")
      .min(0);
  schema.field("flip", flip, "Mirror half of the training images");
  detail::describe_allow_overlap(schema, allow_overlap);
  loader.describe(schema);
}

IdxData::IdxData(const Options& options)
    : options_(checked(options, "data")),
      holdout_({.fractions = {0, options_.val_fraction, 0},
                .from_end = true,
                .allow_overlap = options_.allow_overlap}) {}

IdxData::Files IdxData::read_files(const std::vector<std::string>& words) const {
  const std::filesystem::path image_file = find_idx_file(options_.path, words, "images");
  const std::filesystem::path label_file = find_idx_file(options_.path, words, "labels");
  at::Tensor images = detail::read_idx(image_file);
  const at::Tensor labels = detail::read_idx(label_file);
  if (images.dim() != 3 && images.dim() != 4) {
    throw InputError(fmt::format(
        "{}: has the shape [{}]. Images need [count, height, width], perhaps with channels.",
        image_file.string(), fmt::join(images.sizes(), ", ")));
  }
  if (labels.dim() != 1 || labels.size(0) != images.size(0)) {
    throw InputError(
        fmt::format("{}: has the shape [{}], but needs one label for each of the {} images.",
                    label_file.string(), fmt::join(labels.sizes(), ", "), images.size(0)));
  }
  if (images.dim() == 3) {
    images = images.unsqueeze(1);
  } else if (images.size(3) < images.size(1)) {
    images = images.permute({0, 3, 1, 2}).contiguous();
  }
  return {images, labels.to(at::kLong),
          fmt::format("{} and {}", image_file.string(), label_file.filename().string())};
}

detail::Samples IdxData::samples_in(const Files& files) const {
  return {options_.path, detail::fingerprints_of_rows({files.images}),
          std::vector<int32_t>(files.labels.size(0))};
}

void IdxData::read_training_files() {
  if (training_files_.images.defined()) return;
  const Files files = read_files({"train"});
  rows_ = holdout_.split(samples_in(files));
  training_files_ = files;
  if (mean_.defined()) return;
  // A few thousand images, evenly spread, give these to three digits.
  const int64_t size = std::ssize(rows_[0]);
  const at::Tensor chosen = at::tensor(rows_[0], at::kLong).slice(0, 0, size, size / 4096 + 1);
  const at::Tensor sample = files.images.index_select(0, chosen).to(at::kFloat);
  mean_ = sample.mean({0, 2, 3}, /*keepdim=*/true);
  spread_ = sample.sub(mean_).square().mean({0, 2, 3}, /*keepdim=*/true).sqrt().clamp_min(1e-6);
}

std::optional<DataLoader> IdxData::loader_of(detail::Split split) {
  const bool trains = split == detail::Split::train;
  const bool is_share = trains || split == detail::Split::val;
  if (is_share) read_training_files();
  const Files files = is_share ? training_files_ : read_files({"t10k", "test"});
  if (!mean_.defined()) read_training_files();
  if (trains) holdout_.begin_training();

  const Images::Treatment treatment{mean_, spread_, trains ? options_.crop_padding : 0,
                                    trains && options_.flip};
  std::shared_ptr<const Dataset> images = std::make_shared<Images>(
      Batch{{"x", files.images}, {"y", files.labels}}, files.source, treatment);
  if (split != detail::Split::predict) {
    images = detail::subset_of(images,
                               is_share ? rows_.at(static_cast<size_t>(split))
                                        : holdout_.rows_to_score(samples_in(files), "data.path"));
  }
  if (images->size() == 0) return std::nullopt;
  return DataLoader(images, detail::options_for(split, options_.loader));
}

bool IdxData::encode_pictures(std::span<const Picture> pictures, detail::TakeBatch take) {
  if (!mean_.defined()) read_training_files();
  const auto encode = [this](const Picture& picture) {
    const auto* tensor = std::get_if<at::Tensor>(&picture.value);
    if (tensor == nullptr) throw InputError("IdxData takes no files. Give the pixels, as a tensor");
    const at::Tensor pixels = detail::pixels_of(*tensor).permute({2, 0, 1});
    if (pixels.size(0) != mean_.size(1)) {
      throw InputError(fmt::format("it has {} channel(s). Give it {}, as in training",
                                   pixels.size(0), mean_.size(1)));
    }
    return pixels.to(at::kFloat).sub(mean_[0]).div(spread_[0]);
  };
  detail::load_all(pictures, options_.loader.batch_size, encode, take);
  return true;
}

State IdxData::state_dict() const {
  State state = holdout_.state_dict();
  if (!mean_.defined()) return state;
  state.set_tensor("pixel_mean", mean_);
  state.set_tensor("pixel_std", spread_);
  return state;
}

void IdxData::load_split(const State& state) {
  holdout_.load_state_dict(state);
  training_files_ = {};
}

void IdxData::load_state_dict(const State& state) {
  load_split(state);
  if (!state.contains("pixel_mean")) return;
  mean_ = state.tensor("pixel_mean");
  spread_ = state.tensor("pixel_std");
}

}  // namespace fulmen
