#include "harness/core/trace/json_text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

namespace lockstep {
namespace {

using Json = nlohmann::json;

/// Looks the text over before anything is built from it.
class Limits final : public Json::json_sax_t {
 public:
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(std::size_t /*size*/) override { return descend(); }
  bool start_array(std::size_t /*size*/) override { return descend(); }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }

  bool key(string_t& name) override {
    if (depth_ == 1 && !fields_.insert(name).second) throw std::runtime_error(fmt::format("it has '{}' twice", name));
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view why = error.what();
    throw std::runtime_error(fmt::format("it is not JSON: {}", why.substr(why.find("] ") + 2, 200)));
  }

 private:
  bool descend() {
    if (++depth_ > kDeepestJson)
      throw std::runtime_error(fmt::format("it nests past the limit of {} levels", kDeepestJson));
    return true;
  }

  int depth_ = 0;
  std::unordered_set<std::string> fields_;
};

}  // namespace

Json parse_object(std::string_view text) {
  Limits limits;
  Json::sax_parse(text, &limits);
  Json json = Json::parse(text);
  if (!json.is_object()) throw std::runtime_error("it is not a JSON object");
  return json;
}

std::string as_utf8(const std::string& bytes) {
  if (std::ranges::all_of(bytes, [](unsigned char c) { return c < 0x80; })) return bytes;
  return Json::parse(text_of(bytes));
}

std::string text_of(const nlohmann::ordered_json& json) {
  return json.dump(2, ' ', false, nlohmann::ordered_json::error_handler_t::replace) + "\n";
}

}  // namespace lockstep
