#include <ATen/ops/empty.h>
#include <fulmen/core/error.h>
#include <fulmen/images/decoder.h>

#include <png.h>

namespace fulmen::detail {
namespace {

class PngDecoder final : public Decoder {
 public:
  explicit PngDecoder(std::string_view bytes) : rest_(bytes) {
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
    png_uint_32 size = 0;
    png_bytep exif = nullptr;
    if (png_get_eXIf_1(handles_.png, handles_.info, &size, &exif) != 0)
      read_exif({reinterpret_cast<const char*>(exif), size});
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
  // A member, so that they are freed if the constructor throws.
  struct Handles {
    Handles() = default;
    Handles(const Handles&) = delete;
    Handles& operator=(const Handles&) = delete;
    ~Handles() { png_destroy_read_struct(&png, &info, nullptr); }

    png_structp png = nullptr;
    png_infop info = nullptr;
  };

  std::string_view rest_;
  Handles handles_;
};

}  // namespace

std::unique_ptr<Decoder> open_png(std::string_view bytes) {
  return std::make_unique<PngDecoder>(bytes);
}

}  // namespace fulmen::detail
