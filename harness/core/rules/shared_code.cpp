#include "harness/core/rules/shared_code.hpp"

#include <algorithm>

#include "harness/core/judge/margins.hpp"
#include "harness/core/trace/cut.hpp"

namespace lockstep {
namespace {

double usual_rounding(Precision format) { return tolerance::layers::kFloor * tolerance::layers::unit(format); }

bool has_large_own_error(const LayerRow& row, Precision format) {
  return row.state == LayerRow::State::Agrees && !row.in_fp8 && row.depth.reference_error > usual_rounding(format);
}

}  // namespace

bool has_large_own_errors(const LayerRows& rows, Precision format) {
  return std::ranges::any_of(rows, [&](const LayerRow& row) { return has_large_own_error(row, format); });
}

std::set<std::string> parameters_computed_with(const Record& truth) {
  std::set<std::string> names;
  for (const auto& item : truth) {
    const std::string_view name = kind_of(item.first) == Kind::Cut ? cut::Key(item.first).name : "";
    if (name.ends_with(cut::kComputed)) names.emplace(name.substr(0, name.size() - cut::kComputed.size()));
  }
  return names;
}

void distrust_own_errors(LayerRows& rows, const LayerRows& emulated, const std::set<std::string>& computed,
                         Precision format) {
  std::unordered_map<std::string_view, const LayerRow*> others;
  for (const LayerRow& row : emulated) others[row.depth.key] = &row;
  for (LayerRow& row : rows) {
    const auto other = others.find(row.depth.key);
    if (!has_large_own_error(row, format) || other == others.end() || !other->second->diverges()) continue;
    // Fused attention magnifies its rounding by terms that cancel, which the emulation lacks.
    if (row.depth.error * row.scale <= usual_rounding(format) * row.terms) continue;
    if (row.kind != Kind::Gradient) {
      row = *other->second;
    } else if (computed.contains(Key::parse(row.depth.key).name)) {
      row.apart = INFINITY;  // a kernel may add its terms up in 16 bits, so that is coarse, and no divergence
    }
  }
}

}  // namespace lockstep
