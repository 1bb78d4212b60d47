#include "harness/torch/recorder/loop_cuts.hpp"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "harness/core/trace/cut.hpp"
#include "harness/torch/recorder/counterparts.hpp"

namespace lockstep {
namespace {

constexpr std::string_view kOnlyPart = "0";

class LeadingCuts final : public LoopCuts {
 public:
  at::Tensor visit(const std::string& name, const at::Tensor& values, bool /*stacked*/) override {
    kept_.set(cut::key_of(name, kOnlyPart), values);
    return {};
  }
  [[nodiscard]] Tensors kept() const override { return kept_; }

 private:
  Tensors kept_;
};

/// LAYER/CALL/ROLE, where the layer is a parameter and an operator.
struct CutName {
  std::string layer;
  std::int64_t call;
  std::string role;

  explicit CutName(std::string_view name) : role(cut::role_of(name)) {
    name.remove_suffix(role.size() + 1);
    call = std::stoll(std::string(cut::role_of(name)));
    layer = name.substr(0, name.rfind('/'));
  }
};

class FollowingCuts final : public LoopCuts {
 public:
  FollowingCuts(Tensors leader, double reach) : leader_(std::move(leader)), reach_(reach) {
    for (const auto& [key, values] : leader_) {
      const std::string_view text = key.starts_with("cut/") ? cut::Key(key).name : "";
      if (text.empty() || text.ends_with(cut::kPartial) || cut::is_gradient(text)) continue;
      const CutName name(text);
      calls_[{name.layer, name.role}].numbers.insert(name.call);
    }
    for (auto& [place, calls] : calls_) {
      for (const std::int64_t number : calls.numbers)
        calls.tensors.add(leader_[key_of(place.first, number, place.second)]);
    }
  }

  at::Tensor visit(const std::string& text, const at::Tensor& values, bool /*stacked*/) override {
    const CutName name(text);
    const Paired* paired = pair_up(name, values);
    std::vector<std::string> keys;
    std::vector<at::Tensor> led;
    for (const std::int64_t number : paired != nullptr ? paired->numbers : std::vector<std::int64_t>()) {
      keys.push_back(key_of(name.layer, number, name.role));
      if (const at::Tensor* found = leader_.find(keys.back())) led.push_back(*found);
    }
    const at::Tensor whole =
        !led.empty() && led.size() == keys.size() ? paired->match.join(led, values.sizes()) : at::Tensor();
    if (!whole.defined()) {
      note_order(text + "-unshared");
      return {};
    }
    std::vector<at::Tensor> own;
    for (const std::string& key : keys) {
      note_order(cut::Key(key).name);
      if (own_.find(key) == nullptr) own_.set(key, leader_[key].clone());
      own.push_back(own_[key]);
    }
    paired->match.spread(values, own);
    return reach_ == 0 || ((whole - values).norm() <= reach_ * values.norm()).item<bool>() ? whole : at::Tensor();
  }

  void called(std::string_view name) override {
    if (const std::string key = cut::key_of(name, cut::kCalled); own_.find(key) == nullptr)
      own_.set(key, at::ones({}, at::kLong));
  }
  [[nodiscard]] bool writes() const override { return true; }
  [[nodiscard]] Tensors kept() const override { return own_; }

 private:
  /// The leader's calls of a layer that have a tensor in some role.
  struct Calls {
    std::set<std::int64_t> numbers;
    Counterparts tensors;
  };

  /// The leader's calls that stand for one of the follower's.
  struct Paired {
    Counterparts::Match match;
    std::vector<std::int64_t> numbers;
  };

  static std::string key_of(const std::string& layer, std::int64_t call, const std::string& role) {
    return cut::key_of(fmt::format("{}/{}/{}", layer, call, role), kOnlyPart);
  }

  /// The first of a call's tensors that the leader has too decides for all of them.
  const Paired* pair_up(const CutName& name, const at::Tensor& values) {
    if (const auto known = paired_.find({name.layer, name.call}); known != paired_.end()) return &known->second;
    const auto calls = calls_.find({name.layer, name.role});
    const auto match = calls != calls_.end() ? calls->second.tensors.find(values, /*by_value=*/true) : std::nullopt;
    if (!match) return nullptr;
    Paired& paired = paired_[{name.layer, name.call}] = {.match = *match};
    for (const Counterparts::Piece& piece : match->pieces) {
      paired.numbers.push_back(*std::next(calls->second.numbers.begin(), static_cast<std::ptrdiff_t>(piece.index)));
      note_in_other_roles(name, paired.numbers.back(), piece);
    }
    return &paired;
  }

  /// A call whose input is data is told by its output, and the next one may be told by its input.
  void note_in_other_roles(const CutName& name, std::int64_t number, Counterparts::Piece piece) {
    for (auto calls = calls_.lower_bound({name.layer, ""}); calls != calls_.end() && calls->first.first == name.layer;
         ++calls) {
      const std::set<std::int64_t>& numbers = calls->second.numbers;
      piece.index = std::distance(numbers.begin(), numbers.find(number));
      if (calls->first.second != name.role && numbers.contains(number)) calls->second.tensors.note_given(piece);
    }
  }

  void note_order(std::string_view name) {
    if (const std::string key = cut::key_of(name, cut::kOrder); own_.find(key) == nullptr)
      own_.set(key, at::scalar_tensor(std::ssize(own_), at::kLong));
  }

  Tensors leader_;
  double reach_;
  std::map<std::pair<std::string, std::string>, Calls> calls_;
  std::map<std::pair<std::string, std::int64_t>, Paired> paired_;
  Tensors own_;
};

}  // namespace

std::shared_ptr<LoopCuts> leading_cuts() { return std::make_shared<LeadingCuts>(); }

std::shared_ptr<LoopCuts> following_cuts(const Tensors& leader, double reach) {
  return std::make_shared<FollowingCuts>(leader, reach);
}

}  // namespace lockstep
