#include "convert/composed.h"
#include "convert/families.h"
#include "kernels/elements.h"

namespace trtcore::convert {
namespace {

Converter direct(const std::string& function) {
  return [=](Op& op) { return activation(function, op.operand("self", op.dtype())); };
}

Tensor relu(Op& op) {
  const Tensor x = op.tensor("self");
  return is_float(x.dtype) ? activation("RELU", x) : extreme("MAX", x, like(x, 0));
}

// A GPU has an instruction for tanh, and erf nearly doubles the time of the product before it.
Tensor fitted_gelu(const Tensor& x) {
  const Tensor factor = kernels::gelu_factor(elementwise("MIN", x * x, like(x, kernels::kLargestSquareOfGelu)));
  return x * (activation("TANH", x * factor) * 0.5 + 0.5);
}

Tensor gelu(Op& op) {
  const Tensor x = op.tensor("self");
  if (op.string("approximate") == "tanh") return activation("GELU_TANH", x);
  return is_half(x.dtype) ? fitted_gelu(widened(x)) : activation("GELU_ERF", x);
}

Tensor silu(Op& op) {
  const Tensor x = op.tensor("self");
  return x * activation("SIGMOID", x);
}

Tensor ramp(const Tensor& x) { return activation("HARD_SIGMOID", x, 1.0 / 6, 0.5); }

Tensor hardsigmoid(Op& op) {
  const Tensor x = op.tensor("self");
  return select(is_nan(x), x, ramp(x));
}

Tensor hardswish(Op& op) {
  const Tensor x = op.tensor("self");
  return x * ramp(x);
}

Tensor prelu(Op& op) {
  const Tensor x = op.tensor("self");
  return select(x > 0, x, x * op.operand("weight", x.dtype));
}

Tensor elu(Op& op) {
  const Tensor x = widened(op.tensor("self"));
  return select(x > 0, x, expm1(x * op.real("input_scale")) * op.real("alpha")) * op.real("scale");
}

Tensor softplus(Op& op) {
  const Tensor x = widened(op.tensor("self"));
  const double beta = op.real("beta");
  return select(x * beta > op.real("threshold"), x, log1p(unary("EXP", x * beta)) / beta);
}

Tensor soft_max(Op& op) {
  op.ignore({"half_to_float"});
  const Tensor x = op.operand("self", op.dtype());
  return softmax(x, op.axis("dim", x.rank()));
}

Tensor log_soft_max(Op& op) {
  op.ignore({"half_to_float"});
  const Tensor x = widened(op.tensor("self"));
  const int axis = op.axis("dim", x.rank());
  const Axes axes = x.rank() == 0 ? Axes{} : Axes{axis};
  const Tensor shifted = x - reduce("MAX", x, axes, true);
  return shifted - unary("LOG", reduce("SUM", unary("EXP", shifted), axes, true));
}

}  // namespace

void add_activations(Registry& registry) {
  registry.add({"relu"}, relu);
  registry.add({"sigmoid"}, direct("SIGMOID"));
  registry.add({"tanh"}, direct("TANH"));
  registry.add({"leaky_relu"},
               [](Op& op) { return activation("LEAKY_RELU", op.tensor("self"), op.real("negative_slope")); });
  registry.add({"gelu"}, gelu);
  registry.add({"silu"}, silu);
  registry.add({"hardsigmoid"}, hardsigmoid);
  registry.add({"hardswish"}, hardswish);
  registry.add({"_prelu_kernel"}, prelu);
  registry.add({"elu"}, elu);
  registry.add({"softplus"}, softplus);
  registry.add({"_softmax"}, soft_max);
  registry.add({"_log_softmax"}, log_soft_max);
}

}  // namespace trtcore::convert
