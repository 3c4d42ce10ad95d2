#pragma once

#include <fulmen/cli/config.h>

namespace fulmen::detail {

/// The options of `fulmen export`.
struct ExportOptions {
  std::filesystem::path output;
  bool adapters = false;
  std::string submodule;

  void describe(Schema& schema);
};

/// `fulmen export`, on a config that still holds the options above.
void export_weights(Node tree, const Catalog& catalog);

}  // namespace fulmen::detail
