// Mathematical functions of one operand.
#include <cmath>
#include <numbers>

#include "convert/composed.h"
#include "convert/families.h"

namespace trtcore::convert {
namespace {

Converter direct(const std::string& operation) {
  return [=](Op& op) { return unary(operation, numeric(op.operand("self", op.dtype()))); };
}

// Several layers, in float32 for the half types.
Converter composed(Tensor (*function)(const Tensor&)) {
  return [=](Op& op) { return function(op.operand("self", math_dtype(op.dtype()))); };
}

// Leaves integers as they are.
Converter rounding(Tensor (*function)(const Tensor&)) {
  return [=](Op& op) { return is_float(op.dtype()) ? function(op.tensor("self")) : op.tensor("self"); };
}

Tensor round_to_decimals(Op& op) {
  const Tensor x = widened(op.tensor("self"));
  const double decimals = op.real("decimals");
  const double scale = std::pow(10, std::abs(decimals));
  return decimals < 0 ? unary("ROUND", x / scale) * scale : unary("ROUND", x * scale) / scale;
}

// 1 - erf(x) has no correct digits in the tail, where Laplace's continued fraction converges fast.
Tensor erfc(const Tensor& x) {
  Tensor fraction = x;
  for (int term = 24; term > 0; --term) fraction = x + like(x, term / 2.0) / fraction;
  return select(x > 1.5, unary("EXP", -(x * x)) / fraction * std::numbers::inv_sqrtpi, like(x, 1) - unary("ERF", x));
}

// TensorRT's SIGN keeps a NaN, where PyTorch gives 0.
Tensor sign(Op& op) {
  const Tensor x = numeric(op.tensor("self"));
  return cast(x > 0, x.dtype) - cast(x < 0, x.dtype);
}

}  // namespace

void add_functions(Registry& registry) {
  for (const auto& [name, operation] : std::map<std::string, std::string>{{"abs", "ABS"},
                                                                          {"acos", "ACOS"},
                                                                          {"acosh", "ACOSH"},
                                                                          {"asin", "ASIN"},
                                                                          {"asinh", "ASINH"},
                                                                          {"atan", "ATAN"},
                                                                          {"atanh", "ATANH"},
                                                                          {"cos", "COS"},
                                                                          {"cosh", "COSH"},
                                                                          {"erf", "ERF"},
                                                                          {"exp", "EXP"},
                                                                          {"log", "LOG"},
                                                                          {"neg", "NEG"},
                                                                          {"reciprocal", "RECIP"},
                                                                          {"sin", "SIN"},
                                                                          {"sinh", "SINH"},
                                                                          {"sqrt", "SQRT"},
                                                                          {"tan", "TAN"}}) {
    registry.add({name}, direct(operation));
  }
  using In = const Tensor&;
  registry.add({"rsqrt"}, composed([](In x) { return unary("RECIP", unary("SQRT", x)); }));
  registry.add({"log2"}, composed([](In x) { return unary("LOG", x) / std::numbers::ln2; }));
  registry.add({"log10"}, composed([](In x) { return unary("LOG", x) / std::numbers::ln10; }));
  registry.add({"exp2"}, composed([](In x) { return elementwise("POW", like(x, 2), x); }));
  registry.add({"log1p"}, composed(log1p));
  registry.add({"expm1"}, composed(expm1));
  registry.add({"erfc"}, composed(erfc));
  registry.add({"floor"}, rounding([](In x) { return unary("FLOOR", x); }));
  registry.add({"ceil"}, rounding([](In x) { return unary("CEIL", x); }));
  registry.add({"round"}, rounding([](In x) { return unary("ROUND", x); }));
  registry.add({"trunc"}, rounding(truncate));
  registry.add({"round.decimals"}, round_to_decimals);
  registry.add({"sign"}, sign);
}

}  // namespace trtcore::convert
