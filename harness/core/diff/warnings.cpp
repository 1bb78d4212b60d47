#include "harness/core/diff/warnings.hpp"

#include <fmt/format.h>

#include "harness/core/judge/gap.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {
namespace {

bool is_zero(const Array& array) {
  const Gap alone = measure(array, array);
  return alone.reference_squares == 0 && alone.elements == array.size();
}

}  // namespace

void Warnings::read_up_to(std::int64_t last, const Trace& run) {
  if (parameters_.empty()) {
    last_ = run.read(-1).taken;
    for (const auto& item : last_.under("param/")) parameters_.push_back(item.first);
  }
  for (; next_ < std::min(run.header().steps, last + 1); ++next_) {
    const Record step = run.read(next_).taken;
    for (const std::string& name : parameters_) {
      const Array* gradient = had_gradient_.contains(name) ? nullptr : step.find("grad/" + name);
      if (gradient != nullptr && !is_zero(*gradient)) had_gradient_.insert(name);
      if (moved_.contains(name) || run.header().frozen.contains(name)) continue;
      const Array* before = last_.find("param/" + name);
      const Array* after = step.find("param/" + name);
      if (before != nullptr && after != nullptr && !same_bits(*before, *after)) moved_.insert(name);
    }
    last_ = step;
  }
}

std::vector<std::string> Warnings::of(const Header& header) const {
  std::vector<std::string> warnings;
  const auto warn = [&](const std::string& what, const auto& applies) {
    std::vector<std::string> names;
    for (const std::string& name : parameters_) {
      if (!header.frozen.contains(name) && applies(name, header.unheld.contains(name))) names.push_back(name);
    }
    if (!names.empty()) warnings.push_back(fmt::format("{}: {}.", what, first_few(names)));
  };
  const std::string steps = so_many(header.steps, "step");
  warn("These parameters ask for a gradient, but no optimizer holds them",
       [&](const std::string& name, bool unheld) { return unheld && !moved_.contains(name); });
  warn("These parameters got no gradient in " + steps,
       [&](const std::string& name, bool unheld) { return !unheld && !had_gradient_.contains(name); });
  warn("These parameters had a gradient, but did not move in " + steps, [&](const std::string& name, bool unheld) {
    return !unheld && had_gradient_.contains(name) && !moved_.contains(name);
  });

  std::set<std::string> drifting;
  for (const auto& item : last_) {
    const Key key = Key::parse(item.first);
    if (key.kind == Kind::Replica && kind_of(key.name) == Kind::Parameter) drifting.insert(Key::parse(key.name).name);
  }
  if (!drifting.empty()) {
    warnings.push_back(fmt::format("The replicas drift apart in {}. Are their gradients reduced?",
                                   first_few({drifting.begin(), drifting.end()})));
  }
  return warnings;
}

}  // namespace lockstep
