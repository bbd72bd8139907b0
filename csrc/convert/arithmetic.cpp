// The arithmetic of two operands.
#include <numbers>

#include "convert/composed.h"
#include "convert/families.h"

namespace trtcore::convert {
namespace {

// The type to compute one operation in. One rounding in a half type gives what PyTorch gets through float32,
// and keeps TensorRT's fusions, but PyTorch does not first round a number or a wider scalar tensor.
DType working_dtype(Op& op) {
  const DType dtype = op.dtype();
  if (!is_half(dtype)) return dtype == DType::Bool ? DType::Int32 : dtype;
  for (const char* name : {"self", "other"}) {
    const auto number = op.number(name);
    const bool exact = number ? rounded_to(dtype, *number).real() == number->real()
                              : op.is_tensor(name) && op.dtype_of(name) != DType::Float32;
    if (!exact) return DType::Float32;
  }
  return dtype;
}

Converter binary(const std::string& operation) {
  return [=](Op& op) {
    const DType dtype = working_dtype(op);
    return elementwise(operation, op.operand("self", dtype), op.operand("other", dtype));
  };
}

// first + alpha * second, or first - alpha * second.
Converter scaled(const std::string& operation, const std::string& first, const std::string& second) {
  return [=](Op& op) {
    const auto alpha = op.number("alpha");
    if (alpha && alpha->real() == 1) {
      const DType dtype = working_dtype(op);
      return elementwise(operation, op.operand(first, dtype), op.operand(second, dtype));
    }
    const DType dtype = math_dtype(working_dtype(op));
    return elementwise(operation, op.operand(first, dtype), op.operand(second, dtype) * op.operand("alpha", dtype));
  };
}

// a - quotient * b, with the product split so that little of it is lost to rounding.
Tensor residue(const Tensor& a, const Tensor& b, const Tensor& quotient) {
  const auto leading = [](const Tensor& x) { return cast(cast(x, DType::BFloat16), DType::Float32); };
  const Tensor b_high = leading(b);
  const Tensor quotient_high = leading(quotient);
  const Tensor quotient_low = quotient - quotient_high;
  const Tensor b_low = b - b_high;
  return a - quotient_high * b_high - quotient_low * b_high - quotient_high * b_low - quotient_low * b_low;
}

// The remainder with the sign of a.
Tensor fmod(const Tensor& a, const Tensor& b) {
  if (!is_float(a.dtype)) return a - a / b * b;
  const Tensor dividend = unary("ABS", a);
  const Tensor divisor = unary("ABS", b);
  // The rounded quotient can be off, by many units if it is large; the second pass removes that.
  Tensor rest = dividend;
  for (int pass = 0; pass < 2; ++pass) rest = residue(rest, divisor, unary("ROUND", rest / divisor));
  rest = select(rest < 0, rest + divisor, rest);
  return select(dividend < divisor, a, select(a < 0, -rest, rest));
}

// Whether flooring and truncating the quotient differ, given the remainder of the latter.
Tensor floors_lower(const Tensor& rest, const Tensor& b) { return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)); }

Tensor floor_divide(const Tensor& a, const Tensor& b) {
  if (!is_float(a.dtype)) return elementwise("FLOOR_DIV", a, b);
  const Tensor rest = fmod(a, b);
  const Tensor quotient = unary("ROUND", (a - rest) / b) - cast(floors_lower(rest, b), a.dtype);
  return select(equal(b, 0), a / b, quotient);
}

Tensor remainder(const Tensor& a, const Tensor& b) {
  if (!is_float(a.dtype)) return a - floor_divide(a, b) * b;
  const Tensor rest = fmod(a, b);
  return select(floors_lower(rest, b), rest + b, rest);
}

Converter composed(Tensor (*function)(const Tensor&, const Tensor&)) {
  return [=](Op& op) {
    return function(widened(op.operand("self", op.dtype())), widened(op.operand("other", op.dtype())));
  };
}

Results divide(Op& op) {
  if (op.has("rounding_mode") && op.string("rounding_mode") == "floor") return composed(floor_divide)(op);
  const Tensor quotient = binary("DIV")(op).front();
  return op.has("rounding_mode") && is_float(op.dtype()) ? truncate(quotient) : quotient;
}

Tensor repeated_product(const Tensor& base, std::int64_t exponent) {
  if (exponent <= 1) return exponent == 1 ? base : like(base, 1);
  const Tensor square = repeated_product(base * base, exponent / 2);
  return exponent % 2 == 1 ? square * base : square;
}

// Exact, by squaring once for each bit of the exponent.
Tensor integer_power(const Tensor& base, const Tensor& exponent) {
  const Tensor two = like(base, 2);
  const auto odd = [&](const Tensor& x) { return !equal(x / two * two, x); };
  // Modulo 2^n, powers of an odd base repeat within 2^n, so every bit counts.
  const int bits = static_cast<int>(item_size(base.dtype)) * 8 - 1;
  Tensor result = like(base, 1);
  Tensor factor = base;
  Tensor rest = exponent;
  for (int bit = 0; bit < bits; ++bit) {
    result = select(odd(rest), result * factor, result);
    factor = factor * factor;
    rest = rest / two;
  }
  const Tensor unit = select(odd(exponent), base, like(base, 1));
  return select(exponent < 0, select(equal(unary("ABS", base), 1), unit, like(base, 0)), result);
}

Tensor power(Op& op) {
  const Tensor base = numeric(op.operand("self", math_dtype(op.dtype())));
  const bool floats = is_float(base.dtype);
  if (const auto exponent = op.number("exponent")) {
    const double value = exponent->real();
    if (!floats && value >= 0) return repeated_product(base, exponent->integer());
    if (value == 0 || value == 1 || value == 2 || value == 3) return repeated_product(base, exponent->integer());
    if (floats && value == 0.5) return unary("SQRT", base);
    if (floats && value == -0.5) return unary("RECIP", unary("SQRT", base));
  }
  const Tensor exponent = op.operand("exponent", base.dtype);
  return floats ? elementwise("POW", base, exponent) : integer_power(base, exponent);
}

Tensor sign_bit(const Tensor& x) { return (x < 0) | (equal(x, 0) & (unary("RECIP", x) < 0)); }

Tensor copysign(const Tensor& a, const Tensor& b) { return select(sign_bit(b), -unary("ABS", a), unary("ABS", a)); }

Tensor atan2(const Tensor& y, const Tensor& x) {
  const Tensor rise = unary("ABS", y);
  const Tensor run = unary("ABS", x);
  // 0 / 0 and infinity / infinity have angles too.
  const Tensor slope = select(equal(rise, run), cast(rise > 0, x.dtype), rise / run);
  const Tensor angle = unary("ATAN", slope);
  return copysign(select(sign_bit(x), -angle + std::numbers::pi, angle), y);
}

// Scaled, so that the squares neither overflow nor vanish.
Tensor hypot(const Tensor& a, const Tensor& b) {
  const Tensor large = extreme("MAX", unary("ABS", a), unary("ABS", b));
  const Tensor ratio = elementwise("MIN", unary("ABS", a), unary("ABS", b)) / large;
  const Tensor length = select(equal(large, 0), large, large * unary("SQRT", ratio * ratio + 1));
  return select(unary("ISINF", a) | unary("ISINF", b), like(a, kInfinity), length);
}

Converter choose(const std::string& operation) {
  return [=](Op& op) { return extreme(operation, op.operand("self", op.dtype()), op.operand("other", op.dtype())); };
}

Converter clamp(const std::string& low, const std::string& high) {
  return [=](Op& op) {
    const Tensor x = op.operand("self", op.dtype());
    Tensor result = x;
    if (const auto floor = op.number(low); floor && floor->real() == 0 && is_float(x.dtype)) {
      result = activation("RELU", x);
    } else if (op.has(low)) {
      result = extreme("MAX", result, op.operand(low, x.dtype));
    }
    return op.has(high) ? extreme("MIN", result, op.operand(high, x.dtype)) : result;
  };
}

}  // namespace

void add_arithmetic(Registry& registry) {
  registry.add({"add.Tensor", "add.Scalar"}, scaled("SUM", "self", "other"));
  registry.add({"sub.Tensor", "sub.Scalar"}, scaled("SUB", "self", "other"));
  registry.add({"rsub.Tensor", "rsub.Scalar"}, scaled("SUB", "other", "self"));
  registry.add({"mul.Tensor", "mul.Scalar"}, binary("PROD"));
  registry.add({"div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode"}, divide);
  registry.add({"floor_divide", "floor_divide.Scalar"}, composed(floor_divide));
  registry.add({"remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor"}, composed(remainder));
  registry.add({"fmod.Tensor", "fmod.Scalar"}, composed(fmod));
  registry.add({"pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar"}, power);
  registry.add({"atan2"}, composed(atan2));
  registry.add({"copysign.Tensor", "copysign.Scalar"}, composed(copysign));
  registry.add({"signbit"}, [](Op& op) {
    const Tensor x = widened(numeric(op.tensor("self")));
    return is_float(x.dtype) ? sign_bit(x) : x < 0;
  });
  registry.add({"hypot"}, composed(hypot));
  registry.add({"minimum"}, choose("MIN"));
  registry.add({"maximum"}, choose("MAX"));
  registry.add({"clamp", "clamp.Tensor"}, clamp("min", "max"));
  registry.add({"hardtanh"}, clamp("min_val", "max_val"));
}

}  // namespace trtcore::convert
