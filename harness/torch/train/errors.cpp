#include "harness/torch/train/errors.hpp"

#include <c10/util/Exception.h>
#include <fmt/format.h>

#include <regex>

namespace lockstep {

std::string message_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  const std::string text = from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
  std::string message = text.substr(0, text.find("\nException raised from"));
  const bool out_of_memory = dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
                             dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
                             message.find("DefaultCPUAllocator: can't allocate") != std::string::npos;
  if (!out_of_memory || message.find("out of memory. A check") != std::string::npos) return message;
  return fmt::format(
      "out of memory. A check holds the reference beside the mode, in float64; use a smaller --batch or --size, or "
      "fewer --replicas or --members.\n({})",
      message);
}

std::optional<std::string> missing_kernel(const std::string& message) {
  static const std::regex kLacks(
      R"("[^"\n]+" not implemented for '\w+'|Batching rule not implemented for [\w:]+|)"
      R"(Could not run '[^']+' with arguments from the '\w+' backend|vmap: We do not [^.\n]+|)"
      R"(could not create a primitive descriptor[^.\n]*|derivative for [\w:']+ is not implemented)");
  std::smatch found;
  return std::regex_search(message, found, kLacks) ? std::optional(found.str()) : std::nullopt;
}

void rethrow_from(const std::string& where) {
  try {
    throw;
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("in {}: {}", where, message_of(error)));
  } catch (const EarlyExit&) {
    throw;
  } catch (...) {
    throw std::runtime_error(fmt::format("in {}: an exception that is no std::exception", where));
  }
}

}  // namespace lockstep
