#pragma once

#include <fulmen/cli/catalog.h>

namespace fulmen::detail {

/// Help on a class or a section, or with an empty topic the overview. Throws InputError.
std::string help_text(const Catalog& catalog, const std::string& topic);

}  // namespace fulmen::detail
