#pragma once

// The GPU's Access (see funcs/math/transform.h): a few slots, wherever each lies.

#include "funcs/gpu/pack.h"
#include "funcs/math/philox.h"

namespace fakequant::FAKEQUANT_BACKEND {

// Draws `first` to `first` + kCount - 1 of the seed's stream.
template <int kCount, typename Bits>
FQ_DEVICE void DrawRun(uint64_t seed, uint64_t first, Bits* draws) {
  constexpr int kQuads = (kCount + 6) / 4;
  const auto skipped = static_cast<int>(first % 4);
  uint32_t stream[4 * kQuads] = {};
  FQ_EACH(quad, kQuads) {
    if (4 * quad < skipped + kCount) {
      uint32_t words[4];
      DrawQuad((first + uint64_t{4} * quad) / 4, seed, words);
      FQ_EACH(i, 4) stream[4 * quad + i] = words[i];
    }
  }
  // Two conditional shifts, because indexing by `skipped` would move the array out of registers.
  const auto pick = [skipped](int bit, uint32_t near, uint32_t far) {
    return (skipped & bit) != 0 ? far : near;
  };
  FQ_EACH(i, kCount + 1) stream[i] = pick(2, stream[i], stream[i + 2]);
  FQ_EACH(i, kCount) draws[i] = pick(1, stream[i], stream[i + 1]);
}

template <typename T, int kWidth, int kSlots>
struct SlotAccess {
  using W = ScaleType<T>;
  static constexpr int kCount = kWidth * kSlots;

  const Randomness& random;
  int64_t at[kSlots];
  // A slot that is not real reads as zeros, and is not written.
  bool real[kSlots];

  FQ_DEVICE void Load(const void* tensor, W (&values)[kCount]) const {
    FQ_EACH(s, kSlots) Widen(Fetch<T>(tensor, s), &values[s * kWidth]);
  }

  FQ_DEVICE void Store(void* tensor, const W (&values)[kCount]) const {
    FQ_EACH(s, kSlots) {
      if (real[s]) Narrow<T, kWidth>(&values[s * kWidth]).Store(tensor, at[s]);
    }
  }

  FQ_DEVICE void LoadCodes(const void* tensor, int bytes, Word<W> (&codes)[kCount]) const {
    if (bytes == 1) return LoadAs<uint8_t>(tensor, codes);
    if (bytes == 2) return LoadAs<uint16_t>(tensor, codes);
    LoadAs<uint32_t>(tensor, codes);
  }

  FQ_DEVICE void StoreCodes(void* tensor, int bytes, const Word<W> (&codes)[kCount]) const {
    if (bytes == 1) return StoreAs<uint8_t>(tensor, codes);
    if (bytes == 2) return StoreAs<uint16_t>(tensor, codes);
    StoreAs<uint32_t>(tensor, codes);
  }

  FQ_DEVICE void Draw(Word<W> (&draws)[kCount]) const {
    const uint64_t seed = SeedOf(random);
    FQ_EACH(s, kSlots) DrawRun<kWidth>(seed, random.offset + at[s], &draws[s * kWidth]);
  }

  template <typename Element>
  FQ_DEVICE Pack<Element, kWidth> Fetch(const void* tensor, int s) const {
    Pack<Element, kWidth> pack{};
    if (real[s]) pack = Pack<Element, kWidth>::Load(tensor, at[s]);
    return pack;
  }

  template <typename Code>
  FQ_DEVICE void LoadAs(const void* tensor, Word<W> (&codes)[kCount]) const {
    FQ_EACH(s, kSlots) {
      const auto elements = Fetch<Code>(tensor, s).elements();
      FQ_EACH(i, kWidth) codes[s * kWidth + i] = elements.at[i];
    }
  }

  template <typename Code>
  FQ_DEVICE void StoreAs(void* tensor, const Word<W> (&codes)[kCount]) const {
    FQ_EACH(s, kSlots) {
      typename Pack<Code, kWidth>::Elements elements;
      FQ_EACH(i, kWidth) elements.at[i] = static_cast<Code>(codes[s * kWidth + i]);
      if (real[s]) Pack<Code, kWidth>::Of(elements).Store(tensor, at[s]);
    }
  }
};

}  // namespace fakequant::FAKEQUANT_BACKEND
