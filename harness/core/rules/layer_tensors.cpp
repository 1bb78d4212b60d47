#include "harness/core/rules/layer_tensors.hpp"

#include <algorithm>
#include <regex>
#include <set>
#include <unordered_map>

#include "harness/core/judge/gap.hpp"
#include "harness/core/judge/margins.hpp"
#include "harness/core/trace/cut.hpp"

namespace lockstep {
namespace {

/// All that the reference met, in its order. Those that it does not share have no micro-batches.
std::vector<LayerTensor> cuts_of(const LayerStep& step) {
  std::vector<std::pair<double, std::string_view>> order;
  std::unordered_map<std::string_view, std::vector<Triple>> shared;
  for (const auto& [text, array] : step.truth) {
    if (kind_of(text) != Kind::Cut) continue;
    const cut::Key key(text);
    if (key.part == cut::kOrder && array.size() == 1) {
      order.emplace_back(array.element(0), key.name);
    } else if (const std::optional<Triple> triple = triple_of(step, text)) {
      shared[key.name].push_back(*triple);
    }
  }
  std::ranges::sort(order);
  std::vector<LayerTensor> cuts;
  int unshared = 0;
  std::set<std::string_view> owners;  // of those
  for (const auto& [place, name] : order) {
    cuts.push_back({.key = std::string("cut/").append(name),
                    .layer = cut::layer_of(name),
                    .backward = cut::is_gradient(name),
                    .far = unshared >= tolerance::layers::kFar && owners.size() > 1,
                    .micro_batches = std::move(shared[name])});
    if (const Array* terms = step.own.find(cut::key_of(std::string(name).append(cut::kTerms), "step")))
      cuts.back().magnified = terms->element(0);
    cuts.back().rounded = step.truth.find(cut::key_of(std::string(name).append(cut::kRounded), "step")) != nullptr;
    unshared = cuts.back().micro_batches.empty() ? unshared + 1 : 0;
    owners.insert(name.substr(0, name.find('/')));
    if (unshared == 0) owners.clear();
  }
  return cuts;
}

double gradient_norm_of(const Record& record) {
  Gap whole;
  for (const auto& [key, array] : record) {
    if (kind_of(key) == Kind::Gradient) whole += measure(array, array);
  }
  return whole.reference();
}

/// What undoes the clipping, through which one wrong gradient would scale all the others.
double unclipping(const Record& record) {
  const double factor = record["grad_norm"].element(0) / gradient_norm_of(record);
  return std::isnormal(factor) ? factor : 1;
}

/// By parameter.
std::unordered_map<std::string_view, double> partial_norms(const Record& candidate, double unclipped) {
  std::unordered_map<std::string_view, double> norms;
  double all = 0;
  for (const auto& [text, array] : candidate) {
    const std::string_view name = kind_of(text) == Kind::Cut ? cut::Key(text).name : "";
    if (!name.ends_with(cut::kPartial) || array.size() != 1 || !std::isfinite(array.element(0))) continue;
    double& norm = norms[name.substr(0, name.size() - cut::kPartial.size())];
    norm = std::hypot(norm, array.element(0));
    all = std::hypot(all, array.element(0));
  }
  if (all == 0) return {};
  // A loop may divide the gradients after it has added them up.
  const double factor =
      std::min(1.0, tolerance::layers::kMostCancelled * unclipped * gradient_norm_of(candidate) / all);
  for (auto& item : norms) item.second *= factor;
  return norms;
}

bool is_far_after(const LayerTensor& cut) { return cut.micro_batches.empty() && cut.far; }

}  // namespace

std::optional<Triple> triple_of(const LayerStep& step, const std::string& key) {
  const Triple triple{{step.truth.find(key)}, {step.own.find(key)}, {step.candidate.find(key)}};
  for (const Triple::Side& side : {triple.truth, triple.own, triple.candidate}) {
    if (side.values == nullptr || side.values->type == Array::Type::Int64 ||
        side.values->shape != triple.truth.values->shape)
      return std::nullopt;
  }
  return triple;
}

std::vector<LayerTensor> layer_tensors(const LayerStep& step) {
  std::vector<LayerTensor> cuts = cuts_of(step);
  // An output follows the last forward cut, and a parameter's gradient the last gradient of its layer's output.
  std::optional<std::size_t> last_forward;
  std::unordered_map<std::string, std::size_t> last_backward;
  std::set<std::string> shared_layers;
  const bool all_shared =
      !cuts.empty() && std::ranges::none_of(cuts, [](const LayerTensor& cut) { return cut.micro_batches.empty(); });
  for (std::size_t place = 0; place < cuts.size(); ++place) {
    const LayerTensor& cut = cuts[place];
    if (!cut.micro_batches.empty()) shared_layers.insert(cut.layer);
    if (!cut.backward) last_forward = place;
    if (cut.backward && cut::role_of(cut.key).starts_with("out")) last_backward[cut.layer] = place;
    if (cut.backward) last_backward.try_emplace(cut.layer, place);
  }

  const auto has_norm = [](const Record* record) {
    return record->find("grad_norm") != nullptr && (*record)["grad_norm"].size() == 1;
  };
  const bool clips = std::ranges::all_of(std::array{&step.truth, &step.own, &step.candidate}, has_norm);
  const auto factors = clips ? std::array{unclipping(step.truth), unclipping(step.own), unclipping(step.candidate)}
                             : std::array{1.0, 1.0, 1.0};

  const auto partials = partial_norms(step.candidate, factors.back());

  std::vector<std::vector<LayerTensor>> after(cuts.size() + 1);
  for (const auto& [key, array] : step.truth) {
    const Kind kind = kind_of(key);
    std::optional<Triple> triple = kind == Kind::Output || kind == Kind::Gradient ? triple_of(step, key) : std::nullopt;
    if (kind == Kind::Gradient && step.candidate.find(key) == nullptr && measure(array, array).reference() > 0)
      after.back().push_back({.key = key, .kind = kind, .backward = true});
    if (!triple) continue;
    LayerTensor tensor{.key = key, .kind = kind, .backward = kind == Kind::Gradient};
    std::optional<std::size_t> place = last_forward;
    if (tensor.backward) {
      tensor.layer = cut::layer_of(Key::parse(key).name);
      if (const auto partial = partials.find(Key::parse(key).name); partial != partials.end())
        tensor.partial = partial->second;
      if (const Array* terms = step.truth.find(cut::key_of(Key::parse(key).name.append(cut::kTerms), "step")))
        tensor.terms = terms->element(0);
      if (const Array* gap = step.candidate.find(cut::key_of(Key::parse(key).name.append(cut::kShipped), "step")))
        tensor.from_shipped = gap->element(0) * factors.back();
      // One operator may take the parameters of a module and of its children, as attention does.
      auto found = last_backward.find(tensor.layer);
      if (found == last_backward.end()) found = last_backward.find(cut::layer_of(tensor.layer));
      place = found != last_backward.end() ? std::optional(found->second) : std::nullopt;
      std::tie(triple->truth.factor, triple->own.factor, triple->candidate.factor) = std::tuple_cat(factors);
    } else if (place) {
      tensor.layer = cuts[*place].layer;
    }
    // Inside a custom function a layer shows its forward pass alone, and a tied weight's cuts go by other names.
    tensor.far = place ? is_far_after(cuts[*place]) : !all_shared && !shared_layers.contains(tensor.layer);
    tensor.micro_batches = {*triple};
    after[place.value_or(cuts.size())].push_back(std::move(tensor));
  }

  std::vector<LayerTensor> tensors;
  for (std::size_t place = 0; place < after.size(); ++place) {
    if (place < cuts.size()) tensors.push_back(std::move(cuts[place]));
    std::ranges::move(after[place], std::back_inserter(tensors));
  }
  return tensors;
}

Decisions decisions_in(const Record& truth) {
  static const std::regex kSlopes(
      "piecewise|relu|threshold|hard|clamp|clip|^abs|l1_|margin|grid_|median|^a?m(ax|in)(imum)?$|max_pool|^[gl][et]$");
  static const std::regex kRoutes("topk|sort|^(arg)?m(ax|in)$|round|floor|ceil|trunc|sign|bucketize|multinomial");
  Decisions found;
  for (const auto& item : truth) {
    if (!item.first.ends_with(cut::kCalled) || kind_of(item.first) != Kind::Cut) continue;
    const std::string name(cut::Key(item.first).name);
    found.routes = found.routes || std::regex_search(name, kRoutes);
    found.slopes = found.slopes || found.routes || std::regex_search(name, kSlopes);
  }
  return found;
}

}  // namespace lockstep
