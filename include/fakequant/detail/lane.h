#pragma once

// The vocabulary of the per-value formulas. Each is written once over a lane type V: a scalar on
// the GPU, a packet on the CPU. Both have the arithmetic, bitwise, comparison and ?: operators.

#include <cstdint>
#include <limits>

#include "fakequant/detail/grid.h"

// Each backend compiles these formulas with other flags, so each needs its own symbols.
#ifndef FAKEQUANT_BACKEND
#define FAKEQUANT_BACKEND host
#endif

#if defined(__CUDACC__) || defined(__HIPCC__)
#define FQ_INLINE __host__ __device__ inline __attribute__((always_inline))
#define FQ_UNROLL _Pragma("unroll")
#elif defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__)
#define FQ_INLINE inline __attribute__((always_inline))
#define FQ_UNROLL _Pragma("GCC unroll 16")
#else
#define FQ_INLINE inline
#define FQ_UNROLL
#endif

// A loop over the few lanes that one step of a traversal holds in registers.
// NOLINTNEXTLINE(bugprone-macro-parentheses): `i` is declared here
#define FQ_EACH(i, count) FQ_UNROLL for (int i = 0; (i) < (count); ++(i))

namespace fakequant::FAKEQUANT_BACKEND {

using namespace internal;  // NOLINT(google-build-using-namespace): a backend is part of it

template <typename W>
struct Ieee {
  static constexpr int kMantissaBits = std::numeric_limits<W>::digits - 1;
  static constexpr int kBias = std::numeric_limits<W>::max_exponent - 1;
  static constexpr Word<W> kSign = Word<W>{1} << (sizeof(W) * 8 - 1);
  // The lowest bit of the exponent field, and the whole field.
  static constexpr Word<W> kUnit = Word<W>{1} << kMantissaBits;
  static constexpr Word<W> kExponent = kSign - kUnit;

  static constexpr W kMax = std::numeric_limits<W>::max();
  static constexpr W kLeastNormal = std::numeric_limits<W>::min();
  static constexpr W kLeast = std::numeric_limits<W>::denorm_min();
  static constexpr W kInfinity = std::numeric_limits<W>::infinity();
  static constexpr W kNan = std::numeric_limits<W>::quiet_NaN();
  // From here to twice this, the numbers are the integers.
  static constexpr W kWhole = static_cast<W>(kUnit);
};

template <typename To, typename From>
FQ_INLINE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

// Keeps a caller's -ffast-math from rearranging the arithmetic on the two sides of a value. The
// library itself is never built that way.
template <typename V>
FQ_INLINE V Settled(V value) {
#if (defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__)) && \
    !defined(__CUDA_ARCH__)
#if defined(__AMDGCN__)
  asm("" : "+v"(value));
#elif defined(__x86_64__)
  asm("" : "+x"(value));
#else
  asm("" : "+m"(value));
#endif
#endif
  return value;
}

// A scalar lane. funcs/cpu/packet.h specializes this for packets.
template <typename V>
struct Lane {
  using Scalar = V;
  using Bits = Word<V>;
  using Keys = Key<V>;
  static constexpr int kSize = 1;
  // The same values as doubles take this many lanes of type Doubles.
  using Doubles = double;
  static constexpr int kParts = 1;

  static FQ_INLINE V Splat(V value) { return value; }
  static FQ_INLINE V Get(V lane, int /*index*/) { return lane; }
  static FQ_INLINE void Set(V& lane, int /*index*/, V value) { lane = value; }
  // Both return `a` if either is NaN or if the two are equal.
  static FQ_INLINE V Min(V a, V b) { return b < a ? b : a; }
  static FQ_INLINE V Max(V a, V b) { return a < b ? b : a; }
  static FQ_INLINE V Floor(V a) {
    if constexpr (sizeof(V) == 4)
      return __builtin_floorf(a);
    else
      return __builtin_floor(a);
  }
  // a * b + c, rounded once.
  static FQ_INLINE V Fma(V a, V b, V c) {
    if constexpr (sizeof(V) == 4)
      return __builtin_fmaf(a, b, c);
    else
      return __builtin_fma(a, b, c);
  }
  static FQ_INLINE bool Any(bool mask) { return mask; }
  static FQ_INLINE bool AnyAbove(V a, V limit) { return a > limit; }
  static FQ_INLINE Doubles ToDoubles(V a, int /*part*/) { return a; }
  static FQ_INLINE V FromDoubles(const Doubles (&parts)[kParts]) { return static_cast<V>(*parts); }
};

template <typename V>
using ScalarOf = typename Lane<V>::Scalar;
template <typename V>
using BitsOf = typename Lane<V>::Bits;
template <typename V>
using KeysOf = typename Lane<V>::Keys;
template <typename V>
using IeeeOf = Ieee<ScalarOf<V>>;

template <typename V>
FQ_INLINE V Splat(ScalarOf<V> value) {
  return Lane<V>::Splat(value);
}

template <typename V>
FQ_INLINE BitsOf<V> ToBits(V value) {
  return BitCast<BitsOf<V>>(value);
}

template <typename V>
FQ_INLINE V Min(V a, V b) {
  return Lane<V>::Min(a, b);
}

template <typename V>
FQ_INLINE V Max(V a, V b) {
  return Lane<V>::Max(a, b);
}

// NaN stays NaN.
template <typename V>
FQ_INLINE V Clamp(V value, V low, V high) {
  return Min(Max(value, low), high);
}

template <typename V>
FQ_INLINE V ClampTo(V value, ScalarOf<V> low, ScalarOf<V> high) {
  return Clamp(value, Splat<V>(low), Splat<V>(high));
}

template <typename V>
FQ_INLINE V Abs(V value) {
  return BitCast<V>(ToBits(value) & ~IeeeOf<V>::kSign);
}

// `magnitude` must have no sign of its own.
template <typename V>
FQ_INLINE V WithSignOf(V magnitude, V value) {
  return BitCast<V>(ToBits(magnitude) | (ToBits(value) & IeeeOf<V>::kSign));
}

template <typename V>
FQ_INLINE auto IsNan(V value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

template <typename V, typename Mask>
FQ_INLINE V NanUnless(Mask good, V value) {
  return good ? value : Splat<V>(IeeeOf<V>::kNan);
}

// a / b, for a b that is not 0 or infinite. A GPU divides a zero by a slow route, so it gets none.
template <typename V>
FQ_INLINE V Quotient(V a, V b) {
  if constexpr (Lane<V>::kSize > 1) {
    return a / b;
  } else {
    const bool zero = a == 0;
    return (zero ? 1 : a) / (zero ? 1 : b) * (zero ? a * b : 1);
  }
}

// The upper half of a float is a bfloat16. These take and give it in the low bits of a lane.
template <typename V>
FQ_INLINE V FromBfloat16(BitsOf<V> bits) {
  return BitCast<V>(bits << 16);
}

// A NaN must have bit 15 clear, or its payload could carry into its sign.
template <typename V>
FQ_INLINE BitsOf<V> RoundToBfloat16(V value) {
  const BitsOf<V> bits = ToBits(value);
  return (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
}

template <typename V>
FQ_INLINE BitsOf<V> ToBfloat16(V value) {
  return RoundToBfloat16(NanUnless(!IsNan(value), value));
}

}  // namespace fakequant::FAKEQUANT_BACKEND
