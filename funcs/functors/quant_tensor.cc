// The parts of fakequant/paddle_functors.h and quant_tensor.h that take no context.

#include "core/float_environment.h"
#include "fakequant/paddle_functors.h"
#include "funcs/math/scales.h"
#include "funcs/plan/plan.h"

namespace fakequant {

template <typename T>
void CheckLevelOptions(const LevelOptions& options, bool stores_levels) {
  const internal::DefaultFloatEnvironment environment;
  internal::Planner<ScaleType<T>>::Levels({{}, internal::kPrecision<T>}, std::nullopt,
                                          {options, std::nullopt, !stores_levels});
}

template <typename T, typename W>
internal::LevelPlan<W> internal::PlanLevel(W range, const LevelOptions& options) {
  const DefaultFloatEnvironment environment;
  const Job<W> job = Planner<W>::Levels({{}, kPrecision<T>}, TensorView<const W>(&range, {}),
                                        {options, std::nullopt, /*dequantize=*/false});
  Planner<W>::CheckValues(job);
  const W to_level = host::PaddleStep(range, job.scales).to_level;
  const bool even = job.element.branches.rounder == Rounder::kSignedInteger;
  return {job.element.grid, to_level, even, range * to_level};
}

template void CheckLevelOptions<float16>(const LevelOptions&, bool);
template void CheckLevelOptions<bfloat16>(const LevelOptions&, bool);
template void CheckLevelOptions<float>(const LevelOptions&, bool);
template void CheckLevelOptions<double>(const LevelOptions&, bool);
template internal::LevelPlan<float> internal::PlanLevel<float16>(float, const LevelOptions&);
template internal::LevelPlan<float> internal::PlanLevel<bfloat16>(float, const LevelOptions&);
template internal::LevelPlan<float> internal::PlanLevel<float>(float, const LevelOptions&);
template internal::LevelPlan<double> internal::PlanLevel<double>(double, const LevelOptions&);

}  // namespace fakequant
