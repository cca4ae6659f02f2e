// Prints the signal-to-noise ratio that each scheme on the command line leaves a random matrix.

#include <fakequant/fakequant.h>

#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

namespace fq = fakequant;

namespace {

double Decibels(const std::vector<float>& exact, const std::vector<float>& rounded) {
  double signal = 0;
  double noise = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    signal += std::pow(exact[i], 2);
    noise += std::pow(exact[i] - rounded[i], 2);
  }
  return 10 * std::log10(signal / noise);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    std::fprintf(stderr, "usage: %s SCHEME..., such as int8 mxfp4 int4:block=32\n", argv[0]);
    return 2;
  }
  const fq::Shape shape = {256, 256};
  std::vector<float> weights(fq::ElementCount(shape));
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  for (float& weight : weights) weight = normal(random);

  const fq::CPUContext context;
  const fq::FakeQuantizeFunctor<fq::CPUContext, float> fake_quantize;
  std::vector<float> rounded(weights.size());
  try {
    for (int i = 1; i < argc; ++i) {
      const fq::Scheme scheme = fq::Scheme::Parse(argv[i]);
      fake_quantize(context, {weights.data(), shape}, scheme, {}, {rounded.data(), shape});
      std::printf("%s: %.1f dB\n", scheme.ToString().c_str(), Decibels(weights, rounded));
    }
  } catch (const fq::InvalidArgument& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
