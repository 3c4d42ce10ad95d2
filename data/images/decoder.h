#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string_view>

namespace fulmen::detail {

struct Box {
  int64_t left;
  int64_t top;
  int64_t width;
  int64_t height;
};

/// A picture whose header has been read. Its calls throw InputError with the bare cause.
class Decoder {
 public:
  /// JPEG, PNG or WebP, whichever the bytes are. They must outlive it.
  static std::unique_ptr<Decoder> open(std::string_view bytes);
  /// Throws InputError in a build without the libraries.
  static void require_libraries();

  Decoder() = default;
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  virtual ~Decoder() = default;

  // Call only one of these two, and once.
  /// A part of the picture as it is stored, as bytes of [height, width, 3]. Alpha is dropped.
  virtual at::Tensor decode(const Box& part) = 0;
  /// Decodes it all, as cheaply as shows any damage.
  virtual void verify() { decode({0, 0, width, height}); }
  /// EXIF's number, from 1 to 8, for how to turn it upright. As in Pillow, XMP may stand in.
  int orientation() const;

  /// As stored.
  int64_t width = 0;
  int64_t height = 0;
  /// False if the file does not end as the format does: it was cut short, or has more appended.
  bool ends_properly = true;
  /// Damage that decoding has got past.
  std::string damage;

 protected:
  struct Metadata {
    /// With or without "Exif" at its start.
    std::string exif;
    std::string xmp;
  };

  virtual Metadata metadata() const = 0;
  static at::Tensor part_of(const at::Tensor& picture, const Box& part);
};

std::unique_ptr<Decoder> open_jpeg(std::string_view bytes);
std::unique_ptr<Decoder> open_png(std::string_view bytes);
std::unique_ptr<Decoder> open_webp(std::string_view bytes);

}  // namespace fulmen::detail
