#pragma once

#include <fulmen/cli/judgement.h>

namespace fulmen::detail {

/// An SVG of each contender's training loss, above its distance from the first contender's.
std::string loss_chart(const std::vector<Contender>& contenders);

}  // namespace fulmen::detail
