#include "harness/core/trace/held.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "harness/core/system/process.hpp"
#include "harness/core/system/sockets.hpp"

namespace lockstep {
namespace {

/// python/lockstep/_link/server.py is the other end.
std::vector<double> ask(const char* work, const Operands& operands, nlohmann::json request) {
  request.update({{"do", work}, {"size", operands.front()->size()}});
  for (const Array* array : operands) {
    if (array != nullptr)
      request["tensors"].push_back({array->held->room, array->held->number, name_of(array->precision())});
  }
  const Connection holder(operands.front()->held->room, "tensors");
  holder.send(request.dump() + "\n");
  std::int64_t length = 0;
  holder.receive(&length, sizeof length);
  const auto bytes = static_cast<std::size_t>(std::abs(length));
  std::vector<double> answer((bytes + sizeof(double) - 1) / sizeof(double));
  holder.receive(answer.data(), bytes);
  if (length >= 0) return answer;
  const std::string failure(reinterpret_cast<const char*>(answer.data()), bytes);
  if (tells_of_exhaustion(failure)) throw Crowded{};  // NOLINT(bugprone-std-exception-baseclass): see Crowded
  throw std::runtime_error("a tensor could not be measured in its training's process:\n" + failure);
}

}  // namespace

const void* Array::fetch() const {
  std::call_once(held->once, [this] {
    const auto values = std::make_shared<std::vector<double>>(ask("fetch", {this}, nlohmann::json::object()));
    held->copy = {values, values->data()};
  });
  return held->copy.get();
}

bool same_bits(const Array& first, const Array& second) {
  if (first.type != second.type || first.shape != second.shape) return false;
  if (are_held({&first, &second})) {
    return (first.held->room == second.held->room && first.held->number == second.held->number &&
            first.held->number >= 0) ||
           reduce("same_bits", {&first, &second}).at(0) != 0;
  }
  return first.bytes() == 0 || first.values() == second.values() ||
         std::memcmp(first.values(), second.values(), first.bytes()) == 0;
}

bool are_held(const Operands& operands) {
  return std::ranges::all_of(operands, [](const Array* array) { return array == nullptr || array->held; });
}

std::vector<double> reduce(const char* reduction, const Operands& operands, nlohmann::json arguments) {
  return ask(reduction, operands, std::move(arguments));
}

std::vector<double> reduce(const char* reduction, const Operands& operands) {
  return ask(reduction, operands, nlohmann::json::object());
}

}  // namespace lockstep
