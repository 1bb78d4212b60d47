#include "harness/core/trace/key.hpp"

#include <array>
#include <stdexcept>

namespace lockstep {
namespace {

// In the order of Kind.
constexpr std::array<std::string_view, 16> kPrefixes = {
    "input/", "noise/",  "draw/",  "output/", "loss",  "grad/",   "grad_norm", "lr",
    "param/", "buffer/", "optim/", "ema/",    "eval/", "export/", "replica/",  "cut/"};

std::string_view prefix_of(Kind kind) { return kPrefixes.at(static_cast<std::size_t>(kind)); }

}  // namespace

std::optional<Kind> find_kind(std::string_view key) {
  for (std::size_t kind = 0; kind < kPrefixes.size(); ++kind) {
    const std::string_view prefix = kPrefixes.at(kind);
    if (prefix.ends_with('/') ? key.starts_with(prefix) : key == prefix) return static_cast<Kind>(kind);
  }
  return std::nullopt;
}

Kind kind_of(std::string_view key) {
  if (const std::optional<Kind> kind = find_kind(key)) return *kind;
  throw std::invalid_argument("'" + std::string(key) + "' is not a trace key");
}

std::string_view name_of(Kind kind) { return prefix_of(kind).substr(0, prefix_of(kind).find('/')); }

Key Key::parse(std::string_view text) {
  const Kind kind = kind_of(text);
  const std::string rest(text.substr(prefix_of(kind).size()));
  if (kind == Kind::OptimizerState) {
    const std::size_t slash = rest.rfind('/');
    return {.kind = kind, .name = rest.substr(0, slash), .part = rest.substr(slash + 1)};
  }
  if (kind == Kind::Replica) {
    const std::size_t slash = rest.find('/');
    return {.kind = kind, .name = rest.substr(slash + 1), .part = rest.substr(0, slash)};
  }
  return {.kind = kind, .name = rest};
}

std::string Key::text() const {
  const std::string prefix(prefix_of(kind));
  if (kind == Kind::OptimizerState) return prefix + name + "/" + part;
  if (kind == Kind::Replica) return prefix + part + "/" + name;
  return prefix + name;
}

bool is_state(Kind kind) { return kind >= Kind::Parameter && kind <= Kind::Ema; }

bool is_statistic(std::string_view key) {
  return key.ends_with("running_mean") || key.ends_with("running_var") || key.ends_with("num_batches_tracked");
}

}  // namespace lockstep
