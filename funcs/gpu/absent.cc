// Stands in for a GPU platform that this build leaves out, so that callers need no #ifdef.
// FAKEQUANT_PLATFORM is CUDA or HIP.

#include "core/text.h"
#include "fakequant/context.h"
#include "fakequant/detail/lane.h"
#include "funcs/calibration/histogram.h"
#include "funcs/observer/observer_ops.h"
#include "funcs/plan/job.h"
#include "funcs/plan/sum_order.h"

namespace fakequant::FAKEQUANT_BACKEND {

using Context = GPUContext<FAKEQUANT_PLATFORM>;

[[noreturn]] inline void Refuse() {
  const bool cuda = std::is_same_v<Context, CUDAContext>;
  const char* const name = cuda ? "CUDA" : "HIP";
  Fail<DeviceError>("this build of fakequant has no ", name, " backend. Put ",
                    cuda ? "nvcc" : "hipcc", " on PATH and, in fakequant's source folder, run: ",
                    "pip install --force-reinstall --no-deps . -C cmake.define.FAKEQUANT_", name,
                    "=ON");
}

template <typename T>
void Reduce(const Context& /*context*/, const T* /*x*/, const Tiling& /*tiling*/,
            Statistic /*statistic*/, Key<ScaleType<T>>* /*high*/, Key<ScaleType<T>>* /*low*/) {
  Refuse();
}

template <typename T>
void Map(const Context& /*context*/, const Job<ScaleType<T>>& /*job*/) {
  Refuse();
}

template <typename T>
void MapRecalled(const Context& /*context*/, const Job<ScaleType<T>>& /*job*/,
                 const Tracker& /*tracker*/) {
  Refuse();
}

template <typename T>
void Learn(const Context& /*context*/, const LearnedJob<ScaleType<T>>& /*learned*/) {
  Refuse();
}

template <typename T>
void Count(const Context& /*context*/, const CountJob<ScaleType<T>>& /*job*/) {
  Refuse();
}

template <typename T>
void Select(const Context& /*context*/, const T* /*x*/, const Tiling& /*tiling*/,
            double /*percentile*/, ScaleType<T>* /*out*/) {
  Refuse();
}

template <typename Op>
void ForEach(const Context& /*context*/, int64_t /*count*/, const Op& /*op*/) {
  Refuse();
}

}  // namespace fakequant::FAKEQUANT_BACKEND

#include "funcs/calibration/percentile_body.h"
#include "funcs/functors/instantiate.h"

namespace fakequant {

template <>
FAKEQUANT_API GPUStatus QueryGPU<FAKEQUANT_PLATFORM>() {
  return {};
}

FAKEQUANT_INSTANTIATE(GPUContext<FAKEQUANT_PLATFORM>);
FAKEQUANT_INSTANTIATE_PERCENTILE(GPUContext<FAKEQUANT_PLATFORM>);

}  // namespace fakequant
