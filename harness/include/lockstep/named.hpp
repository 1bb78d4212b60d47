#pragma once

#include <cstddef>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace lockstep {

/// Values by name, in the order in which they were added.
template <class Value>
class Named {
 public:
  using Item = std::pair<std::string, Value>;

  Named() = default;
  Named(std::initializer_list<Item> items) {
    for (const auto& [name, value] : items) set(name, value);
  }

  /// Adds a value, or replaces one in its place.
  void set(const std::string& name, Value value) {
    const auto [place, added] = index_.try_emplace(name, items_.size());
    if (added) {
      items_.emplace_back(name, std::move(value));
    } else {
      items_[place->second].second = std::move(value);
    }
  }

  /// Sets every value of `others` under `prefix` and its name.
  void merge(const Named& others, const std::string& prefix = "") {
    for (const auto& [name, value] : others) set(prefix + name, value);
  }

  /// Null if there is no such name.
  [[nodiscard]] const Value* find(const std::string& name) const {
    const auto place = index_.find(name);
    return place == index_.end() ? nullptr : &items_[place->second].second;
  }

  const Value& operator[](const std::string& name) const {
    if (const Value* value = find(name)) return *value;
    throw std::out_of_range("there is no tensor named '" + name + "'");
  }

  /// The values whose names begin with `prefix`, under the rest of their names.
  [[nodiscard]] Named under(const std::string& prefix) const {
    Named found;
    for (const auto& [name, value] : items_) {
      if (name.starts_with(prefix)) found.set(name.substr(prefix.size()), value);
    }
    return found;
  }

  /// The same names, each with `function(value)`.
  template <class Function>
  [[nodiscard]] auto map(const Function& function) const {
    Named<decltype(function(std::declval<const Value&>()))> mapped;
    for (const auto& [name, value] : items_) mapped.set(name, function(value));
    return mapped;
  }

  [[nodiscard]] std::vector<Value> values() const {
    std::vector<Value> all;
    all.reserve(items_.size());
    for (const auto& item : items_) all.push_back(item.second);
    return all;
  }

  [[nodiscard]] auto begin() const { return items_.begin(); }
  [[nodiscard]] auto end() const { return items_.end(); }
  [[nodiscard]] std::size_t size() const { return items_.size(); }
  [[nodiscard]] bool empty() const { return items_.empty(); }

 private:
  std::vector<Item> items_;
  std::unordered_map<std::string, std::size_t> index_;
};

}  // namespace lockstep
