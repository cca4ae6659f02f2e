#include "ops/paddle/identity_gradient.h"

#include <cstddef>
#include <memory>

#include "core/text.h"

// Paddle exports these, but its wheel lacks their headers. Nothing here depends on a class's size
// or on its virtual functions.
// NOLINTBEGIN(readability-identifier-naming)
namespace egr {

class AutogradMeta;

class GradNodeBase {
 public:
  void SetGradInMeta(const paddle::Tensor& output, size_t slot);
  void SetGradOutMeta(const paddle::Tensor& input, size_t slot);
};

class RunCustomOpNode : public GradNodeBase {
 public:
  std::shared_ptr<GradNodeBase> Copy() const;
};

class EagerUtils {
 public:
  static AutogradMeta* autograd_meta(paddle::Tensor* tensor);
  static std::shared_ptr<GradNodeBase> grad_node(const paddle::Tensor& tensor);
  static void SetHistory(AutogradMeta* meta, const std::shared_ptr<GradNodeBase>& node);
  static void SetOutRankWithSlot(AutogradMeta* meta, size_t slot);
};

}  // namespace egr
// NOLINTEND(readability-identifier-naming)

namespace fakequant::plugin {

void RecordIdentityGradient(const paddle::Tensor& model, const paddle::Tensor& x,
                            paddle::Tensor& out) {
  using egr::EagerUtils;
  const auto original =
      std::static_pointer_cast<egr::RunCustomOpNode>(EagerUtils::grad_node(model));
  if (!original) internal::Fail("the model of a gradient must have one");
  const std::shared_ptr<egr::GradNodeBase> node = original->Copy();
  node->SetGradOutMeta(x, 0);
  egr::AutogradMeta* const meta = EagerUtils::autograd_meta(&out);
  EagerUtils::SetOutRankWithSlot(meta, 0);
  EagerUtils::SetHistory(meta, node);
  node->SetGradInMeta(out, 0);
}

}  // namespace fakequant::plugin
