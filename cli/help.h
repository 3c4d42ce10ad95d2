#pragma once

#include <fulmen/cli/catalog.h>

namespace fulmen::detail {

/// Help on a class or a section, or with an empty topic the overview. Throws InputError.
std::string help_text(const Catalog& catalog, const std::string& topic);

/// The classes of one section, or with an empty name of all. Throws InputError.
std::string list_text(const Catalog& catalog, const std::string& section);

std::string version_text();

}  // namespace fulmen::detail
