#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

namespace fakequant::internal {

// A hash by which to know the same bytes of host memory again. It reads one word of each of 64
// parts, but goes on past zeros, or it would not tell sparse tensors apart.
inline uint64_t Fingerprint(const void* data, size_t size) {
  constexpr size_t kParts = 64;
  constexpr size_t kWord = sizeof(uint64_t);
  const size_t words = (size + kWord - 1) / kWord;
  const auto read = [&](size_t index) {
    uint64_t word = 0;
    const char* at = static_cast<const char*>(data) + index * kWord;
    if (index + 1 < words) {
      std::memcpy(&word, at, kWord);
    } else {
      std::memcpy(&word, at, size - index * kWord);
    }
    return word;
  };
  uint64_t hash = size;
  for (size_t part = 0; part < kParts; ++part) {
    const size_t first = words * part / kParts;
    const size_t length = words * (part + 1) / kParts - first;
    // The prime keeps the parts from all starting in one column.
    size_t offset = length > 0 ? part * 2147483647 % length : 0;
    uint64_t word = 0;
    for (size_t tried = 0; tried < length && word == 0; ++tried) {
      offset = offset + 1 < length ? offset + 1 : 0;
      word = read(first + offset);
    }
    for (const uint64_t each : {word, uint64_t{offset}}) {
      hash = (hash ^ each) * 0x9E3779B97F4A7C15;
      hash ^= hash >> 32;
    }
  }
  return hash;
}

}  // namespace fakequant::internal
