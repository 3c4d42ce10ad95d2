#pragma once

#include <fulmen/data/images/decoder.h>
#include <fulmen/data/images/transform_options.h>

namespace fulmen::detail {

/// Turns a picture upright, and crops, resizes, flips and normalizes it. Only the part that the
/// crop keeps is decoded.
class ImageTransform {
 public:
  /// Throws OptionError if the options contradict each other.
  ImageTransform(const ImageTransformOptions& options, bool is_training);

  int64_t size() const { return options_.size; }
  /// Writes [3, size, size].
  void apply(Decoder& picture, uint64_t seed, float* to) const;

 private:
  class Draws;
  /// The part of the upright picture to take, the size to give it, and the window to keep of that.
  struct Plan {
    Box part;
    int64_t width;
    int64_t height;
    int64_t left = 0;
    int64_t top = 0;
  };

  Box random_part(int64_t width, int64_t height, Draws& draws) const;
  Plan plan(int64_t width, int64_t height, Draws& draws) const;
  at::Tensor resized(const at::Tensor& pixels, int64_t width, int64_t height) const;

  ImageTransformOptions options_;
  std::string crop_;
  bool is_training_;
  /// By channel and byte.
  std::array<std::array<float, 256>, 3> normalized_{};
};

}  // namespace fulmen::detail
