// Compiled once for each instruction set, with FAKEQUANT_BACKEND as its namespace. Keep containers
// and other inline library code out: the linker would share it with older processors.

#include "funcs/cpu/learn_panel.h"
#include "funcs/cpu/map_panel.h"
#include "funcs/cpu/reduce_panel.h"
#include "funcs/cpu/solve_panel.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename T>
PanelKernels<T> Kernels() {
  return {ReducePanel<T>, SolvePanel<ScaleType<T>>, MapPanel<T>, LearnPanel<T>};
}

template PanelKernels<float16> Kernels();
template PanelKernels<bfloat16> Kernels();
template PanelKernels<float> Kernels();
template PanelKernels<double> Kernels();

}  // namespace fakequant::FAKEQUANT_BACKEND
