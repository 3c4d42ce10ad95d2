// Stands in for the decoders in a build without their libraries.
#include <fulmen/core/error.h>
#include <fulmen/data/images/decoder.h>

namespace fulmen::detail {

void Decoder::require_libraries() {
  throw InputError(
      "this fulmen was built without the libraries that ImageFolderData needs. Install "
      "libjpeg-turbo, libpng, libwebp and libexif, and build with -DFULMEN_IMAGES=ON; ./dev does "
      "both.");
}

std::unique_ptr<Decoder> Decoder::open(std::string_view /*bytes*/) {
  require_libraries();
  return nullptr;
}

int Decoder::orientation() const {
  require_libraries();
  return 1;
}

}  // namespace fulmen::detail
