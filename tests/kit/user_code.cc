#include "tests/kit/user_code.h"

#include <Eigen/Core>
#include <algorithm>

namespace fakequant::testing {

template <Flags kFlags, typename T>
std::vector<T> Apply(QuantTensorFunctor<T> functor, const std::vector<T>& x) {
  std::vector<T> out(x.size());
  if constexpr (std::is_floating_point_v<T>) {
    using Array = Eigen::Array<T, Eigen::Dynamic, 1>;
    Array::Map(out.data(), x.size()) = Array::Map(x.data(), x.size()).unaryExpr(functor);
  } else {
    std::transform(x.begin(), x.end(), out.begin(), [functor](T one) { return functor(one); });
  }
  return out;
}

template <Flags kFlags, typename T>
std::vector<T> ApplyQmax(ScaleType<T> qmax, ScaleType<T> range, const std::vector<T>& x) {
  const QuantTensorFunctor<T> functor(qmax, inverse(range));
  std::vector<T> out(x.size());
  for (size_t i = 0; i < x.size(); ++i) out[i] = functor(x[i]);
  return out;
}

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define INSTANTIATE(T)                                                                       \
  template std::vector<T> Apply<Flags::FLAGS>(QuantTensorFunctor<T>, const std::vector<T>&); \
  template std::vector<T> ApplyQmax<Flags::FLAGS, T>(ScaleType<T>, ScaleType<T>,             \
                                                     const std::vector<T>&)
// NOLINTEND(bugprone-macro-parentheses)

INSTANTIATE(float16);
INSTANTIATE(bfloat16);
INSTANTIATE(float);
INSTANTIATE(double);

}  // namespace fakequant::testing
