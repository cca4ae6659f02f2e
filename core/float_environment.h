#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace fakequant::internal {

// Rounds to nearest and keeps subnormals while it lives, whatever another library has set.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;

#ifdef __x86_64__
  DefaultFloatEnvironment() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultFloatEnvironment() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

// Whether this thread's arithmetic has met or made a subnormal since its environment was set.
inline bool HasMetSubnormals() {
#ifdef __x86_64__
  return (_mm_getcsr() & (_MM_EXCEPT_DENORM | _MM_EXCEPT_UNDERFLOW)) != 0;
#else
  return false;
#endif
}

// Within the default environment, lets the processor take subnormals for zeros while it lives.
class FlushToZero {
 public:
  explicit FlushToZero(bool enabled) : enabled_(enabled) { Set(true); }
  ~FlushToZero() { Set(false); }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;

 private:
  void Set([[maybe_unused]] bool flushes) const {
    if (!enabled_) return;
#ifdef __x86_64__
    // HasMetSubnormals stays true.
    constexpr unsigned kInputsAndResults = 0x8040;
    _mm_setcsr(_MM_MASK_MASK | _MM_EXCEPT_DENORM | (flushes ? kInputsAndResults : 0));
#endif
  }

  bool enabled_;
};

}  // namespace fakequant::internal
