#pragma once

// Eigen's packets as a lane type. Eigen 3.4 has no usable integer packets, masks or partial loads,
// so those come from the compiler's vector operators and, where it pays, from intrinsics.

#include <Eigen/Core>
#include <cstdint>
#include <utility>

#include "fakequant/detail/lane.h"
#include "fakequant/detail/round.h"
#include "fakequant/tensor.h"
#include "funcs/math/code_book.h"
#include "funcs/math/philox.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename W>
using EigenPacket = typename Eigen::internal::packet_traits<W>::type;

template <typename W>
constexpr int kLanes = sizeof(EigenPacket<W>) / sizeof(W);

template <typename Element, int kCount>
struct VectorType {
  typedef Element Type  // NOLINT(modernize-use-using): the attribute needs a typedef
      __attribute__((vector_size(sizeof(Element) * kCount)));
};

template <typename Element, int kCount>
using Vector = typename VectorType<Element, kCount>::Type;

template <typename W>
using Packet = Vector<W, kLanes<W>>;

// Whether to use TameQuotient. With AVX2 its four instructions take longer than one division, but
// a divider gets no wider for AVX-512.
#ifdef EIGEN_VECTORIZE_AVX512
constexpr bool kTames = true;
#else
constexpr bool kTames = false;
#endif

template <typename W>
struct PacketLane {
  using V = Packet<W>;
  using Scalar = W;
  static constexpr int kSize = kLanes<W>;
  using Bits = Vector<Word<W>, kSize>;
  using Keys = Vector<Key<W>, kSize>;
  using Native = EigenPacket<W>;
  using Doubles = Packet<double>;
  static constexpr int kParts = kSize / kLanes<double>;
  struct Parts {
    Vector<W, kLanes<double>> at[kParts];
  };

  // GCC leaves pset1 inside loops. Subtracting +0 changes no value, -0 included.
  static FQ_INLINE V Splat(W value) { return value - V{}; }
  static FQ_INLINE W Get(V lane, int index) { return lane[index]; }
  static FQ_INLINE void Set(V& lane, int index, W value) { lane[index] = value; }
  static FQ_INLINE V Floor(V a) { return BitCast<V>(Eigen::internal::pfloor(BitCast<Native>(a))); }
  // Only where the processor has the instruction.
  static FQ_INLINE V Fma(V a, V b, V c) {
    return BitCast<V>(
        Eigen::internal::pmadd(BitCast<Native>(a), BitCast<Native>(b), BitCast<Native>(c)));
  }
  static FQ_INLINE Doubles ToDoubles(V a, int part) {
    return __builtin_convertvector(BitCast<Parts>(a).at[part], Doubles);
  }
  static FQ_INLINE V FromDoubles(const Doubles (&doubles)[kParts]) {
    Parts parts;
    FQ_EACH(i, kParts) parts.at[i] = __builtin_convertvector(doubles[i], Vector<W, kLanes<double>>);
    return BitCast<V>(parts);
  }

#ifdef EIGEN_VECTORIZE_SSE
  static FQ_INLINE V Min(V a, V b) { return Eigen::internal::pmin<Native>(a, b); }
  static FQ_INLINE V Max(V a, V b) { return Eigen::internal::pmax<Native>(a, b); }
#else
  // Elsewhere Eigen's differ from std::min and std::max on NaN and on the sign of zero.
  static FQ_INLINE V Min(V a, V b) { return b < a ? b : a; }
  static FQ_INLINE V Max(V a, V b) { return a < b ? b : a; }
#endif

  static FQ_INLINE bool Any(Keys mask) {
    return Eigen::internal::predux_any(BitCast<EigenPacket<float>>(mask));
  }
  static FQ_INLINE bool AnyAbove(V a, V limit) {
#if defined(EIGEN_VECTORIZE_AVX512)
    if constexpr (sizeof(W) == 4)
      return _mm512_cmp_ps_mask(a, limit, _CMP_GT_OQ) != 0;
    else
      return _mm512_cmp_pd_mask(a, limit, _CMP_GT_OQ) != 0;
#else
    return Any(a > limit);
#endif
  }
};

template <>
struct Lane<Packet<float>> : PacketLane<float> {};
template <>
struct Lane<Packet<double>> : PacketLane<double> {};

#ifdef EIGEN_VECTORIZE_AVX2
template <>
FQ_INLINE Packet<float> RoundSignedInteger(Packet<float> value) {
  return Eigen::internal::print<EigenPacket<float>>(value);
}

// It reads 8 entries, however few the index can reach.
template <>
struct Lookup<Packet<float>> {
  template <int kCount>
  static FQ_INLINE Packet<float> Of(const float* table, BitsOf<Packet<float>> index) {
#ifdef EIGEN_VECTORIZE_AVX512
    return _mm512_permutexvar_ps(BitCast<__m512i>(index),
                                 _mm512_broadcast_f32x8(_mm256_loadu_ps(table)));
#else
    // Staying within each half of the packet is the faster.
    if constexpr (kCount <= 4) {
      const __m128 entries = _mm_loadu_ps(table);
      return _mm256_permutevar_ps(_mm256_set_m128(entries, entries), BitCast<__m256i>(index));
    }
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), BitCast<__m256i>(index));
#endif
  }
};
#endif

// Reads the first `count` elements, and no memory past them. The other lanes are 0.
template <typename Result, typename Element>
FQ_INLINE Result LoadVector(const Element* from, int count) {
  constexpr int kCount = sizeof(Result) / sizeof(Element);
  Result result{};
  if (count == kCount) {
    __builtin_memcpy(&result, from, sizeof(Result));
    return result;
  }
#ifdef EIGEN_VECTORIZE_AVX512
  const uint64_t bytes = (uint64_t{1} << (count * sizeof(Element))) - 1;
  const __m512i loaded = _mm512_maskz_loadu_epi8(bytes, from);
  __builtin_memcpy(&result, &loaded, sizeof(Result));
#else
  __builtin_memcpy(&result, from, count * sizeof(Element));
#endif
  return result;
}

template <typename Element, typename Source>
FQ_INLINE void StoreVector(Element* to, Source source, int count) {
  constexpr int kCount = sizeof(Source) / sizeof(Element);
  if (count == kCount) {
    __builtin_memcpy(to, &source, sizeof(Source));
    return;
  }
#ifdef EIGEN_VECTORIZE_AVX512
  __m512i wide = _mm512_setzero_si512();
  __builtin_memcpy(&wide, &source, sizeof(Source));
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << (count * sizeof(Element))) - 1, wide);
#else
  __builtin_memcpy(to, &source, count * sizeof(Element));
#endif
}

// Unsigned integers of any width, one to a lane of V.
template <typename V, typename Element>
FQ_INLINE BitsOf<V> LoadWidened(const Element* from, int count) {
  const auto narrow = LoadVector<Vector<Element, Lane<V>::kSize>>(from, count);
  // GCC 12 widens each half of the vector separately.
#if defined(EIGEN_VECTORIZE_AVX512)
  if constexpr (sizeof(Element) == 2 && sizeof(ScalarOf<V>) == 4) {
    return BitCast<BitsOf<V>>(_mm512_cvtepu16_epi32(BitCast<__m256i>(narrow)));
  } else if constexpr (sizeof(Element) == 1 && sizeof(ScalarOf<V>) == 4) {
    return BitCast<BitsOf<V>>(_mm512_cvtepu8_epi32(BitCast<__m128i>(narrow)));
  }
#elif defined(EIGEN_VECTORIZE_AVX2)
  if constexpr (sizeof(Element) == 2 && sizeof(ScalarOf<V>) == 4) {
    return BitCast<BitsOf<V>>(_mm256_cvtepu16_epi32(BitCast<__m128i>(narrow)));
  } else if constexpr (sizeof(Element) == 1 && sizeof(ScalarOf<V>) == 4) {
    return BitCast<BitsOf<V>>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(BitCast<int64_t>(narrow))));
  }
#endif
  return __builtin_convertvector(narrow, BitsOf<V>);
}

template <typename V, typename Element>
FQ_INLINE void StoreNarrowed(Element* to, BitsOf<V> bits, int count) {
#if defined(EIGEN_VECTORIZE_AVX2) && !defined(EIGEN_VECTORIZE_AVX512)
  // GCC 12 takes a dozen instructions for this.
  if constexpr (sizeof(Element) == 1 && sizeof(ScalarOf<V>) == 4) {
    const __m256i quads =
        _mm256_shuffle_epi8(BitCast<__m256i>(bits), _mm256_set1_epi32(0x0c080400));
    const __m128i bytes =
        _mm_unpacklo_epi32(_mm256_castsi256_si128(quads), _mm256_extracti128_si256(quads, 1));
    return StoreVector(to, _mm_cvtsi128_si64(bytes), count);
  }
#endif
  StoreVector(to, __builtin_convertvector(bits, Vector<Element, Lane<V>::kSize>), count);
}

template <typename T>
FQ_INLINE Packet<ScaleType<T>> LoadPacket(const T* from, int count) {
  using V = Packet<ScaleType<T>>;
  if constexpr (std::is_same_v<T, bfloat16>) {
#if defined(EIGEN_VECTORIZE_AVX2) && !defined(EIGEN_VECTORIZE_AVX512)
    // The broadcast is part of the load, which leaves one instruction in place of two.
    const __m256i twice = _mm256_broadcastsi128_si256(
        BitCast<__m128i>(LoadVector<Vector<uint16_t, 8>>(&from->bits, count)));
    const __m256i places = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, -1, 0x908,
                                             -1, 0xb0a, -1, 0xd0c, -1, 0xf0e);
    return BitCast<V>(_mm256_shuffle_epi8(twice, places));
#else
    return FromBfloat16<V>(LoadWidened<V>(&from->bits, count));
#endif
  } else if constexpr (std::is_same_v<T, float16>) {
    const auto bits = LoadVector<Vector<uint16_t, kLanes<float>>>(&from->bits, count);
    // Under GCC, Eigen 3.4.0 overlooks F16C and converts each lane by itself.
#if defined(EIGEN_VECTORIZE_AVX512)
    return _mm512_cvtph_ps(BitCast<__m256i>(bits));
#elif defined(EIGEN_VECTORIZE_AVX2)
    return _mm256_cvtph_ps(BitCast<__m128i>(bits));
#else
    V values{};
    FQ_EACH(i, kLanes<float>) values[i] = Eigen::numext::bit_cast<Eigen::half, uint16_t>(bits[i]);
    return values;
#endif
  } else {
    return LoadVector<V>(from, count);
  }
}

template <typename T>
FQ_INLINE void StorePacket(T* to, Packet<ScaleType<T>> values, int count) {
  using V = Packet<ScaleType<T>>;
  if constexpr (std::is_same_v<T, bfloat16>) {
    // On a CPU a NaN's payload is that of a bfloat16 input, or the default one.
    StoreNarrowed<V>(&to->bits, RoundToBfloat16(values), count);
  } else if constexpr (std::is_same_v<T, float16>) {
#if defined(EIGEN_VECTORIZE_AVX512)
    StoreVector(&to->bits, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), count);
#elif defined(EIGEN_VECTORIZE_AVX2)
    StoreVector(&to->bits, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), count);
#else
    Vector<uint16_t, kLanes<float>> bits{};
    FQ_EACH(i, kLanes<float>) bits[i] = Eigen::numext::bit_cast<uint16_t>(Eigen::half(values[i]));
    StoreVector(&to->bits, bits, count);
#endif
  } else {
    StoreVector(to, values, count);
  }
}

#ifdef EIGEN_VECTORIZE_AVX2
// Two packets at once take fewer shuffles, and round in half as many lanes.
FQ_INLINE void StorePair(bfloat16* to, Packet<float> a, Packet<float> b) {
  using Halves = Vector<uint16_t, 2 * kLanes<float>>;
#ifdef EIGEN_VECTORIZE_AVX512
  const __m512i even =
      BitCast<__m512i>(Halves{0,  2,  4,  6,  8,  10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                              32, 34, 36, 38, 40, 42, 44, 46, 48, 50, 52, 54, 56, 58, 60, 62});
  const __m512i odd = BitCast<__m512i>(BitCast<Halves>(even) + 1);
  const __m512i low = _mm512_permutex2var_epi16(BitCast<__m512i>(a), even, BitCast<__m512i>(b));
  const auto high =
      BitCast<Halves>(_mm512_permutex2var_epi16(BitCast<__m512i>(a), odd, BitCast<__m512i>(b)));
  // The top bit is set from 0x8000 up, or from 0x8001 if the high half is even.
  const auto carry = BitCast<Halves>(_mm512_subs_epu16(low, BitCast<__m512i>(~high & 1)));
  StoreVector(&to->bits, high + (carry >> 15), 2 * kLanes<float>);
#else
  const __m256i apart = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const __m256i first = _mm256_shuffle_epi8(BitCast<__m256i>(a), apart);
  const __m256i second = _mm256_shuffle_epi8(BitCast<__m256i>(b), apart);
  const auto high = BitCast<Halves>(_mm256_unpackhi_epi64(first, second));
  // The top bit is set from 0x8000 up, or from 0x8001 if the high half is even.
  const auto carry = BitCast<Halves>(
      _mm256_subs_epu16(_mm256_unpacklo_epi64(first, second), BitCast<__m256i>(~high & 1)));
  StoreVector(&to->bits, _mm256_permute4x64_epi64(BitCast<__m256i>(high + (carry >> 15)), 0xd8),
              2 * kLanes<float>);
#endif
}
#endif

// Picks lanes from a followed by b.
template <size_t... kIndex, typename Integers>
FQ_INLINE Integers Shuffle(Integers a, Integers b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, Integers{kIndex...});
#endif
}

// Lane i of the result is lane `lanes[i]` of `values`.
template <typename V>
FQ_INLINE V Permute(V values, KeysOf<V> lanes) {
#ifdef __clang__
  V result{};
  FQ_EACH(i, Lane<V>::kSize) result[i] = values[lanes[i]];
  return result;
#else
  return __builtin_shuffle(values, lanes);
#endif
}

// 0, 1, 2, ...
template <typename Element, int kCount>
FQ_INLINE Vector<Element, kCount> Iota() {
  Vector<Element, kCount> result{};
  FQ_EACH(i, kCount) result[i] = i;
  return result;
}

// The sum of each pair of neighbouring lanes: a's pairs, then b's.
template <typename V, size_t... kIndex>
FQ_INLINE V SumOfPairs(V a, V b, std::index_sequence<kIndex...> /*lanes*/) {
  return BitCast<V>(Shuffle<2 * kIndex...>(ToBits(a), ToBits(b))) +
         BitCast<V>(Shuffle<2 * kIndex + 1 ...>(ToBits(a), ToBits(b)));
}

using WidePacket = Vector<uint64_t, kLanes<double>>;

// a[0], b[0], a[1], b[1], ...
template <size_t... kIndex>
FQ_INLINE void StoreInterleaved(uint64_t* to, WidePacket a, WidePacket b,
                                std::index_sequence<kIndex...> /*lanes*/) {
  constexpr int kSize = kLanes<double>;
  StoreVector(to, Shuffle<kIndex % 2 * kSize + kIndex / 2 ...>(a, b), kSize);
  StoreVector(to + kSize, Shuffle<(kSize + kIndex) % 2 * kSize + (kSize + kIndex) / 2 ...>(a, b),
              kSize);
}

struct WidePacketMultiply {
  FQ_INLINE WidePacket operator()(WidePacket a, uint32_t b) const {
    // The compiler would use a full 64-bit product, at three times the cost.
    const WidePacket wide = WidePacket{} + b;
#if defined(EIGEN_VECTORIZE_AVX512)
    return BitCast<WidePacket>(_mm512_mul_epu32(BitCast<__m512i>(a), BitCast<__m512i>(wide)));
#elif defined(EIGEN_VECTORIZE_AVX2)
    return BitCast<WidePacket>(_mm256_mul_epu32(BitCast<__m256i>(a), BitCast<__m256i>(wide)));
#elif defined(EIGEN_VECTORIZE_SSE)
    return BitCast<WidePacket>(_mm_mul_epu32(BitCast<__m128i>(a), BitCast<__m128i>(wide)));
#else
    return (a & 0xffffffffU) * wide;
#endif
  }
};

}  // namespace fakequant::FAKEQUANT_BACKEND
