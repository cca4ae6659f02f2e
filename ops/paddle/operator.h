#pragma once

// An operator as data. The tables of operators include no Paddle header, which keeps the build
// short; execute.cc runs them on its tensors.

#include <optional>
#include <string>
#include <vector>

#include "kernels/buffer.h"
#include "ops/paddle/options.h"

namespace fakequant::plugin {

// How an output's shape and dtype follow from the first input and the options. An output that the
// options do not call for has shape {0}.
enum class OutputKind {
  kLikeInput,
  kRanges,         // {1}, or {channels} with quant_axis.
  kTrainedRanges,  // The same, unless is_test.
  kAverageState,   // {1}, unless is_test or quant_axis.
  kWindow,         // {window_size}, unless is_test.
  kDequantized,    // Like the input, except that int8 becomes float32.
  kCodes,
  kValues,        // The input's shape, in options.dtype.
  kScale,         // Holds the range under Paddle's arithmetic.
  kLearnedScale,  // As kScale, but {1} for one: a graph takes a 0-D gradient for an absent one.
  kObserved,      // As kTensorScale if the scheme has two levels, else as kScale.
  kZeroPoint,
  kTensorScale,
  kUnlessTest,  // Like the input, unless is_test.
  kMask,        // A byte for each element, if the estimator is clipped.
  kSample,      // One int64.
};

// A length of -1 is one that a static graph does not know yet. These two never throw for bad
// options: Paddle aborts on an error while it builds a graph, so that is left to the run.
Shape OutputShape(OutputKind kind, const Shape& input, const Options& options);
kernels::DType OutputDType(OutputKind kind, kernels::DType input, const Options& options);

// One call's tensors, in the order of the operator's declaration.
class Invocation {
 public:
  Invocation(const Invocation&) = delete;
  Invocation& operator=(const Invocation&) = delete;
  virtual ~Invocation() = default;

  virtual const kernels::Device& device() const = 0;
  virtual const Options& options() const = 0;
  virtual std::optional<kernels::Buffer> optional_input(size_t index) const = 0;
  // For inputs that are not optional.
  virtual kernels::Buffer input(size_t index) const = 0;
  // An optional input, widened if it is a narrower float than the first input's scales are.
  virtual std::optional<kernels::Buffer> scales(size_t index) = 0;
  // An input's values, or none if it is absent. This waits for a GPU.
  virtual std::vector<double> Read(size_t index) const = 0;
  virtual kernels::Buffer output(size_t index) const = 0;
  // Fills an output with an input, in the output's dtype.
  virtual void Copy(size_t input, size_t output) = 0;

 protected:
  Invocation() = default;
};

using Body = void (*)(Invocation& call);

struct Output {
  std::string name;
  OutputKind kind;
};

// Which inputs are kept for the backward pass.
enum class Saved { kNone, kAll, kAllButFirst };

// Of the first output, with respect to the first input and any learned ones.
struct Gradient {
  // Receives the gradient of the output, and then the saved inputs.
  Body body;
  Saved saved;
  // How many inputs after the first are scales that get a gradient too. They are not optional.
  size_t learned_inputs = 0;
};

struct Operator {
  // Registered as "fakequant_" + name. A saved model depends on the names and their order.
  std::string name;
  // All but the first are optional to Paddle, so that the body can name the one that is missing.
  std::vector<std::string> inputs;
  std::vector<Output> outputs;
  Body body;
  std::optional<Gradient> gradient = std::nullopt;
  // How many inputs after the first the body updates in place. They are not optional.
  size_t updated_inputs = 0;
  // Whether it has an attribute `is_test`, which then sets that option. Paddle turns every
  // attribute of this name on when it saves a graph, as it does for batch norm and dropout.
  bool has_is_test = false;
};

inline constexpr Gradient kIdentityGradient{[](Invocation& call) { call.Copy(0, 0); },
                                            Saved::kNone};

// Paddle's twelve.
std::vector<Operator> NamedOperators();
// Those for any format and scheme, and those behind the layers' observers.
std::vector<Operator> GeneralOperators();
// Those that write into a tensor of the caller's, or whose gradient Python ties on. They are not
// registered.
std::vector<Operator> EagerOnlyOperators();

}  // namespace fakequant::plugin
