// A Paddle operator: ReLU, then fake quantization with a given range, for a symmetric scheme.
// Stochastic rounding would also need a new seed for each call.

#include <fakequant/paddle.h>

namespace fq = fakequant;
namespace pd = fakequant::pd;
using paddle::Tensor;

template <typename T>
fq::QuantizeOptions<fq::ScaleType<T>> Given(const Tensor& range) {
  return {{std::nullopt, pd::View<const fq::ScaleType<T>>(range, "range"), {}, {}}, {}};
}

std::vector<Tensor> ReluQuant(const Tensor& x, const Tensor& range, const std::string& scheme) {
  const Tensor y = paddle::experimental::relu(pd::Fetch(x, pd::PlaceToRun(x)));
  const Tensor ranges = pd::Fetch(range, pd::PlaceToRun(y));
  pd::Dispatch(y, [&](auto context, auto zero) {
    using T = decltype(zero);
    fq::FakeQuantizeFunctor<decltype(context), T>()(
        context, pd::View<T>(y), fq::Scheme::Parse(scheme), Given<T>(ranges), pd::View<T>(y));
  });
  return {y};
}

// The gradient passes where x was positive and was not clipped.
std::vector<Tensor> ReluQuantGrad(const Tensor& x, const Tensor& range, const Tensor& y_grad,
                                  const std::string& scheme) {
  const Tensor y = paddle::experimental::relu(pd::Fetch(x, pd::PlaceToRun(x)));
  const Tensor ranges = pd::Fetch(range, pd::PlaceToRun(y));
  const Tensor grad = paddle::experimental::where(y.cast(phi::DataType::BOOL), y_grad, y);
  pd::Dispatch(y, [&](auto context, auto zero) {
    using T = decltype(zero);
    fq::ClippedGradientFunctor<decltype(context), T>()(context, pd::View<T>(y), pd::View<T>(grad),
                                                       fq::Scheme::Parse(scheme), Given<T>(ranges),
                                                       pd::View<T>(grad));
  });
  return {grad};
}

PD_BUILD_OP(relu_quant)
    .Inputs({"x", "range"})
    .Outputs({"y"})
    .Attrs({"scheme: std::string"})
    .SetKernelFn(PD_KERNEL(ReluQuant))
    .SetInferShapeFn([](const auto& shapes, const auto&...) { return std::vector(1, shapes[0]); })
    .SetInferDtypeFn([](const auto& dtypes, const auto&...) { return std::vector(1, dtypes[0]); });

PD_BUILD_GRAD_OP(relu_quant)
    .Inputs({"x", "range", paddle::Grad("y")})
    .Outputs({paddle::Grad("x")})
    .Attrs({"scheme: std::string"})
    .SetKernelFn(PD_KERNEL(ReluQuantGrad));
