#include "harness/core/trace/safetensors.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <fstream>
#include <map>

#include "harness/core/system/files.hpp"
#include "harness/core/trace/json_text.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::json;
using Type = Array::Type;

static_assert(std::endian::native == std::endian::little);

template <class To, class From, class Convert>
std::shared_ptr<const void> converted(std::string_view bytes, const Convert& convert) {
  const auto values = std::make_shared<std::vector<To>>(bytes.size() / sizeof(From));
  for (std::size_t i = 0; i < values->size(); ++i) {
    From value;
    std::memcpy(&value, bytes.data() + (i * sizeof(From)), sizeof value);
    (*values)[i] = convert(value);
  }
  return {values, values->data()};
}

template <class To, class From>
std::shared_ptr<const void> cast(std::string_view bytes) {
  return converted<To, From>(bytes, [](From value) { return static_cast<To>(value); });
}

std::shared_ptr<const void> from_bfloat16(std::string_view bytes) {
  return converted<float, std::uint16_t>(bytes, [](std::uint32_t bits) { return std::bit_cast<float>(bits << 16); });
}

/// Where a small float keeps what is not a number.
enum class Nan : std::uint8_t { AsIeee, AllOnes, NegativeZero };

template <class Bits, int kExponent, int kBias, Nan kNan>
std::shared_ptr<const void> from_small_float(std::string_view bytes) {
  static const std::vector<float> kValues = [] {
    constexpr int kSign = 1 << ((8 * sizeof(Bits)) - 1);
    constexpr int kMantissa = (8 * sizeof(Bits)) - 1 - kExponent;
    std::vector<float> values;
    for (int bits = 0; bits < 2 * kSign; ++bits) {
      const int exponent = (bits % kSign) >> kMantissa;
      const int mantissa = bits % (1 << kMantissa);
      float value = std::ldexp(static_cast<float>(mantissa + (exponent > 0 ? 1 << kMantissa : 0)),
                               std::max(exponent, 1) - kBias - kMantissa);
      if (kNan == Nan::AsIeee && exponent == (1 << kExponent) - 1) value = mantissa == 0 ? INFINITY : NAN;
      if ((kNan == Nan::AllOnes && bits % kSign == kSign - 1) || (kNan == Nan::NegativeZero && bits == kSign))
        value = NAN;
      values.push_back(bits >= kSign ? -value : value);
    }
    return values;
  }();
  return converted<float, Bits>(bytes, [](Bits bits) { return kValues[bits]; });
}

std::shared_ptr<const void> from_exponents(std::string_view bytes) {
  return converted<float, std::uint8_t>(bytes,
                                        [](int bits) { return bits == 255 ? NAN : std::ldexp(1.F, bits - 127); });
}

struct Format {
  std::size_t bytes;
  Type type;
  std::shared_ptr<const void> (*convert)(std::string_view);
  bool native = false;  ///< the judge reads it as it is, if it is aligned
  std::optional<Precision> widened_from;
};

// Eight bits count as the coarsest format that the judge knows.
const std::map<std::string, Format, std::less<>> kFormats{
    {"F64", {8, Type::Float64, cast<double, double>, true}},
    {"F32", {4, Type::Float32, cast<float, float>, true}},
    {"C64", {8, Type::Float32, cast<float, float>, true}},
    {"F16", {2, Type::Float32, from_small_float<std::uint16_t, 5, 15, Nan::AsIeee>, false, Precision::Float16}},
    {"BF16", {2, Type::Float32, from_bfloat16, false, Precision::BFloat16}},
    {"F8_E5M2", {1, Type::Float32, from_small_float<std::uint8_t, 5, 15, Nan::AsIeee>, false, Precision::BFloat16}},
    {"F8_E4M3", {1, Type::Float32, from_small_float<std::uint8_t, 4, 7, Nan::AllOnes>, false, Precision::BFloat16}},
    {"F8_E5M2FNUZ",
     {1, Type::Float32, from_small_float<std::uint8_t, 5, 16, Nan::NegativeZero>, false, Precision::BFloat16}},
    {"F8_E4M3FNUZ",
     {1, Type::Float32, from_small_float<std::uint8_t, 4, 8, Nan::NegativeZero>, false, Precision::BFloat16}},
    {"F8_E8M0", {1, Type::Float32, from_exponents, false, Precision::BFloat16}},
    {"I64", {8, Type::Int64, cast<std::int64_t, std::int64_t>, true}},
    {"U64", {8, Type::Int64, cast<std::int64_t, std::int64_t>, true}},
    {"I32", {4, Type::Int64, cast<std::int64_t, std::int32_t>}},
    {"U32", {4, Type::Int64, cast<std::int64_t, std::uint32_t>}},
    {"I16", {2, Type::Int64, cast<std::int64_t, std::int16_t>}},
    {"U16", {2, Type::Int64, cast<std::int64_t, std::uint16_t>}},
    {"I8", {1, Type::Int64, cast<std::int64_t, std::int8_t>}},
    {"U8", {1, Type::Int64, cast<std::int64_t, std::uint8_t>}},
    {"BOOL", {1, Type::Int64, cast<std::int64_t, std::uint8_t>}},
};

struct Entry {
  std::string name;
  const Format* format;
  std::vector<std::int64_t> shape;
  std::uint64_t begin;
  std::uint64_t end;
};

bool is_counts(const Json& json) {
  return json.is_array() && std::ranges::all_of(json, [](const Json& item) {
           return item.is_number_unsigned() && item.get<std::uint64_t>() <= std::numeric_limits<std::int64_t>::max();
         });
}

Entry entry_of(const std::string& name, const Json& json) {
  const auto field = [&](const char* which) { return json.is_object() ? json.value(which, Json()) : Json(); };
  const Json dtype = field("dtype");
  const Json shape = field("shape");
  const Json offsets = field("data_offsets");
  if (!dtype.is_string() || !is_counts(shape) || !is_counts(offsets) || offsets.size() != 2) {
    throw std::runtime_error(fmt::format("'{}' lacks a valid dtype, shape or data_offsets", name));
  }
  const auto format = kFormats.find(dtype.get<std::string>());
  if (format == kFormats.end())
    throw std::runtime_error(fmt::format("'{}' has the unknown type {}", name, dtype.dump()));
  Entry entry{.name = name, .format = &format->second, .shape = shape, .begin = offsets[0], .end = offsets[1]};
  std::uint64_t bytes = entry.format->bytes;
  bool overflows = false;
  for (const std::int64_t length : entry.shape) overflows = __builtin_mul_overflow(bytes, length, &bytes) || overflows;
  if (overflows || entry.end < entry.begin || entry.end - entry.begin != bytes) {
    throw std::runtime_error(fmt::format("the data_offsets of '{}' do not fit its shape and type", name));
  }
  if (dtype == "C64") entry.shape.push_back(2);
  return entry;
}

/// In the order of their data, which they must cover exactly.
std::vector<Entry> entries_of(std::string_view header, std::size_t data_bytes, Metadata* metadata) {
  Json json;
  try {
    json = parse_object(header);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(fmt::format("its header is wrong: {}", error.what()));
  }
  std::vector<Entry> entries;
  for (const auto& item : json.items()) {
    if (item.key() != "__metadata__") {
      entries.push_back(entry_of(item.key(), item.value()));
    } else if (metadata != nullptr) {
      for (const auto& field : item.value().items()) {
        if (field.value().is_string()) (*metadata)[field.key()] = field.value().get<std::string>();
      }
    }
  }
  std::ranges::stable_sort(entries, {}, [](const Entry& entry) { return std::pair{entry.begin, entry.end}; });
  std::uint64_t reached = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != reached) {
      throw std::runtime_error(fmt::format("the data of '{}' {} the tensor before it", entry.name,
                                           entry.begin < reached ? "overlap" : "leave a hole after"));
    }
    reached = entry.end;
  }
  if (reached != data_bytes) {
    throw std::runtime_error(fmt::format("it {}: its header lists {} bytes of data, and {} follow",
                                         reached > data_bytes ? "is cut off" : "is too long", reached, data_bytes));
  }
  return entries;
}

std::shared_ptr<const void> map(const std::filesystem::path& file, std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const int descriptor = open(file.c_str(), O_RDONLY | O_CLOEXEC);
  void* start = descriptor < 0 ? MAP_FAILED : mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor, 0);
  const int problem = errno;
  if (descriptor >= 0) close(descriptor);
  if (start == MAP_FAILED) throw std::system_error(problem, std::generic_category(), "it cannot be read");
  return {start, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

}  // namespace

Record parse_safetensors(std::string_view bytes, const std::shared_ptr<const void>& owner,
                         const std::function<bool(const std::string&)>& wanted, Metadata* metadata) {
  std::uint64_t length = 0;
  if (bytes.size() < sizeof length)
    throw std::runtime_error(fmt::format("it is cut off: it has only {} bytes", bytes.size()));
  std::memcpy(&length, bytes.data(), sizeof length);
  bytes.remove_prefix(sizeof length);
  if (length > kLargestHeader) {
    throw std::runtime_error(fmt::format(
        "its header of {} bytes is past the limit of {}, so it may be no safetensors file", length, kLargestHeader));
  }
  if (length > bytes.size()) throw std::runtime_error("it is cut off in its header");

  const std::string_view data = bytes.substr(length);
  Record record;
  for (const Entry& entry : entries_of(bytes.substr(0, length), data.size(), metadata)) {
    if (!wanted(entry.name)) continue;
    const Format& format = *entry.format;
    const std::string_view own = data.substr(entry.begin, entry.end - entry.begin);
    const bool in_place =
        format.native && std::bit_cast<std::uintptr_t>(own.data()) % (format.type == Type::Float32 ? 4 : 8) == 0;
    record.set(entry.name, {.type = format.type,
                            .shape = entry.shape,
                            .data = in_place ? std::shared_ptr<const void>(owner, own.data()) : format.convert(own),
                            .widened_from = format.widened_from});
  }
  return record;
}

Record read_safetensors(const std::filesystem::path& file, const std::function<bool(const std::string&)>& wanted,
                        Metadata* metadata) {
  try {
    if (!std::filesystem::is_regular_file(file)) throw std::runtime_error("it is missing, or is not a file");
    const std::size_t bytes = std::filesystem::file_size(file);
    const std::shared_ptr<const void> mapped = map(file, bytes);
    return parse_safetensors({static_cast<const char*>(mapped.get()), bytes}, mapped, wanted, metadata);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(fmt::format("{}: {}", file.string(), error.what()));
  }
}

void write_safetensors(const std::filesystem::path& file, const Record& tensors, const Metadata& metadata) {
  struct Stored {
    const std::string* name;
    const Array* array;
    const char* dtype;
    std::size_t width;
    std::shared_ptr<const void> data;
  };
  std::vector<Stored> all;
  for (const auto& [name, array] : tensors) {
    if (array.widened_from == Precision::BFloat16) {
      const auto upper_half = [](std::uint32_t bits) { return static_cast<std::uint16_t>(bits >> 16); };
      all.push_back({&name, &array, "BF16", 2,
                     converted<std::uint16_t, std::uint32_t>(
                         {static_cast<const char*>(array.data.get()), array.bytes()}, upper_half)});
    } else if (array.type == Type::Float32) {
      all.push_back({&name, &array, "F32", 4, array.data});
    } else {
      all.push_back({&name, &array, array.type == Type::Float64 ? "F64" : "I64", 8, array.data});
    }
  }
  std::ranges::stable_sort(all, std::greater(), &Stored::width);  // which keeps each aligned

  Json header = Json::object();
  if (!metadata.empty()) header["__metadata__"] = metadata;
  std::vector<std::string_view> parts(2);
  std::size_t offset = 0;
  for (const Stored& stored : all) {
    parts.emplace_back(static_cast<const char*>(stored.data.get()), stored.array->size() * stored.width);
    header[*stored.name] = {{"dtype", stored.dtype},
                            {"shape", stored.array->shape},
                            {"data_offsets", {offset, offset + parts.back().size()}}};
    offset += parts.back().size();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{text.size()});
  parts[0] = {length.data(), length.size()};
  parts[1] = text;
  replace_file(file, parts);
}

}  // namespace lockstep
