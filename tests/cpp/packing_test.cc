// PackFunctor and UnpackFunctor, against a stream that is written one bit at a time.

#include <random>

#include "tests/cpp/support/suite.h"

namespace fakequant::testing {
namespace {

Values Stream(const Values& codes, int bits) {
  Values bytes((codes.size() * bits + 7) / 8);
  for (size_t k = 0; k < codes.size() * bits; ++k) {
    const uint64_t bit = static_cast<uint64_t>(codes[k / bits]) >> k % bits & 1;
    bytes[k / 8] += static_cast<double>(bit << k % 8);
  }
  return bytes;
}

// As their storage holds them, without a sign.
Values RandomCodes(int64_t count, const Format& format) {
  std::mt19937_64 random(count);
  const int64_t choices = int64_t{1} << format.bits();
  const int64_t lowest = format.is_integer() && format.is_signed() ? -choices / 2 : 0;
  const int64_t stored = int64_t{1} << 8 * format.code_size();
  Values codes(count);
  for (double& code : codes) {
    code =
        static_cast<double>((stored + lowest + static_cast<int64_t>(random() % choices)) % stored);
  }
  return codes;
}

CONTEXT_TEST(PackingOfEveryWidth) {
  for (const char* name :
       {"codebook(-1,1)", "int2", "uint3", "int4", "nf4_codebook", "float6_e2m3fn", "int7", "int8",
        "int11", "uint16", "e8m10b127_ieee", "float32"}) {
    const Format format = Format::Parse(name);
    for (const int64_t count : {0, 1, 7, 128, 301}) {
      const Values codes = RandomCodes(count, format);
      const Tensor bytes(device, DType::kCode8, {PackedSize(count, format)}, 1);
      device.Pack(Tensor(device, CodeTypeOf(format), {1, count}, codes), format, bytes);
      EXPECT_EQ(bytes.Read(), Stream(codes, format.bits())) << count << " of " << format;
      const Tensor restored(device, CodeTypeOf(format), {count});
      device.Unpack(bytes, format, restored);
      EXPECT_EQ(restored.Read(), codes) << count << " of " << format;
    }
  }
}

CONTEXT_TEST(PackingRefusesBeforeItWrites) {
  const Format format = Format::Int(4);
  const Tensor codes(device, DType::kCode8, {3}, Values{1, 8, 3});
  const Tensor bytes(device, DType::kCode8, {2});
  EXPECT_TRUE(Refuses([&] { device.Pack(codes, Format::Int(8), bytes); }, "shape (3,)"));
  EXPECT_TRUE(Refuses([&] { device.Pack(codes, format, codes.Slice(1, {2})); }, "overlaps"));
  EXPECT_TRUE(Refuses([&] { device.Unpack(codes.Slice(0, {2}), format, codes); }, "overlaps"));
  if (!device.is_gpu()) {
    EXPECT_TRUE(Refuses([&] { device.Pack(codes, format, bytes); }, "int4 lacks"));
    const Format three = Format::CodeBook({-1, 0, 1});
    EXPECT_TRUE(
        Refuses([&] { device.Pack(codes.Slice(2, {1}), three, bytes.Slice(0, {1})); }, "lacks"));
  }
  EXPECT_TRUE(bytes.IsUnwritten());
  EXPECT_EQ(codes.Read(), (Values{1, 8, 3}));
}

TEST(Packing, RefusesNullViews) {
  uint8_t byte = 0;
  const PackFunctor<CPUContext> pack;
  EXPECT_TRUE(Refuses(
      [&] {
        pack(CPUContext(), {nullptr, {2}}, Format::Int(4), {&byte, {1}});
      },
      "null"));
  EXPECT_TRUE(Refuses(
      [&] {
        pack(CPUContext(), {&byte, {1}}, Format::Int(4), {nullptr, {1}});
      },
      "null"));
}

}  // namespace
}  // namespace fakequant::testing
