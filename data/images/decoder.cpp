#include <fulmen/core/error.h>
#include <fulmen/data/images/decoder.h>

#include <libexif/exif-data.h>
#include <optional>

namespace fulmen::detail {
namespace {

std::optional<int64_t> orientation_in_exif(const std::string& exif) {
  if (exif.empty()) return std::nullopt;
  constexpr std::string_view kStart("Exif\0\0", 6);
  const std::string whole = std::string(exif.starts_with(kStart) ? "" : kStart).append(exif);
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> data(exif_data_new(),
                                                                   exif_data_unref);
  if (!data) throw std::bad_alloc();
  // Otherwise it spends its time on adding the tags that the standard asks for.
  exif_data_unset_option(data.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);
  exif_data_load_data(data.get(), reinterpret_cast<const unsigned char*>(whole.data()),
                      static_cast<unsigned>(whole.size()));
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->size < exif_format_get_size(entry->format)) return std::nullopt;
  const ExifByteOrder order = exif_data_get_byte_order(data.get());
  // The standard says SHORT, but some cameras and editors write another type.
  if (entry->format == EXIF_FORMAT_SHORT || entry->format == EXIF_FORMAT_SSHORT)
    return exif_get_short(entry->data, order);
  if (entry->format == EXIF_FORMAT_LONG || entry->format == EXIF_FORMAT_SLONG)
    return exif_get_long(entry->data, order);
  return 1;
}

int orientation_in_xmp(std::string_view xmp) {
  for (const std::string_view start : {"tiff:Orientation=\"", "tiff:Orientation>"}) {
    const size_t at = xmp.find(start);
    if (at != std::string_view::npos && at + start.size() < xmp.size())
      return xmp[at + start.size()] - '0';
  }
  return 1;
}

}  // namespace

void Decoder::require_libraries() {}

std::unique_ptr<Decoder> Decoder::open(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xD8\xFF")) return open_jpeg(bytes);
  if (bytes.starts_with("\x89PNG")) return open_png(bytes);
  if (bytes.starts_with("RIFF")) return open_webp(bytes);
  throw InputError(bytes.empty() ? "the file is empty" : "it is no JPEG, PNG or WebP file");
}

int Decoder::orientation() const {
  const auto [exif, xmp] = metadata();
  const int64_t value = orientation_in_exif(exif).value_or(orientation_in_xmp(xmp));
  return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
}

at::Tensor Decoder::part_of(const at::Tensor& picture, const Box& part) {
  return picture.narrow(0, part.top, part.height).narrow(1, part.left, part.width).narrow(2, 0, 3);
}

}  // namespace fulmen::detail
