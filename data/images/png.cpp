#include <ATen/ops/empty.h>
#include <fulmen/core/error.h>
#include <fulmen/data/images/decoder.h>

#include <charconv>
#include <png.h>
#include <span>
#include <sstream>

namespace fulmen::detail {
namespace {

// A chunk has its length and name, its data, and a checksum.
constexpr size_t kChunkStart = 8;
constexpr size_t kChunkEnd = 4;

std::string metadata_chunks(std::string_view chunks) {
  std::string found;
  while (chunks.size() >= kChunkStart) {
    const size_t size =
        kChunkStart + png_get_uint_32(reinterpret_cast<png_const_bytep>(chunks.data())) + kChunkEnd;
    const std::string_view name = chunks.substr(4, 4);
    if (size > chunks.size() || name == "IEND") break;
    if (name == "eXIf" || name == "tEXt" || name == "zTXt" || name == "iTXt")
      found += chunks.substr(0, size);
    chunks.remove_prefix(size);
  }
  return found;
}

// ImageMagick's form: a name, a length, and lines of hexadecimal digits.
std::string bytes_of_profile(const char* profile) {
  std::istringstream words(profile);
  std::string line;
  std::string bytes;
  for (words >> line >> line; words >> line;) {
    for (size_t at = 0; at + 2 <= line.size(); at += 2) {
      uint8_t byte = 0;
      std::from_chars(line.data() + at, line.data() + at + 2, byte, 16);
      bytes += static_cast<char>(byte);
    }
  }
  return bytes;
}

class PngDecoder final : public Decoder {
 public:
  explicit PngDecoder(std::string_view bytes) : bytes_(bytes), rest_(bytes) {
    handles_.png = png_create_read_struct(
        PNG_LIBPNG_VER_STRING, nullptr,
        [](png_structp /*png*/, png_const_charp message) { throw InputError(message); },
        [](png_structp /*png*/, png_const_charp /*message*/) {});
    handles_.info = png_create_info_struct(handles_.png);
    if (handles_.info == nullptr) throw std::bad_alloc();
    png_set_read_fn(handles_.png, &rest_, [](png_structp png, png_bytep to, size_t count) {
      std::string_view& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
      if (rest.size() < count) throw InputError("the file is cut short");
      rest.remove_prefix(rest.copy(reinterpret_cast<char*>(to), count));
    });
    png_read_info(handles_.png, handles_.info);
    width = png_get_image_width(handles_.png, handles_.info);
    height = png_get_image_height(handles_.png, handles_.info);
    ends_properly = bytes.ends_with("IEND\xAE\x42\x60\x82");
    pixels_start_ = bytes.size() - rest_.size() - kChunkStart;
  }

  at::Tensor decode(const Box& part) override {
    png_structp png = handles_.png;
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_strip_alpha(png);
    png_set_gray_to_rgb(png);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, handles_.info);
    const int64_t rows = passes == 1 ? part.top + part.height : height;
    const at::Tensor picture =
        at::empty({rows, width, png_get_channels(png, handles_.info)}, at::kByte);
    for (int64_t row = 0; row < passes * rows; ++row)
      png_read_row(png, picture.data_ptr<uint8_t>() + row % rows * picture.stride(0), nullptr);
    return part_of(picture, part);
  }

 private:
  // libpng reaches metadata behind the pixels only by decoding them, so move it in front of them.
  Metadata metadata() const override {
    const std::string late = metadata_chunks(bytes_.substr(pixels_start_));
    if (late.empty()) return early_metadata();
    const std::string reordered = std::string(bytes_.substr(0, pixels_start_))
                                      .append(late)
                                      .append(bytes_.substr(pixels_start_, kChunkStart));
    return PngDecoder(reordered).early_metadata();
  }

  Metadata early_metadata() const {
    Metadata found;
    png_textp texts = nullptr;
    const int count = png_get_text(handles_.png, handles_.info, &texts, nullptr);
    for (const png_text& text : std::span(texts, count)) {
      const std::string_view key = text.key;
      if (key == "XML:com.adobe.xmp") found.xmp = text.text;
      if (key == "Raw profile type exif") found.exif = bytes_of_profile(text.text);
    }
    png_uint_32 size = 0;
    png_bytep exif = nullptr;
    if (png_get_eXIf_1(handles_.png, handles_.info, &size, &exif) != 0)
      found.exif.assign(reinterpret_cast<const char*>(exif), size);
    return found;
  }

  // A member, so that they are freed if the constructor throws.
  struct Handles {
    Handles() = default;
    Handles(const Handles&) = delete;
    Handles& operator=(const Handles&) = delete;
    ~Handles() { png_destroy_read_struct(&png, &info, nullptr); }

    png_structp png = nullptr;
    png_infop info = nullptr;
  };

  std::string_view bytes_;
  std::string_view rest_;
  size_t pixels_start_ = 0;
  Handles handles_;
};

}  // namespace

std::unique_ptr<Decoder> open_png(std::string_view bytes) {
  return std::make_unique<PngDecoder>(bytes);
}

}  // namespace fulmen::detail
