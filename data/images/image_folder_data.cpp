#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/mapped_file.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>
#include <fulmen/data/fingerprint.h>
#include <fulmen/data/images/image_files.h>
#include <fulmen/data/images/image_folder_data.h>
#include <fulmen/data/images/transform.h>
#include <fulmen/data/names_state.h>
#include <fulmen/data/positive_class.h>

#include <numeric>

namespace fulmen {
namespace {

using detail::ImageFiles;
using detail::Split;

class Pictures : public Dataset {
 public:
  /// `labels` has one for each file, and `indices` the files to use.
  Pictures(std::shared_ptr<const ImageFiles> files, std::vector<int32_t> labels,
           std::vector<int64_t> indices, detail::ImageTransform transform)
      : files_(std::move(files)),
        labels_(std::move(labels)),
        indices_(std::move(indices)),
        transform_(std::move(transform)) {}

  int64_t size() const override { return std::ssize(indices_); }
  bool mixes_seed_with_row() const override { return true; }
  std::string source() const override { return files_->folder; }

  Batch load(std::span<const int64_t> rows, uint64_t seed) const override {
    const int64_t side = transform_.size();
    const at::Tensor x = at::empty({std::ssize(rows), 3, side, side}, at::kFloat);
    const at::Tensor y = at::empty({std::ssize(rows)}, at::kLong);
    for (int64_t place = 0; const int64_t row : rows) {
      const int64_t file = indices_.at(row);
      files_->open(file, [&](detail::Decoder& picture) {
        transform_.apply(picture, detail::mix(seed, row),
                         x.data_ptr<float>() + place * x.stride(0));
        if (!picture.damage.empty()) throw InputError(picture.damage);
      });
      y.data_ptr<int64_t>()[place++] = labels_[file] >= 0 ? labels_[file] : -100;
    }
    return {{"x", x}, {"y", y}};
  }

 private:
  std::shared_ptr<const ImageFiles> files_;
  std::vector<int32_t> labels_;
  std::vector<int64_t> indices_;
  detail::ImageTransform transform_;
};

class DecodedPicture : public detail::Decoder {
 public:
  explicit DecodedPicture(const at::Tensor& pixels) : pixels_(pixels.expand({-1, -1, 3})) {
    height = pixels.size(0);
    width = pixels.size(1);
  }
  at::Tensor decode(const detail::Box& part) override {
    return pixels_.narrow(0, part.top, part.height).narrow(1, part.left, part.width).contiguous();
  }

 private:
  Metadata metadata() const override { return {}; }

  at::Tensor pixels_;
};

std::unique_ptr<detail::Decoder> decoder_of(const Picture& picture) {
  if (const auto* pixels = std::get_if<at::Tensor>(&picture.value))
    return std::make_unique<DecodedPicture>(detail::pixels_of(*pixels));
  try {
    return detail::Decoder::open(std::get<std::string>(picture.value));
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}. Give a whole file's bytes, and not its name", error.what()));
  }
}

// "" for a picture that is in no class's folder.
std::string class_of(const std::string& name) {
  const size_t end = name.find('/');
  return end == std::string::npos ? "" : detail::composed(name.substr(0, end));
}

// -1 for a picture of no class.
std::vector<int32_t> labels_of(const ImageFiles& files, const std::vector<std::string>& classes,
                               bool is_lenient) {
  std::map<std::string, int32_t> label_of;
  for (int32_t label = 0; const std::string& name : classes) label_of[name] = label++;
  std::vector<int32_t> labels;
  labels.reserve(files.names.size());
  for (const std::string& name : files.names) {
    const std::string own = class_of(name);
    const auto found = label_of.find(own);
    labels.push_back(found != label_of.end() ? found->second : -1);
    if (labels.back() >= 0 || own.empty() || is_lenient) continue;
    throw InputError(fmt::format("{}: is no class that the model is trained on. {:.1000}",
                                 (files.folder / own).string(), detail::suggest(own, classes)));
  }
  return labels;
}

void check_loose_pictures(const ImageFiles& files, const std::vector<int32_t>& labels, bool skips) {
  const int64_t loose = std::ranges::count(labels, -1);
  if (loose == 0) return;
  const std::string problem = detail::printable(
      fmt::format("{}: {} picture(s) lie in no class's folder, such as {}", files.folder.string(),
                  loose, files.names[std::ranges::find(labels, -1) - labels.begin()]));
  if (loose == std::ssize(labels)) throw InputError(problem + ". Make a folder for each class.");
  if (!skips) throw InputError(problem + ". Move them, or set data.skip_unlabelled to true.");
  note("note: " + problem + ". They are left out.");
}

// The ends of a JPEG, PNG or WebP file tell it from others, which spares reading a large folder.
uint64_t fingerprint_of_picture(const std::filesystem::path& path) {
  constexpr size_t kEnd = 8192;
  const detail::MappedFile file(path, detail::MappedFile::Access::scattered);
  const std::string_view bytes = file.bytes();
  const bool is_compressed =
      bytes.starts_with("\xFF\xD8") || bytes.starts_with("\x89PNG") || bytes.starts_with("RIFF");
  if (!is_compressed || bytes.size() <= 2 * kEnd) return detail::fingerprint(bytes);
  return detail::fingerprint(bytes.substr(bytes.size() - kEnd),
                             detail::fingerprint(bytes.substr(0, kEnd), bytes.size()));
}

detail::Samples samples_of(const ImageFiles& files, const std::vector<int32_t>& labels) {
  detail::Samples samples{files.folder, std::vector<uint64_t>(labels.size()), labels};
  at::parallel_for(0, std::ssize(labels), 64, [&](int64_t begin, int64_t end) {
    for (int64_t file = begin; file < end; ++file)
      samples.fingerprints[file] = fingerprint_of_picture(files.folder / files.names[file]);
  });
  return samples;
}

}  // namespace

void ImageFolderDataOptions::describe(Schema& schema) {
  schema.field("train", train, "A folder with a folder of pictures for each class");
  schema.field("val", val, "The same, to validate on");
  schema.field("test", test, "The same, to test on");
  schema.field("predict", predict,
               "A picture, or any folder of them; by default test, or else val");
  schema.field("val_fraction", val_fraction, "Without val, the share of each class to validate on")
      .min(0)
      .below(1);
  schema.field("split_seed", split_seed, "Chooses that share; by default seed_everything").min(0);
  schema.field("skip_damaged", skip_damaged,
               "Leave out, and name, the pictures that are damaged or too large");
  schema.field("skip_unlabelled", skip_unlabelled,
               "Leave out pictures that lie in no class's folder, and folders without pictures");
  detail::describe_allow_overlap(schema, allow_overlap);
  schema.field("max_pixels", max_pixels, "A larger picture is refused before it is decoded").min(1);
  transform.describe(schema);
  loader.describe(schema);
}

ImageFolderData::ImageFolderData(const Options& options)
    : options_(checked(options, "data")),
      holdout_({.fractions = {0, options_.val ? 0 : options_.val_fraction, 0},
                .seed = options_.split_seed,
                .allow_overlap = options_.allow_overlap}) {
  detail::Decoder::require_libraries();
  const ImageTransformOptions& given = options_.transform;
  const ImageTransformOptions usual;
  detail::warn_if_unused(options_.val && options_.val_fraction > 0, "data.val_fraction",
                         "beside data.val");
  detail::warn_if_unused(given.train_crop != "random_resized" &&
                             (given.scale != usual.scale || given.ratio != usual.ratio),
                         "data.scale or ratio", "unless train_crop is random_resized");
  detail::warn_if_unused(given.resize && given.eval_crop == "none" &&
                             (given.train_crop == "none" || given.train_crop == "random_resized"),
                         "data.resize", "without a center or random crop");
  if (options_.val) options_.val_fraction = 0;
}

std::shared_ptr<const ImageFiles> ImageFolderData::files_in(const std::filesystem::path& folder,
                                                            const std::string& option) {
  std::shared_ptr<const ImageFiles>& files = files_[folder];
  if (files) return files;
  detail::require_existing(folder, option);
  return files = std::make_shared<ImageFiles>(
             folder, detail::ImageChecks{options_.max_pixels, options_.skip_damaged});
}

void ImageFolderData::find_classes() {
  if (!classes_.empty()) return;
  if (!options_.train) {
    throw OptionError("data.train",
                      "is required, unless ckpt_path tells the classes. Set it to a folder with a "
                      "folder of pictures for each class.");
  }
  std::map<std::string, double> names;
  for (const std::string& name : files_in(*options_.train, "data.train")->names)
    ++names[class_of(name)];
  names.erase("");
  const bool holds_splits =
      names.contains("train") && (names.contains("val") || names.contains("test"));
  if (names.size() < 2 || holds_splits) {
    throw OptionError(
        "data.train",
        fmt::format("names '{}', which {}. Name the folder that has a folder for each class.",
                    options_.train->string(),
                    holds_splits ? "holds 'train' beside other splits"
                                 : fmt::format("has {} folder(s) with pictures", names.size())));
  }
  for (const auto& entry : std::filesystem::directory_iterator(*options_.train)) {
    const std::string name = entry.path().filename();
    if (entry.is_directory() && std::isalnum(static_cast<unsigned char>(name.front())) != 0 &&
        !names.contains(detail::composed(name)) && !options_.skip_unlabelled) {
      throw InputError(
          detail::printable(entry.path().string() +
                            ": holds no picture, so its class cannot be learned. Add some, "
                            "remove the folder, or set data.skip_unlabelled to true."));
    }
  }
  std::vector<double> counts;
  for (const auto& [name, count] : names) {
    classes_.push_back(name);
    counts.push_back(count);
  }
  positive_class_ = detail::positive_class_of(classes_, counts);
}

std::optional<DataLoader> ImageFolderData::loader_of(Split split) {
  const std::array folders = {
      std::pair(options_.train, "data.train"), std::pair(options_.val, "data.val"),
      std::pair(options_.test, "data.test"), std::pair(options_.predict, "data.predict")};
  auto place = static_cast<size_t>(split);
  const bool is_share = split == Split::val && options_.val_fraction > 0;
  if (is_share) place = 0;
  while (split == Split::predict && place > 0 && !folders.at(place).first) --place;
  const auto& [folder, option] = folders.at(place);
  if (!folder) return std::nullopt;

  if (options_.train || split != Split::predict) find_classes();
  const std::shared_ptr<const ImageFiles> files = files_in(*folder, option);
  std::vector<int32_t> labels = labels_of(*files, classes_, split == Split::predict);
  std::vector<int64_t> indices(labels.size());
  if (split == Split::predict) {
    predicted_ = files;
    std::iota(indices.begin(), indices.end(), 0);
  } else {
    check_loose_pictures(*files, labels, options_.skip_unlabelled || is_restored_);
    if (place == 0 && !rows_) rows_ = holdout_.split(samples_of(*files, labels));
    if (split == Split::train) holdout_.begin_training();
    indices = place == 0 ? rows_.value().at(is_share ? 1 : 0)
                         : holdout_.rows_to_score(samples_of(*files, labels), option);
  }
  if (indices.empty()) return std::nullopt;
  const detail::ImageTransform transform(options_.transform, split == Split::train);
  return DataLoader(
      std::make_shared<Pictures>(files, std::move(labels), std::move(indices), transform),
      detail::options_for(split, options_.loader));
}

bool ImageFolderData::encode_pictures(std::span<const Picture> pictures, detail::TakeBatch take) {
  const detail::ImageTransform transform(options_.transform, /*is_training=*/false);
  const auto encode = [&](const Picture& picture) {
    const std::unique_ptr<detail::Decoder> decoder = decoder_of(picture);
    if (decoder->width * decoder->height > options_.max_pixels) {
      throw InputError(fmt::format("it has {} x {} pixels. Shrink it, or raise data.max_pixels",
                                   decoder->width, decoder->height));
    }
    // A crop alone might not reach the place where the file was cut.
    if (const auto whole = decoder->ends_properly ? nullptr : decoder_of(picture)) {
      whole->verify();
      decoder->damage = whole->damage;
    }
    at::Tensor x = at::empty({3, transform.size(), transform.size()}, at::kFloat);
    transform.apply(*decoder, /*seed=*/0, x.data_ptr<float>());
    if (!decoder->damage.empty()) throw InputError(decoder->damage);
    return x;
  };
  detail::load_all(pictures, options_.loader.batch_size, encode, take);
  return true;
}

DataInfo ImageFolderData::data_info() {
  // Pretrained weights can predict without the names of their classes.
  if (options_.train || !options_.predict) find_classes();
  const int64_t side = options_.transform.size;
  return {.input_shape = {3, side, side}, .classes = classes_, .positive_class = positive_class_};
}

std::string ImageFolderData::name_of_sample(int64_t index) const {
  return predicted_ ? predicted_->names.at(index) : DataModule::name_of_sample(index);
}

State ImageFolderData::state_dict() const {
  State state = holdout_.state_dict();
  if (classes_.empty()) return state;
  state.set_text("classes", detail::text_of_names(classes_));
  state.set_integer("positive_class", positive_class_);
  return state;
}

void ImageFolderData::load_split(const State& state) {
  holdout_.load_state_dict(state);
  rows_.reset();
}

void ImageFolderData::load_state_dict(const State& state) {
  load_split(state);
  // The state of another class of data has none.
  is_restored_ = state.contains("classes");
  if (!is_restored_) return;
  classes_ = detail::names_of_text(state.text("classes"));
  positive_class_ = state.contains("positive_class") ? state.integer("positive_class") : 1;
}

std::vector<detail::FixedOption> ImageFolderData::fixed_options() const {
  using detail::FixedOption;
  constexpr auto kForEvaluation = FixedOption::Kind::value_for_evaluation;
  const ImageTransformOptions& own = options_.transform;
  return {FixedOption::of("mean", own.mean),
          FixedOption::of("std", own.std),
          FixedOption::of("size", own.size, kForEvaluation),
          FixedOption::of("resize", own.resize, kForEvaluation),
          FixedOption::of("eval_crop", own.eval_crop, kForEvaluation),
          FixedOption::of("interpolation", own.interpolation, kForEvaluation)};
}

}  // namespace fulmen
