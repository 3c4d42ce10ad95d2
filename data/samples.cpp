#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/error.h>
#include <fulmen/data/samples.h>

#include <array>
#include <charconv>

namespace fulmen {

Cell::Cell(float number) {
  std::array<char, 32> digits{};
  const char* end = std::to_chars(digits.begin(), digits.end(), number).ptr;
  std::from_chars(digits.data(), end, value.emplace<double>());
}

at::Tensor detail::pixels_of(const at::Tensor& picture) {
  if (!picture.defined() || picture.scalar_type() != at::kByte)
    throw InputError("its pixels are not uint8. Give them from 0 to 255, as they are in a file");
  const auto are_channels = [](int64_t size) { return size == 1 || size == 3 || size == 4; };
  at::Tensor pixels = picture.dim() == 2 ? picture.unsqueeze(2) : picture;
  if (pixels.dim() == 3 && !are_channels(pixels.size(2))) pixels = pixels.permute({1, 2, 0});
  if (pixels.dim() != 3 || !are_channels(pixels.size(2)) || pixels.numel() == 0) {
    throw InputError(fmt::format(
        "it has the shape [{}]. Give one picture, as [height, width, channels] with 1, 3 or 4 "
        "channels",
        fmt::join(picture.sizes(), ", ")));
  }
  return pixels.slice(2, 0, 3).cpu();
}

}  // namespace fulmen
