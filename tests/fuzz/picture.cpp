#include <fulmen/data/images/transform.h>

#include "target.h"

void fulmen::fuzz::try_input(const std::string& bytes) {
  const std::unique_ptr<detail::Decoder> picture = detail::Decoder::open(bytes);
  if (picture->width * picture->height > 1'000'000) return;
  std::vector<float> pixels(size_t{3} * 8 * 8);
  detail::ImageTransform({.size = 8}, /*is_training=*/bytes.size() % 2 == 0)
      .apply(*picture, bytes.size(), pixels.data());
}
