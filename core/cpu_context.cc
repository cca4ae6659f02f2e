#include <algorithm>
#include <cstdlib>
#include <new>

#include "core/text.h"
#include "fakequant/context.h"

namespace fakequant {
namespace {

const std::vector<std::string>& IsaNames() {
  static const std::vector<std::string> kNames = {"baseline", "avx2", "avx512"};
  return kNames;
}

int BestLevel() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}

int LevelOf(const char* what, const std::string& isa) {
  const int level = internal::IndexOfName(what, isa, IsaNames());
  if (level > BestLevel()) {
    internal::Fail(what, " is ", isa, ", but this processor runs only ",
                   internal::Join(CPUContext::SupportedIsas()));
  }
  return level;
}

int DefaultLevel() {
  static const int kLevel = [] {
    const char* forced = std::getenv("FAKEQUANT_ISA");
    return forced != nullptr && *forced != '\0' ? LevelOf("FAKEQUANT_ISA", forced) : BestLevel();
  }();
  return kLevel;
}

}  // namespace

CPUContext::CPUContext() : isa_level_(DefaultLevel()) {}

CPUContext::CPUContext(const std::string& isa) : isa_level_(LevelOf("isa", isa)) {}

std::vector<std::string> CPUContext::SupportedIsas() {
  return {IsaNames().begin(), IsaNames().begin() + BestLevel() + 1};
}

std::string CPUContext::isa() const { return IsaNames()[isa_level_]; }

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): every context has this member
Scratch CPUContext::Allocate(size_t bytes) const {
  return {::operator new(bytes), [](void* memory) { ::operator delete(memory); }};
}

}  // namespace fakequant
