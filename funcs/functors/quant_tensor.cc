// The parts of fakequant/paddle_functors.h that take no context.

#include "core/float_environment.h"
#include "fakequant/paddle_functors.h"
#include "funcs/plan/plan.h"

namespace fakequant {

template <typename T>
void CheckLevelOptions(const LevelOptions& options, bool stores_levels) {
  const internal::DefaultFloatEnvironment environment;
  internal::Planner<ScaleType<T>>::Levels({{}, internal::kPrecision<T>}, std::nullopt,
                                          {options, std::nullopt, !stores_levels});
}

template <typename T>
QuantTensorFunctor<T>::QuantTensorFunctor(ScaleType<T> range, const LevelOptions& options)
    : range_(range), options_(options) {
  (*this)(T{});  // Refuses a bad range or option now.
}

template <typename T>
T QuantTensorFunctor<T>::operator()(T x) const {
  ClipAndFakeQuantFunctor<CPUContext, T>()(CPUContext(), {&x, {}}, {&range_, {}}, options_,
                                           {&x, {}});
  return x;
}

template void CheckLevelOptions<float16>(const LevelOptions&, bool);
template void CheckLevelOptions<bfloat16>(const LevelOptions&, bool);
template void CheckLevelOptions<float>(const LevelOptions&, bool);
template void CheckLevelOptions<double>(const LevelOptions&, bool);
template class QuantTensorFunctor<float16>;
template class QuantTensorFunctor<bfloat16>;
template class QuantTensorFunctor<float>;
template class QuantTensorFunctor<double>;

}  // namespace fakequant
