// The keys of a run with cuts. A cut is an operator call that takes a parameter together with an activation.
// docs/traces.md describes the keys for users.
#pragma once

#include <string>
#include <string_view>

namespace lockstep::cut {

// After the @ of a key stands the micro-batch that the tensor belongs to, or one of these.
inline constexpr std::string_view kOrder = "order";    ///< a follower's place for this tensor, shared or not
inline constexpr std::string_view kCalled = "called";  ///< the follower called the operator of this name
/// In place of a tensor's name: the indices of a micro-batch's samples.
inline constexpr std::string_view kSamples = "samples";
/// After the name of a tensor, for its gradient. Where autograd passes it more than once, a count follows.
inline constexpr std::string_view kGradient = ".grad";
/// After the name of a parameter, for the norm of what one micro-batch adds to its gradient.
inline constexpr std::string_view kPartial = "/partial";
/// After the name of a small parameter or of a cut's gradient, for the root of the summed squares of the terms that
/// make up that gradient.
inline constexpr std::string_view kTerms = "/terms";
/// After the name of a tensor, if the candidate shows that only once it is rounded to FP8. The follower has then moved
/// its own as near to it as rounding goes.
inline constexpr std::string_view kRounded = "/fp8";
/// After the name of a parameter, if the follower's own code computes with it before a layer takes it.
inline constexpr std::string_view kComputed = "/computed";
/// After the name of a parameter, if the leader went without its CUDA graphs: the distance between its gradient and the
/// one that ships.
inline constexpr std::string_view kShipped = "/shipped";

inline std::string key_of(std::string_view name, std::string_view part) {
  return std::string("cut/").append(name).append("@").append(part);
}

/// A key in its parts. They point into it.
struct Key {
  std::string_view name;  ///< PARAMETER/OPERATOR/CALL/ROLE
  std::string_view part;

  explicit Key(std::string_view key) : part(key.substr(key.rfind('@') + 1)) {
    name = key.substr(0, key.rfind('@')).substr(std::string_view("cut/").size());
  }
};

inline std::string_view role_of(std::string_view name) { return name.substr(name.rfind('/') + 1); }
inline bool is_gradient(std::string_view name) { return role_of(name).find(kGradient) != std::string_view::npos; }

/// The dotted path of the module that owns a parameter or a cut's parameter. At the top, the parameter's own name.
inline std::string layer_of(std::string_view name) {
  const std::string_view parameter = name.substr(0, name.find('/'));
  return std::string(parameter.substr(0, parameter.rfind('.')));
}

}  // namespace lockstep::cut
