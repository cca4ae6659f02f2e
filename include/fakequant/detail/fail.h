#pragma once

#include <sstream>
#include <string>

#include "fakequant/error.h"

namespace fakequant::internal {

template <typename... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename Error = InvalidArgument, typename... Parts>
[[noreturn]] __attribute__((noinline)) void Fail(const Parts&... parts) {
  throw Error(Concat(parts...));
}

}  // namespace fakequant::internal
