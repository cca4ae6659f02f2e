// Schemes to and from text.

#include <algorithm>
#include <charconv>
#include <set>
#include <utility>

#include "core/names.h"
#include "core/text.h"
#include "fakequant/scheme.h"

namespace fakequant {
namespace {

using internal::Concat;
using internal::Fail;
using internal::NameOf;
using internal::ParseName;

Scheme Blocks(const char* format, int64_t length, ScaleFormat scale_format,
              std::optional<ScaleRule> rule = {}, std::optional<Arithmetic> arithmetic = {}) {
  Scheme scheme;
  scheme.format = Format::Parse(format);
  scheme.block = {length};
  scheme.scale_format = scale_format;
  scheme.scale_rule = rule;
  scheme.arithmetic = arithmetic;
  return scheme;
}

Scheme ByMean(const char* format) {
  Scheme scheme;
  scheme.format = Format::Parse(format);
  scheme.scale_rule = ScaleRule::kMean;
  return scheme;
}

const std::vector<std::pair<std::string, Scheme>>& NamedSchemes() {
  static const std::vector<std::pair<std::string, Scheme>> kSchemes = {
      // Of two names for one scheme, the later is the one that is printed.
      {"mxfp8_e4m3", Blocks("float8_e4m3fn", 32, ScaleFormat::kE8m0)},
      {"mxfp8", Blocks("float8_e4m3fn", 32, ScaleFormat::kE8m0)},
      {"mxfp8_e5m2", Blocks("float8_e5m2", 32, ScaleFormat::kE8m0)},
      {"mxfp6_e2m3", Blocks("float6_e2m3fn", 32, ScaleFormat::kE8m0)},
      {"mxfp6_e3m2", Blocks("float6_e3m2fn", 32, ScaleFormat::kE8m0)},
      {"mxfp4_e2m1", Blocks("float4_e2m1fn", 32, ScaleFormat::kE8m0)},
      {"mxfp4", Blocks("float4_e2m1fn", 32, ScaleFormat::kE8m0)},
      {"mxint8", Blocks("int8", 32, ScaleFormat::kE8m0)},
      {"nvfp4", Blocks("float4_e2m1fn", 16, ScaleFormat::kE4m3)},
      {"q4_0", Blocks("int4", 32, ScaleFormat::kFloat16, ScaleRule::kSigned)},
      {"q8_0", Blocks("int8", 32, ScaleFormat::kFloat16)},
      {"iq4_nl", Blocks("iq4_nl_codebook", 32, ScaleFormat::kFloat16, ScaleRule::kSigned)},
      {"nf4", Blocks("nf4_codebook", 64, ScaleFormat::kFloat32, {}, Arithmetic::kReciprocal)},
      {"binary", ByMean("codebook(-1,1)")},
      {"ternary", ByMean("int2_narrow")},
  };
  return kSchemes;
}

// Whether the scheme has all that the name says.
bool Extends(const Scheme& scheme, const Scheme& named) {
  const bool blocks = scheme.block == named.block && scheme.scale_format == named.scale_format;
  return scheme.format == named.format && scheme.symmetric && (named.block.empty() || blocks) &&
         (!named.scale_rule || scheme.scale_rule == named.scale_rule) &&
         (!named.arithmetic || scheme.arithmetic == named.arithmetic);
}

Scheme ParseHead(const std::string& head) {
  for (const auto& [name, scheme] : NamedSchemes()) {
    if (head == name) return scheme;
  }
  const std::optional<Format> format = internal::FindFormat(head);
  if (!format) {
    std::vector<std::string> names = Format::Names();
    for (const auto& [name, scheme] : NamedSchemes()) names.push_back(name);
    internal::FailMisspelt("format or scheme", head, names);
  }
  Scheme scheme;
  scheme.format = *format;
  return scheme;
}

template <typename Integer>
Integer ParseInteger(std::string_view text, const char* expected, std::string_view whole) {
  Integer value = 0;
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc() || stop != end) Fail(expected, ", got '", whole, "'");
  return value;
}

void SetAxis(std::string_view value, Scheme& scheme) {
  const internal::Names& roles = internal::NamesOf(AxisRole{});
  if (std::find(roles.begin(), roles.end(), value) != roles.end()) {
    scheme.axis_role = ParseName<AxisRole>("axis", value);
  } else {
    scheme.axis = ParseInteger<int>(value, "axis must be an integer, 'out', 'in' or 'head'", value);
  }
}

// Takes "32", "128x128" and, as Python writes a tile, "(128,128)".
std::vector<int64_t> ParseBlock(std::string_view value) {
  if (value == "none") return {};
  std::string_view text = value;
  if (text.size() > 2 && text.front() == '(' && text.back() == ')') {
    text = text.substr(1, text.size() - 2);
  }
  const auto length = [&](std::string_view part) {
    return ParseInteger<int64_t>(
        part, "block must be a length such as 32 or a tile such as 128x128", value);
  };
  const size_t cross = text.find_first_of("x,");
  if (cross == std::string_view::npos) return {length(text)};
  return {length(text.substr(0, cross)), length(text.substr(cross + 1))};
}

template <typename Enum>
std::optional<Enum> ParseOptional(std::string_view key, std::string_view value) {
  if (value == "none") return std::nullopt;
  return ParseName<Enum>(key, value);
}

void SetOption(std::string_view key, std::string_view value, Scheme& scheme) {
  if (key == "axis") {
    SetAxis(value, scheme);
  } else if (key == "block") {
    scheme.block = ParseBlock(value);
  } else if (key == "symmetric") {
    scheme.symmetric = internal::IndexOfName("value of symmetric", value, {"false", "true"}) == 1;
  } else if (key == "rounding") {
    scheme.rounding = ParseRounding(value);
  } else if (key == "scale_format") {
    scheme.scale_format = ParseName<ScaleFormat>(key, value);
  } else if (key == "scale_rule") {
    scheme.scale_rule = ParseOptional<ScaleRule>(key, value);
  } else if (key == "arithmetic") {
    scheme.arithmetic = ParseOptional<Arithmetic>(key, value);
  } else if (key == "second_level") {
    scheme.second_level = ParseName<SecondLevel>(key, value);
  } else if (key.rfind("group", 0) == 0 || key == "g") {
    Fail("unknown scheme option '", key, "'; write block=", value);
  } else {
    internal::FailUnknown("scheme option", key,
                          {"axis", "block", "symmetric", "rounding", "scale_format", "scale_rule",
                           "arithmetic", "second_level"});
  }
}

// Splits at the commas that are outside parentheses, and drops empty parts.
std::vector<std::string> SplitOptions(std::string_view text) {
  std::vector<std::string> options(1);
  bool inside = false;
  for (const char letter : text) {
    inside = letter == '(' || (inside && letter != ')');
    if (letter == ',' && !inside) {
      options.emplace_back();
    } else {
      options.back() += letter;
    }
  }
  options.erase(std::remove(options.begin(), options.end(), ""), options.end());
  return options;
}

}  // namespace

bool internal::IsSchemeText(std::string_view text) {
  const auto has_this_name = [name = Normalize(text)](const auto& named) {
    return named.first == name;
  };
  return text.find(':') != std::string_view::npos ||
         std::any_of(NamedSchemes().begin(), NamedSchemes().end(), has_this_name);
}

Scheme Scheme::Parse(std::string_view text) {
  const std::string plain = internal::Normalize(text);
  const size_t colon = plain.find(':');
  Scheme scheme = ParseHead(plain.substr(0, colon));
  std::set<std::string> seen;
  for (const std::string& option :
       SplitOptions(colon == std::string::npos ? "" : plain.substr(colon + 1))) {
    const size_t equals = option.find('=');
    if (equals == std::string::npos) {
      Fail("a scheme option is written name=value, such as axis=0 (per channel), block=32 or ",
           "symmetric=false, got '", option, "' in '", text, "'");
    }
    const std::string key = option.substr(0, equals);
    if (!seen.insert(key).second) Fail("scheme option ", key, " is given twice in '", text, "'");
    SetOption(key, option.substr(equals + 1), scheme);
  }
  scheme.Check();
  return scheme;
}

std::vector<std::string> Scheme::Names() {
  std::vector<std::string> names;
  for (const auto& [name, scheme] : NamedSchemes()) names.push_back(name);
  return names;
}

std::string Scheme::ToString() const {
  std::string head = format.name();
  Scheme base;
  for (const auto& [name, named] : NamedSchemes()) {
    if (Extends(*this, named)) {
      head = name;
      base = named;
    }
  }
  base.symmetric = symmetric;
  base.scale_format = scale_format;

  std::vector<std::string> options;
  if (axis_role != AxisRole::kIndex) {
    options.push_back("axis=" + NameOf(axis_role));
  } else if (axis) {
    options.push_back(Concat("axis=", *axis));
  }
  const bool named = !base.block.empty();
  if (!named && !block.empty()) {
    options.push_back(Concat("block=", block[0], block.size() > 1 ? Concat("x", block[1]) : ""));
  }
  if (!symmetric) options.emplace_back("symmetric=false");
  if (rounding != base.rounding) options.push_back("rounding=" + NameOf(rounding));
  if (!named && scale_format != ScaleFormat::kFloat32) {
    options.push_back("scale_format=" + NameOf(scale_format));
  }
  if (scale_rule && scale_rule != base.EffectiveRule()) {
    options.push_back("scale_rule=" + NameOf(*scale_rule));
  }
  if (arithmetic && !base.arithmetic) options.push_back("arithmetic=" + NameOf(*arithmetic));
  if (second_level == SecondLevel::kPowerOfTwo ||
      (second_level && has_tensor_scale() != base.has_tensor_scale())) {
    options.push_back("second_level=" + NameOf(*second_level));
  }
  return options.empty() ? head : head + ":" + internal::Join(options, ",");
}

}  // namespace fakequant
