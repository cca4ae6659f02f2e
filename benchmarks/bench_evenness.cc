// How much the shape, the data, the dtype, the instruction set, the threads and the size change a
// functor's time. The output is allocated beforehand.

#include <limits>

#include "benchmarks/turns.h"

namespace fakequant::bench {
namespace {

std::string Text(const Shape& shape) {
  std::string text;
  for (const int64_t length : shape) text += (text.empty() ? "" : "x") + std::to_string(length);
  return text;
}

// "cast FORMAT", "given SCHEME" for a range of 3, or a scheme whose scales are computed.
template <typename T>
Call Bind(const std::string& text, const Shape& shape, const std::shared_ptr<T>& x,
          const CPUContext& context = {}) {
  const auto out = Allocate<T>(ElementCount(shape));
  const std::string last = text.substr(text.find(' ') + 1);
  if (text.rfind("cast ", 0) == 0) {
    return [=, format = Format::Parse(last)] {
      CastFunctor<CPUContext, T>()(context, {x.get(), shape}, format, {}, {out.get(), shape});
    };
  }
  const Scheme scheme = Scheme::Parse(last);
  const Shape groups = scheme.ScaleShape(shape);
  const std::vector<float> ranges(last == text ? 0 : ElementCount(groups), 3.0F);
  return [=] {
    QuantizeOptions<float> options;
    if (!ranges.empty()) options.given.range.emplace(ranges.data(), groups);
    FakeQuantizeFunctor<CPUContext, T>()(context, {x.get(), shape}, scheme, options,
                                         {out.get(), shape});
  };
}

Call Bind(const std::string& text, const Shape& shape, const CPUContext& context = {}) {
  return Bind(text, shape, Gaussian(ElementCount(shape)), context);
}

const Shape kSmall = {256, 1024};
const Shape kLarge = {4096, 4096};
const char* const kOperations[] = {"cast float8_e4m3fn",
                                   "given int8",
                                   "int8",
                                   "int8:arithmetic=paddle",
                                   "float8_e4m3fn:axis=0",
                                   "int8:axis=1",
                                   "uint8:axis=0,symmetric=false",
                                   "int4:block=32",
                                   "mxfp4",
                                   "nvfp4"};

// Per element, against a square of about the same size under the same scheme.
void AddShapes() {
  const auto add = [](const Shape& shape, const std::vector<std::string>& operations) {
    const int64_t size = ElementCount(shape);
    const int64_t side = std::llround(std::sqrt(size) / 128) * 128;
    for (const std::string& operation : operations) {
      std::string on_square = operation;
      if (operation.find("axis=3") != std::string::npos) on_square.back() = '1';
      AddRow("shape " + Text(shape) + ", " + operation, [=] {
        return Pair{Bind(on_square, {side, side}), Bind(operation, shape),
                    static_cast<double>(size) / static_cast<double>(side * side)};
      });
    }
  };
  const std::vector<std::string> matrix = {"int8",          "int8:axis=0", "int8:axis=1",
                                           "int4:block=32", "mxfp4",       "nvfp4"};
  // Odd lengths, long rows and short ones.
  for (const Shape& shape : std::vector<Shape>{
           {255, 257}, {509, 515}, {4093, 4099}, {24, 11008}, {1536, 11008}, {6553, 40}}) {
    add(shape, matrix);
  }
  add({509, 515}, {"float8_e4m3fn:block=128x128", "int4:block=32,axis=0", "int8:block=-1"});
  // Convolution weights, depthwise and first layers among them, and as layers view them for blocks.
  for (const Shape& shape : std::vector<Shape>{{128, 64, 3, 3},
                                               {512, 512, 3, 3},
                                               {1024, 256, 1, 1},
                                               {4096, 24, 1, 1},
                                               {8192, 1, 3, 3},
                                               {2560, 3, 3, 3}}) {
    add(shape, {"int8:axis=0", "uint8:axis=0,symmetric=false"});
    add({shape[0], shape[1] * shape[2] * shape[3]}, {"mxfp4"});
  }
  add({512, 512, 3, 3}, {"int8:axis=1", "int4:block=32,axis=1"});
  // Activations, NCHW and then channels-last.
  for (const Shape& shape : std::vector<Shape>{{4, 3, 224, 224},
                                               {64, 64, 56, 56},
                                               {8, 256, 14, 14},
                                               {16, 512, 7, 7},
                                               {2, 2048, 7, 7}}) {
    add(shape, {"int8:axis=1", "given int8:axis=1", "mxfp4:axis=1"});
    add({shape[0], shape[2], shape[3], shape[1]}, {"int8:axis=3", "mxfp4"});
  }
}

// Rows that blocks do not divide, against as many elements in rows that they do.
void AddRaggedRows() {
  for (const int64_t rows : {256, 16384}) {
    for (const std::string operation : {"int4:block=32", "mxfp4", "nf4"}) {
      AddRow("ragged " + Text({rows, 880}) + ", " + operation, [=] {
        return Pair{Bind(operation, {rows * 880 / 1024, 1024}), Bind(operation, {rows, 880})};
      });
    }
  }
}

void AddData() {
  const std::pair<const char*, float> kinds[] = {
      {"zeros", 0}, {"subnormals", 1e-39F}, {"NaN", std::numeric_limits<float>::quiet_NaN()}};
  for (const Shape& shape : {kSmall, kLarge}) {
    for (const auto& [kind, factor] : kinds) {
      const std::string label = "data " + Text(shape) + " " + kind + ", ";
      for (const std::string operation : kOperations) {
        AddRow(label + operation, [=, factor = factor] {
          const auto x = Gaussian(ElementCount(shape));
          std::for_each_n(x.get(), ElementCount(shape), [=](float& value) { value *= factor; });
          return Pair{Bind(operation, shape), Bind(operation, shape, x)};
        });
      }
    }
  }
}

// The same Gaussian values, by way of the format's codes.
template <typename T>
void AddDtype(const std::string& name) {
  const std::string label = "dtype " + name + ", ";
  for (const std::string operation : kOperations) {
    AddRow(label + operation, [=] {
      const auto wide = Gaussian(ElementCount(kLarge));
      const auto x = Allocate<T>(ElementCount(kLarge));
      float scale = 1;
      QuantizeOptions<float> options;
      options.given.scale.emplace(&scale, Shape{});
      float used_scale = 0;
      Scales<float> used;
      used.scale.emplace(&used_scale, Shape{});
      QuantizeFunctor<CPUContext, float>()(CPUContext(), {wide.get(), kLarge}, Scheme::Parse(name),
                                           options, {x.get(), kLarge}, used);
      return Pair{Bind(operation, kLarge, wide), Bind(operation, kLarge, x)};
    });
  }
}

void AddInstructionSets() {
  if (CPUContext().isa() != "avx512") return;
  for (const Shape& shape : {kSmall, kLarge}) {
    for (const std::string operation : kOperations) {
      AddRow("avx2 " + Text(shape) + ", " + operation, [=] {
        return Pair{Bind(operation, shape), Bind(operation, shape, CPUContext("avx2"))};
      });
    }
  }
}

void AddThreads() {
  for (const Shape& shape : {Shape{64, 1024}, kSmall, Shape{1024, 1024}, kLarge}) {
    for (const std::string operation : {"cast float8_e4m3fn", "int8", "int8:axis=1", "mxfp4"}) {
      AddRow("threads " + Text(shape) + ", " + operation, [=] {
        const auto on = [call = Bind(operation, shape)](int threads) {
          return [=] {
            SetNumThreads(threads);
            call();
          };
        };
        return Pair{on(1), on(2)};
      });
    }
  }
}

// Per element. Both sizes are far past the caches.
void AddGrowth() {
  for (const std::string operation : {"int8", "int8:axis=1", "mxfp4"}) {
    AddRow("tenfold 40960x4096, " + operation, [=] {
      return Pair{Bind(operation, kLarge), Bind(operation, {10 * kLarge[0], kLarge[1]}), 10};
    });
  }
}

}  // namespace
}  // namespace fakequant::bench

int main(int argc, char** argv) {    // NOLINT(bugprone-exception-escape)
  using namespace fakequant::bench;  // NOLINT(google-build-using-namespace)
  AddShapes();
  AddRaggedRows();
  AddData();
  AddDtype<fakequant::bfloat16>("bfloat16");
  AddDtype<fakequant::float16>("float16");
  AddInstructionSets();
  AddThreads();
  AddGrowth();
  RunRows(argc, argv);
}
