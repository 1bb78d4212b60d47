#pragma once

#include <string>
#include <vector>

namespace lockstep {

/// Says briefly which of `all` dotted names are `chosen`, as in "blocks.*.residual.* and head.bias".
std::string describe_names(const std::vector<std::string>& chosen, const std::vector<std::string>& all);

}  // namespace lockstep
