// For libFuzzer: any bytes are a scheme that reads back from its own text, or else are refused.

#include <cstdint>
#include <cstdlib>
#include <string>

#include "fakequant/fakequant.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using fakequant::Scheme;
  std::string text;
  try {
    text = Scheme::Parse({reinterpret_cast<const char*>(data), size}).ToString();
  } catch (const fakequant::InvalidArgument&) {
    return 0;
  }
  if (Scheme::Parse(text).ToString() != text) std::abort();
  return 0;
}
