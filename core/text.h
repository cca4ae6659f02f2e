#pragma once

// Error messages, and reading names as people type them.

#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "fakequant/detail/fail.h"
#include "fakequant/error.h"
#include "fakequant/export.h"
#include "fakequant/tensor.h"

namespace fakequant::internal {

// "(2, 3)"
FAKEQUANT_API std::string ShapeText(const Shape& shape);

std::string Join(const std::vector<std::string>& names, std::string_view separator = ", ");

constexpr size_t kLongestText = 1000;

// Lower case, with no white space. Refuses more than kLongestText characters.
std::string Normalize(std::string_view text);

// Throws, naming the valid names that are nearest to `given`.
[[noreturn]] void FailUnknown(std::string_view what, std::string_view given,
                              const std::vector<std::string>& names);

// The position of `given` in `names`, in any letter case.
FAKEQUANT_API int IndexOfName(std::string_view what, std::string_view given,
                              const std::vector<std::string>& names);

}  // namespace fakequant::internal
