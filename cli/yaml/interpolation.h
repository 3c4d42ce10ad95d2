#pragma once

#include <fulmen/core/node.h>

// OmegaConf's `${trainer.default_root_dir}` and `${oc.env:NAME,default}`.
namespace fulmen::detail {

/// Replaces each of them in a whole config. One that leads nowhere stays, and its node is marked
/// `unresolved`: a prompt may well hold such text. Throws InputError for a cycle.
void resolve_interpolations(Node& config);

/// `written` is an option as it is to be saved, and `typed` as it was given. Text that came from
/// the environment may be a secret, so it gets its reference back.
void keep_references(Node& written, const Node& typed);

/// Writes any other `${` as `\${`, so that a saved config reads back as it is.
void escape_interpolations(Node& config);
/// Undoes that, and reads the environment again.
void resolve_saved_interpolations(Node& config);

}  // namespace fulmen::detail
