#include "harness/torch/audit/call.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/serialize.h>
#include <torch/version.h>
#include <unistd.h>

#include <fstream>

#include "harness/torch/train/formats.hpp"

namespace lockstep {
namespace {

constexpr const char* kFormat = "lockstep-call";
constexpr std::int64_t kVersion = 1;

std::string describe(const c10::IValue& value) {
  if (value.isList() && !value.toListRef().empty()) {
    const std::string first = describe(value.toListRef().front());
    return first.empty() ? "" : fmt::format("{} tensors from {}", value.toListRef().size(), first);
  }
  if (!value.isTensor() || !value.toTensor().defined()) return "";
  const at::Tensor& tensor = value.toTensor();
  const at::ScalarType dtype = tensor.scalar_type();
  return fmt::format("{}[{}]", at::isFloatingType(dtype) ? name_of(precision_of(dtype)) : c10::toString(dtype),
                     fmt::join(tensor.sizes(), ", "));
}

/// Lists become tuples too, since torch.load refuses the type tag of a list unless it may run code.
c10::IValue as_tuple(c10::ArrayRef<c10::IValue> values) {
  std::vector<c10::IValue> items;
  for (const c10::IValue& value : values) {
    const bool absent = value.isTensor() && !value.toTensor().defined();
    items.push_back(value.isList() ? as_tuple(value.toListRef()) : absent ? c10::IValue() : value);
  }
  return c10::ivalue::Tuple::create(std::move(items));
}

c10::IValue typed(const c10::IValue& value, const c10::TypePtr& type) {
  if (!value.isTuple()) return value;
  const auto optional = type->cast<c10::OptionalType>();
  c10::impl::GenericList list(
      (optional ? optional->getElementType() : type)->expect<c10::ListType>()->getElementType());
  for (const c10::IValue& item : value.toTupleRef().elements()) list.push_back(item);
  return list;
}

}  // namespace

std::string name_of(const c10::OperatorHandle& op) { return c10::toString(op.operator_name()); }

std::string signature_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  std::vector<std::string> parts;
  for (const c10::IValue& argument : arguments) {
    if (std::string part = describe(argument); !part.empty()) parts.push_back(std::move(part));
  }
  return fmt::format("{}({})", name_of(op), fmt::join(parts, ", "));
}

c10::IValue with_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, with_tensors(list.get(i), change));
  return list;
}

std::vector<c10::IValue> copies_of(c10::ArrayRef<c10::IValue> values) {
  std::vector<c10::IValue> copies;
  for (const c10::IValue& value : values) {
    copies.push_back(with_tensors(value, [](const at::Tensor& tensor) {
      // A number that was wrapped as a tensor takes no part in choosing the result's type, and a clone would.
      return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.detach().clone();
    }));
  }
  return copies;
}

std::filesystem::path Call::save() const {
  const auto content = c10::ivalue::Tuple::create(
      {kFormat, kVersion, TORCH_VERSION, op.schema().name(), op.schema().overload_name(), as_tuple(arguments)});
  const std::vector<char> bytes = torch::pickle_save(content);

  std::string name = std::filesystem::temp_directory_path() / "lockstep-call-XXXXXX.pt";
  const int made = mkstemps(name.data(), 3);
  if (made < 0 || close(made) != 0 ||
      !std::ofstream(name, std::ios::binary).write(bytes.data(), std::ssize(bytes)).flush()) {
    throw std::system_error(errno, std::generic_category(), "could not write " + name);
  }
  return name;
}

Call Call::load(const std::filesystem::path& file) {
  if (!std::filesystem::is_regular_file(file)) throw std::runtime_error(file.string() + " is not a file");
  std::ifstream stream(file, std::ios::binary);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(stream), {});
  try {
    const std::vector<c10::IValue> content = torch::pickle_load(bytes).toTupleRef().elements().vec();
    if (content.at(0).toStringRef() != kFormat) throw std::runtime_error("it has another format");
    if (const std::int64_t version = content.at(1).toInt(); version > kVersion) {
      throw std::runtime_error(fmt::format("it has version {}, and this lockstep reads up to {}", version, kVersion));
    }
    Call call{.op = c10::Dispatcher::singleton().findSchemaOrThrow(content.at(3).toStringRef().c_str(),
                                                                   content.at(4).toStringRef().c_str())};
    const c10::ArrayRef<c10::IValue> given = content.at(5).toTupleRef().elements();
    for (const c10::Argument& formal : call.op.schema().arguments()) {
      // A later LibTorch may have added arguments.
      const std::size_t place = call.arguments.size();
      call.arguments.push_back(place < given.size() ? typed(given[place], formal.type())
                                                    : formal.default_value().value());
    }
    return call;
  } catch (const std::exception& error) {
    const std::string why = error.what();
    throw std::runtime_error(fmt::format("{} is no call that the audit saved: {}", file.string(),
                                         why.substr(0, std::min(why.find('\n'), why.find(". ")))));
  }
}

}  // namespace lockstep
