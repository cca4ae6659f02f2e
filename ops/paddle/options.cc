#include "ops/paddle/options.h"

#include <charconv>
#include <string_view>
#include <type_traits>
#include <unordered_map>
#include <vector>

#include "core/float_environment.h"
#include "core/text.h"

namespace fakequant::plugin {
namespace {

using internal::Fail;
using kernels::DType;

// Integer seeds are part of the text, so without a limit the cache could grow with every call.
constexpr size_t kCacheSize = 256;

std::vector<std::string_view> Split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    const size_t end = text.find(separator);
    parts.push_back(text.substr(0, end));
    text.remove_prefix(end == std::string_view::npos ? text.size() : end + 1);
  }
  return parts;
}

struct Field {
  std::string_view key, value;

  template <typename Number>
  Number As() const {
    Number number{};
    const char* last = value.data() + value.size();
    const auto [end, error] = std::from_chars(value.data(), last, number);
    if (error == std::errc::result_out_of_range) Fail(key, " is out of range, got ", value);
    if (error != std::errc() || end != last) {
      Fail<InvalidType>(key, " must be ", std::is_integral_v<Number> ? "an integer" : "a number",
                        ", got ", value);
    }
    return number;
  }

  bool AsBool() const {
    if (value == "True" || value == "1") return true;
    if (value == "False" || value == "0") return false;
    Fail<InvalidType>(key, " must be True or False, got ", value);
  }

  std::vector<int> AsList() const {
    std::vector<int> numbers;
    for (const auto part : Split(value, ',')) numbers.push_back(Field{key, part}.As<int>());
    return numbers;
  }

  // `names` follow the order of the enumerators.
  template <typename Enum>
  Enum AsEnum(const std::vector<std::string>& names) const {
    return static_cast<Enum>(internal::IndexOfName(key, value, names));
  }
};

using Setter = void (*)(const Field& f, Options& o);

const std::unordered_map<std::string_view, Setter>& Setters() {
  static const std::unordered_map<std::string_view, Setter> setters = {
      {"bit_length", [](const Field& f, Options& o) { o.bit_length = f.As<int>(); }},
      {"format", [](const Field& f, Options& o) { o.format = Format::Parse(f.value); }},
      {"round_type", [](const Field& f, Options& o) { o.round_type = f.As<int>(); }},
      {"quant_axis", [](const Field& f, Options& o) { o.quant_axis = f.As<int>(); }},
      {"is_test", [](const Field& f, Options& o) { o.is_test = f.AsBool(); }},
      {"moving_rate", [](const Field& f, Options& o) { o.moving_rate = f.As<double>(); }},
      {"window_size", [](const Field& f, Options& o) { o.window_size = f.As<int>(); }},
      {"qmin", [](const Field& f, Options& o) { o.qmin = f.As<int>(); }},
      {"qmax", [](const Field& f, Options& o) { o.qmax = f.As<int>(); }},
      {"only_observer", [](const Field& f, Options& o) { o.only_observer = f.AsBool(); }},
      {"max_range", [](const Field& f, Options& o) { o.max_range = f.As<double>(); }},
      {"quant_bits", [](const Field& f, Options& o) { o.quant_bits = f.AsList(); }},
      {"x_num_col_dims", [](const Field& f, Options& o) { o.x_num_col_dims = f.As<int>(); }},
      {"scheme", [](const Field& f, Options& o) { o.scheme = Scheme::Parse(f.value); }},
      {"rounding", [](const Field& f, Options& o) { o.rounding = ParseRounding(f.value); }},
      {"saturate", [](const Field& f, Options& o) { o.saturate = f.AsBool(); }},
      {"seed", [](const Field& f, Options& o) { o.random.seed = f.As<uint64_t>(); }},
      {"offset", [](const Field& f, Options& o) { o.random.offset = f.As<uint64_t>(); }},
      {"random_bits", [](const Field& f, Options& o) { o.random.bits = f.As<int>(); }},
      {"estimator",
       [](const Field& f, Options& o) {
         o.estimator = f.AsEnum<Estimator>({"identity", "clipped"});
       }},
      {"by_range", [](const Field& f, Options& o) { o.by_range = f.AsBool(); }},
      {"dtype",
       [](const Field& f, Options& o) {
         o.dtype = f.AsEnum<DType>({"float16", "bfloat16", "float32", "float64"});
       }},
      {"observer",
       [](const Field& f, Options& o) { o.observer = kernels::ParseObserver(f.value); }},
      {"mode", [](const Field& f, Options& o) { o.mode = kernels::ParseObserverMode(f.value); }},
  };
  return setters;
}

Options Parse(std::string_view text) {
  // from_chars follows the rounding mode.
  const internal::DefaultFloatEnvironment environment;
  Options options;
  for (const std::string_view item : Split(text, ';')) {
    const size_t equals = item.find('=');
    const auto setter = Setters().find(item.substr(0, equals));
    if (equals == std::string_view::npos || setter == Setters().end()) {
      Fail("unknown option '", item, "'. If it comes from a saved model, upgrade fakequant");
    }
    setter->second({setter->first, item.substr(equals + 1)}, options);
  }
  return options;
}

}  // namespace

std::shared_ptr<const Options> ParseOptions(const std::string& text) {
  thread_local std::unordered_map<std::string, std::shared_ptr<const Options>> cache;
  if (const auto found = cache.find(text); found != cache.end()) return found->second;
  if (cache.size() == kCacheSize) cache.clear();
  return cache.emplace(text, std::make_shared<const Options>(Parse(text))).first->second;
}

}  // namespace fakequant::plugin
