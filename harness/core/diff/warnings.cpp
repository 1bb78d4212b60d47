#include "harness/core/diff/warnings.hpp"

#include <fmt/format.h>

#include "harness/core/system/wording.hpp"

namespace lockstep {
namespace {

bool is_zero(const Array& array) {
  for (std::size_t i = 0; i < array.size(); ++i) {
    if (array.element(i) != 0) return false;
  }
  return true;
}

}  // namespace

std::vector<std::string> warnings_from(const Trace& run) {
  const Header& header = run.header();
  const Record initial = run.read(-1).taken.under("param/");
  std::set<std::string> had_gradient;
  std::set<std::string> moved;
  Record step;
  for (std::int64_t index = 0; index < header.steps; ++index) {
    step = run.read(index).taken;
    for (const auto& [name, before] : initial) {
      const Array* gradient = had_gradient.contains(name) ? nullptr : step.find("grad/" + name);
      if (gradient != nullptr && !is_zero(*gradient)) had_gradient.insert(name);
      const Array* after = moved.contains(name) || header.frozen.contains(name) ? nullptr : step.find("param/" + name);
      if (after != nullptr && !same_bits(before, *after)) moved.insert(name);
    }
  }

  std::vector<std::string> warnings;
  const auto warn = [&](const std::string& what, const auto& applies) {
    std::vector<std::string> names;
    for (const auto& item : initial) {
      if (!header.frozen.contains(item.first) && applies(item.first, header.unheld.contains(item.first)))
        names.push_back(item.first);
    }
    if (!names.empty()) warnings.push_back(fmt::format("{}: {}.", what, first_few(names)));
  };
  const std::string steps = so_many(header.steps, "step");
  warn("These parameters ask for a gradient, but no optimizer holds them",
       [&](const std::string& name, bool unheld) { return unheld && !moved.contains(name); });
  warn("These parameters got no gradient in " + steps,
       [&](const std::string& name, bool unheld) { return !unheld && !had_gradient.contains(name); });
  warn("These parameters had a gradient, but did not move in " + steps, [&](const std::string& name, bool unheld) {
    return !unheld && had_gradient.contains(name) && !moved.contains(name);
  });

  std::set<std::string> drifting;
  for (const auto& item : step) {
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
