#pragma once

#include <ATen/ops/randint.h>

#include <png.h>

#include "support/files.h"

namespace fulmen::test {

/// Writes `count` PNG files of noise, whose bytes are from `darkest` to 99 above.
inline void write_pictures(const fs::path& folder, int count, int darkest) {
  fs::create_directories(folder);
  for (int number = 0; number < count; ++number) {
    const at::Tensor pixels = at::randint(darkest, darkest + 100, {12, 16, 3}, at::kByte);
    png_image image{
        .version = PNG_IMAGE_VERSION, .width = 16, .height = 12, .format = PNG_FORMAT_RGB};
    const fs::path path = folder / (std::to_string(number) + ".png");
    if (png_image_write_to_file(&image, path.c_str(), 0, pixels.const_data_ptr(), 0, nullptr) == 0)
      throw std::runtime_error("cannot write " + path.string());
  }
}

}  // namespace fulmen::test
