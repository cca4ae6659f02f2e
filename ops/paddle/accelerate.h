#pragma once

namespace fakequant::plugin {

// Puts our kernels in place of Paddle's float32 CPU ones, or puts Paddle's back. Throws, having
// changed nothing, if one is missing or has other arguments. No other thread may be running Paddle.
void Accelerate(bool enabled);

}  // namespace fakequant::plugin
