#pragma once

#include <fulmen/models/exported/graph.h>

namespace fulmen::detail {

/// Replaces each group of nodes that a Fusion matches by one node, which keeps them as its parts.
/// It is for a graph whose nodes have their `last_reads`, and brings those up to date.
void fuse(Graph& graph);

/// For each value of a graph that is not fused yet, whether nothing but products reads it, perhaps
/// through views. It may then be rounded to the type of autocast beforehand. An embedding's weight
/// counts too.
std::vector<bool> autocast_factors(const Graph& graph);

/// Has each node free the values that nothing after it reads, as soon as Python would.
void note_last_reads(Graph& graph);

}  // namespace fulmen::detail
