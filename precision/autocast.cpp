#include <ATen/autocast_mode.h>
#include <fulmen/backend/recurrent_layers.h>
#include <fulmen/precision/autocast.h>

namespace fulmen {

namespace autocast = at::autocast;

AutocastGuard::AutocastGuard(c10::DeviceType device, std::optional<c10::ScalarType> dtype)
    : device_(device),
      was_enabled_(autocast::is_autocast_enabled(device)),
      was_caching_(autocast::is_autocast_cache_enabled()),
      previous_dtype_(autocast::get_autocast_dtype(device)) {
  if (dtype) {
    if (device == c10::kCPU) detail::install_widening();
    if (device == c10::kCUDA) detail::install_recurrent_rule();
    autocast::set_autocast_dtype(device, *dtype);
  }
  autocast::set_autocast_enabled(device, dtype.has_value());
  // The cache of cast weights saves little, and stops a model from learning in two ways: a cast
  // outlives the step that changes its weight, or one made without gradients is used again.
  autocast::set_autocast_cache_enabled(false);
  autocast::increment_nesting();
}

AutocastGuard::~AutocastGuard() {
  // Code inside the guard may have turned the cache back on.
  if (autocast::decrement_nesting() == 0) autocast::clear_cache();
  autocast::set_autocast_cache_enabled(was_caching_);
  autocast::set_autocast_enabled(device_, was_enabled_);
  autocast::set_autocast_dtype(device_, previous_dtype_);
}

}  // namespace fulmen
