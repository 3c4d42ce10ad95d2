#pragma once

#include <fulmen/core/node.h>

// Combines config files and command-line options into one tree, in which each object is a map of
// `class_path` and `init_args`. Later values win.
namespace fulmen::detail {

/// Sections are merged key by key; lists are replaced.
void merge_config(Node& config, Node later);

/// The same for a file, whose keys may also be those of the command line: `trainer.max_steps`, or
/// `callbacks+` to add to a list.
void merge_file(Node& config, Node file);

/// Sets a dotted name, such as "model.sizes". A name that ends in "+" adds to a list of objects.
void set_option(Node& config, std::string name, Node value);

/// The class that an object or a bare class path names, without its Python modules: "Adam" for
/// `torch.optim.Adam`. Empty if it names none.
std::string class_named_by(const Node& object);

/// The value that a dotted name stands for, or else the nearest section around it.
const Node& nearest_node(const Node& config, const std::string& name);

}  // namespace fulmen::detail
