#pragma once

#include <cstddef>
#include <initializer_list>
#include <stdexcept>
#include <string>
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
    if (2 * items_.size() >= index_.size()) grow(items_.size() + 1);
    std::size_t& entry = index_[place_of(name)];
    if (entry == 0) {
      items_.emplace_back(name, std::move(value));
      entry = items_.size();
    } else {
      items_[entry - 1].second = std::move(value);
    }
  }

  /// Sets every value of `others` under `prefix` and its name.
  void merge(const Named& others, const std::string& prefix = "") {
    if (const std::size_t most = items_.size() + others.size(); 2 * most > index_.size()) grow(most);
    for (const auto& [name, value] : others) set(prefix + name, value);
  }

  /// Null if there is no such name.
  [[nodiscard]] const Value* find(const std::string& name) const {
    const std::size_t entry = index_.empty() ? 0 : index_[place_of(name)];
    return entry == 0 ? nullptr : &items_[entry - 1].second;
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
    mapped.items_.reserve(items_.size());
    for (const auto& [name, value] : items_) mapped.items_.emplace_back(name, function(value));
    mapped.index_ = index_;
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
  template <class>
  friend class Named;

  /// Where the name is in the index, or would go.
  [[nodiscard]] std::size_t place_of(const std::string& name) const {
    const std::size_t mask = index_.size() - 1;
    std::size_t place = std::hash<std::string>()(name) & mask;
    while (index_[place] != 0 && items_[index_[place] - 1].first != name) place = (place + 1) & mask;
    return place;
  }

  /// Makes room in the index for so many values. They stay where they are, since a loop over them may replace one.
  void grow(std::size_t values) {
    std::size_t places = 8;
    while (places < 2 * values) places *= 2;
    index_.assign(places, 0);
    for (std::size_t i = 0; i < items_.size(); ++i) index_[place_of(items_[i].first)] = i + 1;
  }

  std::vector<Item> items_;
  /// A hash table of positions from 1. With a node and a second key for each of an ensemble's tensors, an
  /// unordered_map took a quarter of a large check's time.
  std::vector<std::size_t> index_;
};

}  // namespace lockstep
