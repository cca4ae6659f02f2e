// Binds the tables of operators to Paddle's custom-operator interface when the library is loaded.

#include <array>
#include <exception>
#include <stdexcept>
#include <utility>

#include "fakequant/paddle.h"
#include "ops/paddle/execute.h"
#include "ops/paddle/operator.h"

namespace fakequant::plugin {
namespace {

void Run(const Operator& op, paddle::CustomOpKernelContext* context) {
  try {
    if (op.body == nullptr) {
      throw std::runtime_error("fakequant's Paddle operators have no second derivative");
    }
    std::string options = context->AttrAt<std::string>(0);
    if (op.has_is_test && context->AttrAt<bool>(1)) options.insert(0, "is_test=True;");
    context->ValidateAndAssignOutputs(Execute(op, *context->AllMutableInput(), options));
  } catch (...) {
    pd::RethrowAsPaddle();
  }
}

// Options that do not parse are reported when the operator runs.
Options OptionsOrDefault(const std::vector<paddle::any>& attributes) {
  try {
    return *ParseOptions(paddle::any_cast<std::string>(attributes.at(0)));
  } catch (const std::exception&) {
    return {};
  }
}

Operator Backward(const Operator& op, const Gradient& gradient) {
  Operator backward{op.name,
                    {paddle::Grad(op.outputs[0].name)},
                    {{paddle::Grad(op.inputs[0]), OutputKind::kLikeInput}},
                    gradient.body};
  if (gradient.saved != Saved::kNone) {
    const auto first = op.inputs.begin() + (gradient.saved == Saved::kAll ? 0 : 1);
    backward.inputs.insert(backward.inputs.end(), first, op.inputs.end());
  }
  for (size_t i = 1; i <= gradient.learned_inputs; ++i) {
    backward.outputs.push_back({paddle::Grad(op.inputs[i]), OutputKind::kLearnedScale});
  }
  return backward;
}

// Without one, Paddle would take the second derivative to be zero and say nothing. Run refuses
// it before it looks at the input, which is absent if only a scale's gradient is differentiated.
Operator DoubleBackward(const Operator& op) {
  return {op.name,
          {paddle::Grad(paddle::Grad(op.inputs[0]))},
          {{paddle::Grad(paddle::Grad(op.outputs[0].name)), OutputKind::kLikeInput}},
          /*body=*/nullptr};
}

struct Entry {
  Operator op;
  // Paddle's index: 0 for an operator, 1 for its gradient, 2 for the gradient of that.
  size_t order;
  size_t required_inputs;
};

const std::vector<Entry>& Entries() {
  static const std::vector<Entry> entries = [] {
    std::vector<Entry> all;
    for (const auto& table : {NamedOperators(), GeneralOperators()}) {
      for (const Operator& op : table) {
        const size_t required = 1 + (op.gradient ? op.gradient->learned_inputs : op.updated_inputs);
        all.push_back({op, 0, required});
        if (!op.gradient) continue;
        const bool saves_all = op.gradient->saved == Saved::kAll;
        all.push_back({Backward(op, *op.gradient), 1, saves_all ? 1 + required : 1});
        all.push_back({DoubleBackward(op), 2, 1});
      }
    }
    return all;
  }();
  return entries;
}

struct Callbacks {
  paddle::KernelFunc run;
  paddle::InferShapeFunc infer_shapes;
  paddle::InferDtypeFunc infer_dtypes;
};

template <typename Result, typename Rule>
std::vector<Result> Infer(const Operator& op, const std::vector<Result>& inputs,
                          const std::vector<paddle::any>& attributes, Rule rule) {
  const Options options = OptionsOrDefault(attributes);
  std::vector<Result> results;
  results.reserve(op.outputs.size());
  for (const Output& output : op.outputs) results.push_back(rule(output.kind, inputs[0], options));
  return results;
}

// Paddle takes bare function pointers, so each entry needs functions that know its index.
template <size_t... index>
constexpr std::array<Callbacks, sizeof...(index)> MakeCallbacks(
    std::index_sequence<index...> /*indices*/) {
  return {Callbacks{[](auto* context) { Run(Entries()[index].op, context); },
                    [](const auto& shapes, const auto& /*lists*/, const auto& attributes) {
                      return Infer(Entries()[index].op, shapes, attributes, OutputShape);
                    },
                    [](const auto& dtypes, const auto& /*lists*/, const auto& attributes) {
                      return Infer(Entries()[index].op, dtypes, attributes, PaddleDType);
                    }}...};
}

constexpr size_t kMostEntries = 48;
constexpr auto kCallbacks = MakeCallbacks(std::make_index_sequence<kMostEntries>());

void Register(const Entry& entry, const Callbacks& callbacks) {
  const Operator& op = entry.op;
  std::vector<std::string> inputs = op.inputs;
  for (size_t i = entry.required_inputs; i < inputs.size(); ++i) {
    inputs[i] = paddle::Optional(inputs[i]);
  }
  std::vector<std::string> outputs;
  outputs.reserve(op.outputs.size() + op.updated_inputs);
  for (const Output& output : op.outputs) outputs.push_back(output.name);
  std::unordered_map<std::string, std::string> in_place;
  for (size_t i = 1; i <= op.updated_inputs; ++i) {
    outputs.push_back("next_" + inputs[i]);
    in_place[inputs[i]] = outputs.back();
  }
  std::vector<std::string> attributes = {"options: std::string"};
  if (op.has_is_test) attributes.emplace_back("is_test: bool");

  paddle::OpMetaInfoBuilder builder("fakequant_" + op.name, entry.order);
  builder.Inputs(std::move(inputs))
      .Outputs(std::move(outputs))
      .Attrs(std::move(attributes))
      .SetKernelFn(callbacks.run)
      .SetInferShapeFn(callbacks.infer_shapes)
      .SetInferDtypeFn(callbacks.infer_dtypes);
  if (!in_place.empty()) builder.SetInplaceMap(std::move(in_place));
}

[[maybe_unused]] const bool kRegistered = [] {
  for (size_t i = 0; i < Entries().size(); ++i) Register(Entries()[i], kCallbacks.at(i));
  return true;
}();

}  // namespace
}  // namespace fakequant::plugin
