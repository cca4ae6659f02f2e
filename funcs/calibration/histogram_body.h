#pragma once

// The body of HistogramFunctor, for any backend: see funcs/functors/run.h.

#include "funcs/calibration/histogram.h"
#include "funcs/functors/run.h"

namespace fakequant {

template <typename Context, typename T>
void HistogramFunctor<Context, T>::operator()(const Context& context, const TensorView<const T>& x,
                                              const Calibration& calibration,
                                              const TensorView<int64_t>& histograms) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  using W = ScaleType<T>;
  const DefaultFloatEnvironment environment;
  CheckShape("histograms", histograms.shape, calibration.HistogramShape(x.shape));
  const Tiling tiling = TileChannels(x.shape, ChannelAxis(calibration.scheme));
  CheckData("x", x);
  CheckData("histograms", histograms);
  if (tiling.size == 0) return;

  const Binning binning = ChooseBinning(calibration, tiling.groups);
  const ScratchArray<Key<W>> keys(context, 2 * tiling.groups);
  Key<W>* const high = keys.data();
  Key<W>* const low = high + tiling.groups;
  Reduce<T>(context, x.data, tiling, Statistic{binning.signs != Signs::kIgnored, false}, high, low);
  const CountJob<W> job = {x.data, tiling, binning, high, low, histograms.data};
  if (binning.bins == 0) return ForEach(context, tiling.groups, WidenChannel<W>{job});
  Count<T>(context, job);
}

}  // namespace fakequant
