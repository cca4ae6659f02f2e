#pragma once

// Paddle's wheel exports its predictor but has no header for it. This declares as much as the
// program in docs/cpp.md calls.

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

namespace paddle {

class AnalysisConfig {
 public:
  AnalysisConfig(const std::string& program, const std::string& parameters);
  ~AnalysisConfig();
  void EnableNewIR(bool enable);
  void EnableNewExecutor(bool enable);

 private:
  // More than its real members take.
  alignas(std::max_align_t) std::byte members_[1 << 16];
};

}  // namespace paddle

namespace paddle_infer {

using Config = paddle::AnalysisConfig;

struct Tensor {
  void Reshape(const std::vector<int>& shape);
  template <typename T>
  void CopyFromCpu(const T* values);
  template <typename T>
  void CopyToCpu(T* values) const;
};

struct Predictor {
  std::vector<std::string> GetInputNames();
  std::vector<std::string> GetOutputNames();
  std::unique_ptr<Tensor> GetInputHandle(const std::string& name);
  std::unique_ptr<Tensor> GetOutputHandle(const std::string& name);
  bool Run();
};

std::shared_ptr<Predictor> CreatePredictor(const Config& config);

}  // namespace paddle_infer
