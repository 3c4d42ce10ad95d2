#pragma once

#include <fulmen/cli/catalog.h>

namespace fulmen::detail {

/// A JSON Schema (draft 7) of configs. It requires no option, since a config may be one of several.
std::string json_schema(const Catalog& catalog);

}  // namespace fulmen::detail
