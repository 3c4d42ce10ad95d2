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

/// `fulmen export`, on a config that still holds the options above. 'last' and 'best' look in
/// `run_dirs`.
void export_weights(Node tree, const Catalog& catalog,
                    const std::vector<std::filesystem::path>& run_dirs);

}  // namespace fulmen::detail
