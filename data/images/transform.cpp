#include <ATen/ops/_upsample_bicubic2d_aa.h>
#include <ATen/ops/_upsample_bilinear2d_aa.h>
#include <fulmen/core/random.h>
#include <fulmen/data/images/transform.h>

#include <algorithm>
#include <cmath>

namespace fulmen {

void ImageTransformOptions::describe(Schema& schema) {
  schema.field("size", size, "The height and width of the pictures in a batch").min(1).max(16384);
  schema
      .field("resize", resize,
             "The shorter side before a center or random crop; by default size * 256 / 224")
      .min(1)
      .max(32768);
  schema
      .field("train_crop", train_crop,
             "RandomResizedCrop; Resize with RandomCrop or CenterCrop; or none, which stretches")
      .one_of({"random_resized", "random", "center", "none"});
  schema.field("eval_crop", eval_crop, "The same, outside training").one_of({"center", "none"});
  schema.field("scale", scale, "The range of a random_resized crop's share of the area")
      .above(0)
      .max(1);
  schema.field("ratio", ratio, "The range of its width over its height").min(1e-3).max(1e3);
  schema.field("horizontal_flip", horizontal_flip, "The chance that a training picture is mirrored")
      .min(0)
      .max(1);
  schema.field("vertical_flip", vertical_flip, "The chance that it is turned upside down")
      .min(0)
      .max(1);
  schema.field("interpolation", interpolation, "Both are antialiased")
      .one_of({"bilinear", "bicubic"});
  schema.field("mean", mean, "Subtracted from red, green and blue, which run from 0 to 1")
      .min(0)
      .max(1);
  schema.field("std", std, "They are then divided by this").above(0);
}

namespace detail {
namespace {

// A picture this many times as long as wide is cut before it is resized, to bound the memory.
constexpr int64_t kMostElongation = 32;

// As Python rounds.
int64_t rounded(double value) { return std::llrint(value); }

}  // namespace

class ImageTransform::Draws {
 public:
  explicit Draws(uint64_t seed) : seed_(seed) {}
  double between(double low, double high) {
    return low + (high - low) * std::ldexp(static_cast<double>(mix(seed_, count_++) >> 11U), -53);
  }
  int64_t up_to(int64_t most) { return static_cast<int64_t>(mix(seed_, count_++) % (most + 1)); }

 private:
  uint64_t seed_;
  uint64_t count_ = 0;
};

ImageTransform::ImageTransform(const ImageTransformOptions& options, bool is_training)
    : options_(options),
      crop_(is_training ? options.train_crop : options.eval_crop),
      is_training_(is_training) {
  options_.resize = options.resized_edge();
  if (options_.resize < options.size)
    throw OptionError("data.resize", "is below size, which is cropped from it. Raise it.");
  for (const auto& [name, range] : {std::pair("scale", options.scale), {"ratio", options.ratio}}) {
    if (range[0] > range[1])
      throw OptionError(std::string("data.") + name, "must have the lower end first.");
  }
  for (size_t channel = 0; channel < normalized_.size(); ++channel) {
    for (size_t byte = 0; byte < normalized_[channel].size(); ++byte) {
      normalized_[channel][byte] =
          (static_cast<float>(byte) / 255 - static_cast<float>(options.mean[channel])) /
          static_cast<float>(options.std[channel]);
    }
  }
}

Box ImageTransform::random_part(int64_t width, int64_t height, Draws& draws) const {
  const auto [narrowest, widest] = options_.ratio;
  const auto across = static_cast<double>(width);
  const auto down = static_cast<double>(height);
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double area = across * down * draws.between(options_.scale[0], options_.scale[1]);
    const double ratio = std::exp(draws.between(std::log(narrowest), std::log(widest)));
    Box part{0, 0, rounded(std::sqrt(area * ratio)), rounded(std::sqrt(area / ratio))};
    if (part.width < 1 || part.width > width || part.height < 1 || part.height > height) continue;
    part.top = draws.up_to(height - part.height);
    part.left = draws.up_to(width - part.width);
    return part;
  }
  Box part{0, 0, std::clamp<int64_t>(rounded(down * widest), 1, width),
           std::clamp<int64_t>(rounded(across / narrowest), 1, height)};
  part.left = (width - part.width) / 2;
  part.top = (height - part.height) / 2;
  return part;
}

ImageTransform::Plan ImageTransform::plan(int64_t width, int64_t height, Draws& draws) const {
  const int64_t size = options_.size;
  if (crop_ == "none") return {{0, 0, width, height}, size, size};
  if (crop_ == "random_resized") return {random_part(width, height, draws), size, size};
  const auto offset = [&](int64_t room) {
    return crop_ == "random" ? draws.up_to(room) : rounded(static_cast<double>(room) / 2);
  };
  const int64_t shorter = std::min(width, height);
  Plan result{{0, 0, std::min(width, kMostElongation * shorter),
               std::min(height, kMostElongation * shorter)}};
  result.part.left = offset(width - result.part.width);
  result.part.top = offset(height - result.part.height);
  result.width = options_.resize.value_or(size) * result.part.width / shorter;
  result.height = options_.resize.value_or(size) * result.part.height / shorter;
  result.left = offset(result.width - size);
  result.top = offset(result.height - size);
  return result;
}

// LibTorch's kernel for bytes, which torchvision uses too.
at::Tensor ImageTransform::resized(const at::Tensor& pixels, int64_t width, int64_t height) const {
  if (pixels.size(0) == height && pixels.size(1) == width) return pixels;
  const at::Tensor planes = pixels.contiguous().unsqueeze(0).permute({0, 3, 1, 2});
  return (options_.interpolation == "bicubic"
              ? at::_upsample_bicubic2d_aa(planes, {height, width}, /*align_corners=*/false)
              : at::_upsample_bilinear2d_aa(planes, {height, width}, /*align_corners=*/false))[0]
      .permute({1, 2, 0});
}

void ImageTransform::apply(Decoder& picture, uint64_t seed, float* to) const {
  // The upright picture is the stored one, perhaps transposed, and then perhaps mirrored.
  const int turn = picture.orientation();
  const bool transposes = turn >= 5;
  const bool mirrors_x = turn == 2 || turn == 3 || turn == 6 || turn == 7;
  const bool mirrors_y = turn == 3 || turn == 4 || turn == 7 || turn == 8;
  const int64_t width = transposes ? picture.height : picture.width;
  const int64_t height = transposes ? picture.width : picture.height;
  Draws draws(seed);
  Plan steps = plan(width, height, draws);
  Box& part = steps.part;
  const int64_t size = options_.size;
  if (mirrors_x) {
    part.left = width - part.left - part.width;
    steps.left = steps.width - steps.left - size;
  }
  if (mirrors_y) {
    part.top = height - part.top - part.height;
    steps.top = steps.height - steps.top - size;
  }
  const at::Tensor pixels =
      transposes ? resized(picture.decode({part.top, part.left, part.height, part.width}),
                           steps.height, steps.width)
                       .transpose(0, 1)
                 : resized(picture.decode(part), steps.width, steps.height);

  const auto flips = [&](double chance) { return is_training_ && draws.between(0, 1) < chance; };
  const bool backwards = flips(options_.horizontal_flip) != mirrors_x;
  const bool upwards = flips(options_.vertical_flip) != mirrors_y;
  const int64_t down = upwards ? -pixels.stride(0) : pixels.stride(0);
  const int64_t along = backwards ? -pixels.stride(1) : pixels.stride(1);
  const uint8_t* const corner = pixels.const_data_ptr<uint8_t>() +
                                (steps.top + (upwards ? size - 1 : 0)) * pixels.stride(0) +
                                (steps.left + (backwards ? size - 1 : 0)) * pixels.stride(1);
  for (int64_t channel = 0; channel < 3; ++channel) {
    for (int64_t y = 0; y < size; ++y) {
      const uint8_t* const row = corner + y * down + channel * pixels.stride(2);
      for (int64_t x = 0; x < size; ++x) *to++ = normalized_[channel][row[x * along]];
    }
  }
}

}  // namespace detail
}  // namespace fulmen
