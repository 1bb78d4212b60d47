#include "harness/train/registry.hpp"

#include <stdexcept>

namespace lockstep {
namespace {

template <class Entry>
void add(Named<Entry>& entries, const std::string& name, Entry entry) {
  if (entries.find(name) != nullptr) throw std::logic_error("'" + name + "' is registered twice");
  entries.set(name, std::move(entry));
}

}  // namespace

Registry& registry() {
  static Registry all;
  return all;
}

void detail::add_scenario(const std::string& name, std::function<AnyScenario(Size)> describe) {
  add(registry().scenarios, name, std::move(describe));
}

bool register_mode(const Mode& mode) {
  add(registry().modes, mode.name, mode);
  return true;
}

bool register_combinations(const std::vector<std::string>& cases) {
  registry().combinations.insert(registry().combinations.end(), cases.begin(), cases.end());
  return true;
}

bool register_faults(const std::vector<Fault>& faults) {
  for (const Fault& fault : faults) add(registry().faults, fault.name, fault);
  return true;
}

}  // namespace lockstep
