// What to tell a user who spells a format or a scheme as another library does.

#include <algorithm>
#include <regex>
#include <utility>

#include "core/names.h"

namespace fakequant::internal {
namespace {

// The first pattern that matches the whole bare name gives the advice, where $1 is its first group.
constexpr std::pair<const char*, const char*> kAdvice[] = {
    {"half|float16|e5m10", "write float16"},
    {"b(fp?|float)(16)?|e8m7", "write bfloat16"},
    {"float|single|float32", "write float32"},
    {"double|float64", "the widest format is float32"},
    {"tf32|tensorfloat32", "write e8m10b127_ieee"},
    {"bf8|(float8)?e5m2fn", "write float8_e5m2"},
    {"(float8)?u?e8m0(fnu)?", "write float8_e8m0fnu, which is for scale_format only"},
    {"float4e2m1fnx2", "write float4_e2m1fn"},
    {"mx(fp?|float)8(e4m3(fn)?)?", "write mxfp8"},
    {"mx(fp?|float)8e5m2|mxbf8", "write mxfp8_e5m2"},
    {"mx(fp?|float)6", "it is ambiguous: write mxfp6_e2m3 or mxfp6_e3m2"},
    {"mx(?:fp?|float)6(e2m3|e3m2)(fn)?", "write mxfp6_$1"},
    {"mx(fp?|float)?4(e2m1(fn)?)?", "write mxfp4"},
    {"mxint8", "write mxint8"},
    {R"(mxint(\d+))", "write int$1:block=32,scale_format=float8_e8m0fnu"},
    {"nv(fp?|float)4(e2m1(fn)?)?", "write nvfp4"},
    {"(?:u?int)?1(?:bit)?|onebit|sign", "write binary"},
    {R"((?:q?int|[is])(\d+)(?:t|bits?|sym(?:metric)?)?)", "write int$1"},
    {R"((\d+)(?:bits?)?)", "write int$1 for integers"},
    {R"((?:q?uint|u)(\d+)t?)", "write uint$1"},
    {R"((u?int\d+)narrow)", "write $1_narrow"},
    {R"((u?int\d+)asym(?:metric)?)", "write $1:symmetric=false"},
    {R"((u?int\d+)(?:g|gs|group|groupsize|block)(\d+))", "write $1:block=$2"},
    {R"((u?int\d+)(?:per)?channel(?:wise)?)", "write $1:axis=out for a weight, or $1:axis=0"},
    {"(bitnet)?b?1\\.58(bits?)?|bitnet|trits?", "write ternary"},
    {R"(w(\d+)(?:a16)?g(\d+))", "for integers, write weight='int$1:block=$2'"},
    {R"(w(\d+)(?:a16)?)", "for integers, write weight='int$1:axis=out' or 'int$1:block=128'"},
    {R"(w(\d+)a(\d+))", "for integers, write weight='int$1:axis=out' and activation='int$2'"},
    {"nf4|normalfloat4?", "write nf4"},
    {R"([na]f\d|normalfloat\d|(code|look|lut).*)",
     "give a code book's values, as in codebook(-1,0,0.5)"},
    {R"(i?q\d(?:[01]|k[sml]?|nl|x*s))", "of GGUF's block types there are q4_0, q8_0 and iq4_nl"},
    {"gptq.*|awq.*|smoothquant.*", "it is an algorithm; a scheme is such as int4:block=128"},
};

std::string Replaced(const std::string& text, const char* pattern, const char* by) {
  return std::regex_replace(text, std::regex(pattern), by);
}

// Without what libraries disagree on: "torch.float8_e4m3" and "FP8-E4M3" give "float8e4m3".
std::string Bare(std::string_view name) {
  const std::string letters = Replaced(Normalize(name), R"(^([a-z_]+\.)+|[-_])", "");
  return Replaced(letters, R"(^fp?(?=\d))", "float");
}

// Libraries disagree on what "e4m3" and "fp8" mean, so a part of a name is never guessed at.
Names Completions(const std::string& part) {
  Names found;
  if (!std::regex_search(part, std::regex(R"(^(float\d)?e\dm\d|^float\d$)"))) return found;
  for (const std::string& name : Format::Names()) {
    const bool has_part = Bare(name).find(part) != std::string::npos;
    if (has_part && !FindFormat(name)->is_scale_only()) found.push_back(name);
  }
  return found;
}

}  // namespace

void FailMisspelt(std::string_view what, std::string_view given, const Names& names) {
  const std::string bare = Bare(given);
  const std::string unknown = Concat("unknown ", what, " '", given, "'; ");
  std::smatch parts;
  for (const auto& [pattern, advice] : kAdvice) {
    if (std::regex_match(bare, parts, std::regex(pattern))) Fail(unknown, parts.format(advice));
  }
  if (const Names found = Completions(bare); !found.empty()) {
    Fail("format '", given, found.size() > 1 ? "' is ambiguous" : "' is incomplete",
         "; use the full name: ", Join(found));
  }
  if (std::regex_match(bare, parts, std::regex(R"((?:float\d+)?e([2-8])m([1-9]\d?))"))) {
    const int bias = (1 << (std::stoi(parts[1]) - 1)) - 1;
    Fail(unknown, "with IEEE's bias, inf and NaN it is ", parts.format("e$1m$2b"), bias, "_ieee");
  }
  // The nearest names to anything but a slip of the finger would only mislead.
  const auto is_near = [&](const std::string& name) {
    return 3 * EditDistance(Normalize(given), name) <= name.size() + 2;
  };
  if (std::any_of(names.begin(), names.end(), is_near)) FailUnknown(what, given, names);
  Fail(unknown, "`fakequant formats` lists the names, such as int8 and float8_e4m3fn");
}

}  // namespace fakequant::internal
