#include "core/text.h"

#include <algorithm>
#include <numeric>

#include "core/names.h"

namespace fakequant::internal {
namespace {

bool IsPrintable(unsigned char letter) { return letter >= ' ' && letter <= '~'; }

// Shows the bytes that would be invisible in a message, or would end it.
std::string Escaped(std::string_view text) {
  constexpr char kDigits[] = "0123456789abcdef";
  std::string result;
  for (const unsigned char letter : text) {
    result += IsPrintable(letter) ? Concat(letter)
                                  : Concat("\\x", kDigits[letter / 16], kDigits[letter % 16]);
  }
  return result;
}

}  // namespace

std::string ShapeText(const Shape& shape) {
  std::vector<std::string> lengths;
  for (const int64_t length : shape) lengths.push_back(std::to_string(length));
  return Concat("(", Join(lengths), shape.size() == 1 ? ",)" : ")");
}

std::string Join(const std::vector<std::string>& names, std::string_view separator) {
  std::string text;
  for (const std::string& name : names) {
    if (&name != &names.front()) text += separator;
    text += name;
  }
  return text;
}

std::string Normalize(std::string_view text) {
  if (text.size() > kLongestText) {
    Fail("a name or scheme has at most ", kLongestText, " characters, got ", text.size());
  }
  // Not <cctype>, whose answers depend on the locale.
  std::string result;
  for (const char letter : text) {
    if (letter == ' ' || (letter >= '\t' && letter <= '\r')) continue;
    if (!IsPrintable(letter))
      Fail("a name or scheme is printable ASCII, got '", Escaped(text), "'");
    result += letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  }
  return result;
}

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replace, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

void FailUnknown(std::string_view what, std::string_view given,
                 const std::vector<std::string>& names) {
  constexpr size_t kListed = 8;
  constexpr size_t kSuggested = 3;
  const std::string typed = Normalize(given);
  std::vector<std::string> nearest = names;
  std::stable_sort(nearest.begin(), nearest.end(), [&](const auto& a, const auto& b) {
    return EditDistance(typed, a) < EditDistance(typed, b);
  });
  if (nearest.size() > kListed) nearest.resize(kSuggested);
  Fail("unknown ", what, " '", given, "'; ",
       nearest.size() == names.size() ? "the valid names, nearest first, are "
                                      : "the nearest valid names are ",
       Join(nearest));
}

int IndexOfName(std::string_view what, std::string_view given,
                const std::vector<std::string>& names) {
  const auto found = std::find(names.begin(), names.end(), Normalize(given));
  if (found == names.end()) FailUnknown(what, given, names);
  return static_cast<int>(found - names.begin());
}

}  // namespace fakequant::internal
