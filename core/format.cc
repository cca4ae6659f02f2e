#include "fakequant/format.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ostream>
#include <regex>
#include <tuple>
#include <utility>

#include "core/float_environment.h"
#include "core/names.h"
#include "core/text.h"

namespace fakequant {
namespace {

using internal::Concat;
using internal::Fail;

const std::vector<std::pair<std::string, Format>>& NamedFormats() {
  static const std::vector<std::pair<std::string, Format>> kFormats = {
      {"bfloat16", Format::Float(8, 7)},
      {"float16", Format::Float(5, 10)},
      {"float8_e4m3fn", Format::Float(4, 3, 7, Specials::kFn)},
      {"float8_e4m3fnuz", Format::Float(4, 3, 8, Specials::kFnuz)},
      {"float8_e4m3b11fnuz", Format::Float(4, 3, 11, Specials::kFnuz)},
      {"float8_e5m2", Format::Float(5, 2)},
      {"float8_e5m2fnuz", Format::Float(5, 2, 16, Specials::kFnuz)},
      {"float8_e4m3", Format::Float(4, 3)},
      {"float8_e3m4", Format::Float(3, 4)},
      {"float6_e2m3fn", Format::Float(2, 3, 1, Specials::kNone)},
      {"float6_e3m2fn", Format::Float(3, 2, 3, Specials::kNone)},
      {"float4_e2m1fn", Format::Float(2, 1, 1, Specials::kNone)},
      {"float8_e8m0fnu", Format::E8m0()},
      {"float32", Format::Float(8, 23)},
      {"nf4_codebook",
       Format::CodeBook({-1, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
                         -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0,
                         0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F,
                         0.33791524171829224F, 0.44070982933044434F, 0.5626170039176941F,
                         0.7229568362236023F, 1})},
      {"iq4_nl_codebook", Format::CodeBook({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38,
                                            53, 69, 89, 113})},
  };
  return kFormats;
}

void CheckBetween(const char* name, int value, int least, int most) {
  if (value < least || value > most) {
    Fail(name, " must be from ", least, " to ", most, ", got ", value);
  }
}

constexpr std::string_view kCodeBookHead = "codebook(";

// The fewest digits that read back as `value`, in any locale.
std::string ShortestText(float value) {
  const internal::DefaultFloatEnvironment environment;
  char text[32];
  return {text, std::to_chars(text, text + sizeof(text), value).ptr};
}

void CheckTable(const std::vector<float>& values) {
  if (values.size() < 2 || values.size() > Format::kLongestCodeBook) {
    Fail("a code book must have 2 to ", Format::kLongestCodeBook, " values, got ", values.size());
  }
  for (size_t i = 0; i < values.size(); ++i) {
    // The limit keeps their differences, and 448 times the largest, finite.
    if (!(std::abs(values[i]) <= 0x1p100F)) {
      Fail("a code book's values must be finite and at most 2^100 in magnitude, got ",
           ShortestText(values[i]), " at index ", i);
    }
    if (i > 0 && values[i] <= values[i - 1]) {
      Fail("a code book's values must ",
           values[i] == values[i - 1] ? "differ as float32" : "ascend", ", got ",
           ShortestText(values[i]), " after ", ShortestText(values[i - 1]), " at index ", i);
    }
  }
}

std::vector<float> ParseTable(std::string_view text) {
  // from_chars follows the rounding mode.
  const internal::DefaultFloatEnvironment environment;
  std::vector<float> values;
  const char* at = text.data() + kCodeBookHead.size();
  for (const char* const last = &text.back(); at <= last;) {
    if (*at == '+' && at[1] != '-') ++at;  // from_chars takes no plus sign.
    const auto [stop, error] = std::from_chars(at, last, values.emplace_back());
    if (error != std::errc() || *stop != (stop == last ? ')' : ',')) break;
    if (stop == last) return values;
    at = stop + 1;
  }
  Fail("a code book is written with numbers that float32 holds, as in codebook(-1,0,0.5), got '",
       text, "'");
}

}  // namespace

Format Format::Int(int bits, bool is_signed, bool narrow) {
  CheckBetween("bits", bits, 2, 16);
  Format format;
  format.bits_ = bits;
  format.mantissa_bits_ = is_signed ? bits - 1 : bits;
  format.signed_ = is_signed;
  format.narrow_ = narrow;
  return format;
}

Format Format::Float(int exponent_bits, int mantissa_bits, std::optional<int> bias,
                     Specials specials) {
  CheckBetween("exponent_bits", exponent_bits, 2, 8);
  CheckBetween("mantissa_bits", mantissa_bits, 0, 23);
  if (specials == Specials::kIeee && mantissa_bits == 0) {
    Fail("specials='ieee' needs mantissa_bits of at least 1 to tell NaN from inf, got 0");
  }
  Format format;
  format.kind_ = FormatKind::kFloat;
  format.bits_ = 1 + exponent_bits + mantissa_bits;
  format.exponent_bits_ = exponent_bits;
  format.mantissa_bits_ = mantissa_bits;
  format.bias_ = bias.value_or((1 << (exponent_bits - 1)) - 1);
  format.specials_ = specials;
  CheckBetween("bias", format.bias_, 0, 128);
  return format;
}

Format Format::CodeBook(const std::vector<float>& values) {
  const internal::DefaultFloatEnvironment environment;
  CheckTable(values);
  Format format;
  format.kind_ = FormatKind::kCodeBook;
  // The sum turns -0 into 0.
  for (const float value : values) format.table_[format.table_size_++] = value + 0.0F;
  while (1 << format.bits_ < format.table_size_) ++format.bits_;
  format.signed_ = values[0] < 0;
  return format;
}

Format Format::E8m0() {
  Format format = Float(8, 0, 127, Specials::kFn);
  format.bits_ = 8;
  format.signed_ = false;
  return format;
}

std::optional<Format> internal::FindFormat(std::string_view name) {
  const std::string text = Normalize(name);
  for (const auto& [known, format] : NamedFormats()) {
    if (text == known) return format;
  }
  if (text.rfind(kCodeBookHead, 0) == 0) return Format::CodeBook(ParseTable(text));
  static const std::regex kInteger(R"((u?)int(\d{1,4})(_narrow)?)");
  static const std::regex kCustom(R"(e(\d{1,4})m(\d{1,4})b(\d{1,4})_([a-z]+))");
  std::smatch parts;
  if (std::regex_match(text, parts, kInteger)) {
    const int bits = std::stoi(parts[2]);
    if (bits == 1) return std::nullopt;  // core/spellings.cc has advice for it.
    CheckBetween(("the bits of format " + text).c_str(), bits, 2, 16);
    return Format::Int(bits, parts[1].length() == 0, parts[3].matched);
  }
  if (std::regex_match(text, parts, kCustom)) {
    return Format::Float(std::stoi(parts[1]), std::stoi(parts[2]), std::stoi(parts[3]),
                         ParseSpecials(parts[4].str()));
  }
  return std::nullopt;
}

Format Format::Parse(std::string_view name) {
  if (const std::optional<Format> format = internal::FindFormat(name)) return *format;
  if (internal::IsSchemeText(name)) {
    const bool named = name.find(':') == std::string_view::npos;
    Fail("format '", name, "' has scales, so it is a scheme: use fake_quantize or quantize",
         named ? ". Its format is " + Scheme::Parse(name).format.name() : "");
  }
  internal::FailMisspelt("format", name, Names());
}

std::vector<std::string> Format::Names() {
  std::vector<std::string> names;
  for (const bool is_signed : {true, false}) {
    for (int bits = 2; bits <= 16; ++bits) names.push_back(Int(bits, is_signed).name());
  }
  for (const auto& [name, format] : NamedFormats()) names.push_back(name);
  return names;
}

std::string Format::name() const {
  if (is_integer()) return Concat(signed_ ? "int" : "uint", bits(), narrow_ ? "_narrow" : "");
  for (const auto& [known, format] : NamedFormats()) {
    if (format == *this) return known;
  }
  if (is_code_book()) {
    std::vector<std::string> texts;
    for (const float value : values()) texts.push_back(ShortestText(value));
    return Concat(kCodeBookHead, internal::Join(texts, ","), ")");
  }
  return Concat("e", exponent_bits_, "m", mantissa_bits_, "b", bias_, "_",
                internal::NameOf(specials_));
}

double Format::max() const {
  if (is_code_book()) return table_[table_size_ - 1];
  const int64_t unit = int64_t{1} << mantissa_bits_;
  if (is_integer()) return static_cast<double>(unit - 1);
  const int64_t reserved = specials_ == Specials::kIeee ? unit : specials_ == Specials::kFn ? 1 : 0;
  const int64_t code = (unit << exponent_bits_) - 1 - reserved;
  const int exponent = static_cast<int>(code >> mantissa_bits_) - bias_;
  return std::ldexp(static_cast<double>(unit + (code & (unit - 1))), exponent - mantissa_bits_);
}

double Format::min() const {
  if (is_code_book()) return table_[0];
  if (is_integer()) return (signed_ ? -max() - 1 : 0) + (narrow_ ? 1 : 0);
  return signed_ ? -max() : std::ldexp(1.0, -bias_);
}

bool Format::operator==(const Format& other) const {
  const auto fields = [](const Format& f) {
    return std::tie(f.kind_, f.exponent_bits_, f.mantissa_bits_, f.bias_, f.specials_, f.signed_,
                    f.narrow_, f.table_size_, f.table_);
  };
  return fields(*this) == fields(other);
}

std::ostream& operator<<(std::ostream& stream, const Format& format) {
  return stream << format.name();
}

Rounding ParseRounding(std::string_view name) {
  return internal::ParseName<Rounding>("rounding", name);
}

Specials ParseSpecials(std::string_view name) {
  return internal::ParseName<Specials>("specials", name);
}

}  // namespace fakequant
