#pragma once

// The names of formats and enumerators. Each list is in its enum's order.

#include <string>
#include <vector>

#include "core/text.h"
#include "fakequant/scheme.h"

namespace fakequant::internal {

// Nothing for an unknown name. Throws for widths out of range.
std::optional<Format> FindFormat(std::string_view name);

// Whether it is a scheme's name, or has a scheme's options.
bool IsSchemeText(std::string_view text);

using Names = std::vector<std::string>;

size_t EditDistance(std::string_view a, std::string_view b);

// Throws for a format or scheme that is not among `names`, and says what it may have meant.
[[noreturn]] void FailMisspelt(std::string_view what, std::string_view given, const Names& names);

inline const Names& NamesOf(Specials /*tag*/) {
  static const Names kNames = {"ieee", "fn", "fnuz", "none"};
  return kNames;
}

inline const Names& NamesOf(Rounding /*tag*/) {
  static const Names kNames = {"nearest_even", "nearest_away", "nearest_zero", "toward_zero",
                               "up",           "down",         "stochastic"};
  return kNames;
}

inline const Names& NamesOf(Arithmetic /*tag*/) {
  static const Names kNames = {"divide", "reciprocal", "paddle"};
  return kNames;
}

inline const Names& NamesOf(ScaleFormat /*tag*/) {
  static const Names kNames = {"float32", "bfloat16", "float16", "float8_e8m0fnu", "float8_e4m3fn"};
  return kNames;
}

inline const Names& NamesOf(ScaleRule /*tag*/) {
  static const Names kNames = {"cover", "nudge", "floor",  "ceil", "rceil",
                               "even",  "full",  "signed", "mean"};
  return kNames;
}

inline const Names& NamesOf(AxisRole /*tag*/) {
  static const Names kNames = {"none", "out", "in", "head"};
  return kNames;
}

inline const Names& NamesOf(SecondLevel /*tag*/) {
  static const Names kNames = {"none", "tensor", "power_of_two"};
  return kNames;
}

template <typename Enum>
const std::string& NameOf(Enum value) {
  return NamesOf(value).at(static_cast<size_t>(value));
}

template <typename Enum>
Enum ParseName(std::string_view what, std::string_view given) {
  return static_cast<Enum>(IndexOfName(what, given, NamesOf(Enum{})));
}

}  // namespace fakequant::internal
