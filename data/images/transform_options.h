#pragma once

#include <fulmen/core/schema.h>

namespace fulmen {

/// torchvision's usual transforms for ImageNet, but for the flip, which can change a picture's
/// class.
struct ImageTransformOptions {
  int64_t size = 224;
  /// Unset, it is `size * 256 / 224`.
  std::optional<int64_t> resize;
  std::string train_crop = "random_resized";
  std::string eval_crop = "center";
  std::array<double, 2> scale = {0.08, 1};
  std::array<double, 2> ratio = {3.0 / 4, 4.0 / 3};
  double horizontal_flip = 0;
  double vertical_flip = 0;
  std::string interpolation = "bilinear";
  std::array<double, 3> mean = {0.485, 0.456, 0.406};
  std::array<double, 3> std = {0.229, 0.224, 0.225};

  void describe(Schema& schema);
  int64_t resized_edge() const { return resize.value_or(size * 256 / 224); }
};

}  // namespace fulmen
