#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/plugins/float8_precision.h>
#include <fulmen/plugins/precisions.h>

#include <map>

namespace fulmen::detail {

std::vector<PrecisionPolicy> all_policies() {
  using Scale = PrecisionPolicy::Scale;
  return {
      {.name = "32-true"},
      {.name = "64-true", .weights = at::kDouble},
      {.name = "16-mixed", .autocast = at::kHalf, .scale = Scale::dynamic_for_float16},
      {.name = "bf16-mixed", .autocast = at::kBFloat16, .scale = Scale::dynamic_for_float16},
      {.name = "fp8-mixed",
       .autocast = at::kBFloat16,
       .scale = Scale::dynamic_for_float16,
       .float8 = true},
      {.name = "16-true", .weights = at::kHalf, .keep_batchnorm_fp32 = true, .scale = Scale::off},
      {.name = "bf16-true",
       .weights = at::kBFloat16,
       .keep_batchnorm_fp32 = true,
       .scale = Scale::off},
      {.name = "O0", .weights = at::kFloat, .scale = Scale::off},
      {.name = "O1", .autocast = at::kHalf, .scale = Scale::dynamic},
      {.name = "O2",
       .weights = at::kHalf,
       .keep_batchnorm_fp32 = true,
       .master_weights = true,
       .scale = Scale::dynamic},
      {.name = "O3", .weights = at::kHalf, .scale = Scale::off}};
}

PrecisionPolicy policy_of(const std::string& spelling) {
  const std::map<std::string, std::string> short_forms = {
      {"32", "32-true"},    {"fp32", "32-true"},    {"64", "64-true"},   {"16", "16-mixed"},
      {"fp16", "16-mixed"}, {"bf16", "bf16-mixed"}, {"fp8", "fp8-mixed"}};
  std::string wanted = lowercase(spelling);
  if (short_forms.contains(wanted)) wanted = short_forms.at(wanted);
  std::vector<std::string> names;
  for (const PrecisionPolicy& policy : all_policies()) {
    if (lowercase(policy.name) == wanted) return policy;
    names.push_back(policy.name);
  }
  // "02" for "O2" is a well-known slip.
  if (wanted.starts_with('0')) wanted.front() = 'O';
  throw OptionError("trainer.precision",
                    fmt::format("cannot be '{}'. {}", spelling, suggest(wanted, names)));
}

std::unique_ptr<PrecisionPlugin> make_precision_plugin(const std::string& spelling,
                                                       const AmpOptions& options) {
  const PrecisionPolicy policy = policy_of(spelling);
  if (policy.float8) return std::make_unique<Float8Precision>(policy, options);
  if (policy.autocast) return std::make_unique<NativeAmp>(policy, options);
  if (policy.has_16_bit_weights()) return std::make_unique<HalfPrecision>(policy, options);
  return std::make_unique<FullPrecision>(policy, options);
}

}  // namespace fulmen::detail
