#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/plugins/native_amp.h>
#include <fulmen/plugins/precisions.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

struct Precision {
  /// The usual name comes first.
  std::array<std::string_view, 3> spellings;
  /// Empty without autocast.
  std::string_view dtype;
};

constexpr Precision kPrecisions[] = {{{"32-true", "32", "fp32"}, ""},
                                     {{"16-mixed", "16", "fp16"}, "float16"},
                                     {{"bf16-mixed", "bf16", "bf16"}, "bfloat16"}};

const Precision& find_precision(const std::string& spelling) {
  for (const Precision& precision : kPrecisions) {
    if (std::ranges::count(precision.spellings, lowercase(spelling)) > 0) return precision;
  }
  throw OptionError(
      "trainer.precision",
      fmt::format("cannot be '{}'. Choose from: 32-true, 16-mixed, bf16-mixed.", spelling));
}

}  // namespace

std::string canonical_precision(const std::string& spelling) {
  return std::string(find_precision(spelling).spellings.front());
}

std::unique_ptr<PrecisionPlugin> make_precision_plugin(const std::string& spelling,
                                                       AmpOptions options) {
  const Precision& precision = find_precision(spelling);
  if (precision.dtype.empty()) return std::make_unique<FullPrecision>(options);
  if (!options.dtype) options.dtype = precision.dtype;
  return std::make_unique<NativeAmp>(options);
}

}  // namespace fulmen::detail
