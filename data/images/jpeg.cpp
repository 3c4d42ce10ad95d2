#include <ATen/ops/empty.h>
#include <fulmen/core/error.h>
#include <fulmen/data/images/decoder.h>

#include <algorithm>
#include <cstdio>
// clang-format off: jerror.h needs jpeglib.h.
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

namespace fulmen::detail {
namespace {

class JpegDecoder final : public Decoder {
 public:
  explicit JpegDecoder(std::string_view bytes) {
    info_.err = jpeg_std_error(&errors_);
    errors_.error_exit = [](j_common_ptr info) { throw InputError(last_message(info)); };
    errors_.emit_message = note_warning;
    info_.client_data = this;
    jpeg_create_decompress(&info_);
    destroyer_.reset(&info_);
    jpeg_mem_src(&info_, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&info_, TRUE);
    if (info_.data_precision != 8) throw InputError("it is a JPEG with more than 8 bits");
    width = info_.image_width;
    height = info_.image_height;
    ends_properly = bytes.ends_with("\xFF\xD9");
    for (const auto* marker = info_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (data.starts_with("Exif") && metadata_.exif.empty()) metadata_.exif = data;
      if (data.starts_with("http://ns.adobe.com/xap/1.0/")) metadata_.xmp = data;
    }
  }

  at::Tensor decode(const Box& part) override {
    start();
    // Colours are interpolated from their neighbours, so the pixels at a cut would differ.
    constexpr int64_t kMargin = 16;
    auto left = static_cast<JDIMENSION>(std::max<int64_t>(part.left - kMargin, 0));
    auto columns =
        static_cast<JDIMENSION>(std::min(part.left + part.width + kMargin, width) - left);
    if (columns < width) jpeg_crop_scanline(&info_, &left, &columns);
    if (part.top > 0) jpeg_skip_scanlines(&info_, static_cast<JDIMENSION>(part.top));
    at::Tensor rows = at::empty({part.height, columns, info_.output_components}, at::kByte);
    for (int64_t row = 0; row < part.height; ++row)
      read_row(rows.data_ptr<uint8_t>() + row * rows.stride(0));
    if (info_.out_color_space == JCS_CMYK) convert_inks(rows);
    return part_of(rows, {part.left - left, 0, part.width, part.height});
  }

  void verify() override {
    info_.scale_denom = 8;
    start();
    std::vector<uint8_t> row(size_t{info_.output_width} * info_.output_components);
    while (info_.output_scanline < info_.output_height) read_row(row.data());
  }

 private:
  Metadata metadata() const override { return metadata_; }

  static std::string last_message(j_common_ptr info) {
    std::array<char, JMSG_LENGTH_MAX> message{};
    info->err->format_message(info, message.data());
    return message.data();
  }

  // libjpeg fills in what it cannot read. Its other warnings are about harmless slips.
  static void note_warning(j_common_ptr info, int level) {
    const int code = info->err->msg_code;
    if (level >= 0) return;
    if (code == JWRN_JPEG_EOF) throw InputError("the file is cut short");
    if (code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC)
      static_cast<JpegDecoder*>(info->client_data)->damage = last_message(info);
  }

  void start() {
    info_.out_color_space = info_.num_components == 4 ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(&info_);
  }

  void read_row(uint8_t* row) { jpeg_read_scanlines(&info_, &row, 1); }

  // In place, into the first three of the four. Adobe's files hold the inks inverted.
  void convert_inks(const at::Tensor& pixels) const {
    const int flip = info_.saw_Adobe_marker != 0 ? 0 : 255;
    auto* const first = pixels.data_ptr<uint8_t>();
    for (uint8_t* pixel = first; pixel != first + pixels.numel(); pixel += 4) {
      for (int ink = 0; ink < 3; ++ink)
        pixel[ink] = static_cast<uint8_t>(
            (std::abs(flip - pixel[ink]) * std::abs(flip - pixel[3]) + 127) / 255);
    }
  }

  Metadata metadata_;
  jpeg_error_mgr errors_{};
  jpeg_decompress_struct info_{};
  /// It also runs if the constructor throws.
  std::unique_ptr<jpeg_decompress_struct, decltype(&jpeg_destroy_decompress)> destroyer_{
      nullptr, jpeg_destroy_decompress};
};

}  // namespace

std::unique_ptr<Decoder> open_jpeg(std::string_view bytes) {
  return std::make_unique<JpegDecoder>(bytes);
}

}  // namespace fulmen::detail
