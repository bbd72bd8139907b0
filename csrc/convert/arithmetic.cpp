// The arithmetic of two operands.
#include <cmath>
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

// Any float32 is a whole multiple of 2 to this power.
constexpr int kLeastExponent = -149;

Tensor power_of_two(const Tensor& exponent) {
  constexpr int kReach = 75;
  std::vector<float> powers;
  for (int each = -kReach; each <= kReach; ++each) powers.push_back(std::ldexp(1.0F, each));
  return gather(exponent.builder->constant(Weights::owning(powers), {std::ssize(powers)}), exponent + kReach, 0);
}

// x * 2^exponent, in two steps since that power may not be a float32.
Tensor times_power_of_two(const Tensor& x, const Tensor& exponent) {
  const Tensor half = exponent / 2;
  return x * power_of_two(half) * power_of_two(exponent - half);
}

// An exponent that makes x, which is positive, a whole number below 2^26. The logarithm may be off by one.
Tensor unit_exponent(const Tensor& x) {
  const Tensor leading = cast(unary("FLOOR", unary("LOG", x) * std::numbers::log2e), DType::Int32);
  return elementwise("MAX", elementwise("MIN", leading, like(leading, 128)), like(leading, kLeastExponent + 24)) - 24;
}

// The remainder with the sign of a. It is exact for floats too, whatever the quotient: with both as whole numbers times
// powers of two, it is that of m * 2^gap by n, which squaring finds within 64 bits.
Tensor fmod(const Tensor& a, const Tensor& b) {
  if (!is_float(a.dtype)) return a - a / b * b;
  const Tensor dividend = unary("ABS", a);
  const Tensor divisor = unary("ABS", b);
  const auto whole = [](const Tensor& x) { return cast(x, DType::Int64); };
  const Tensor unit = unit_exponent(divisor);
  const Tensor larger_unit = elementwise("MAX", unit_exponent(dividend), unit);
  const Tensor m = whole(times_power_of_two(dividend, -larger_unit));
  const Tensor n = elementwise("MAX", whole(times_power_of_two(divisor, -unit)), like(m, 1));
  const Tensor gap = larger_unit - unit;
  const Tensor eighth = gap / 8;
  Tensor power = fmod(whole(power_of_two(eighth)), n);
  for (int squaring = 0; squaring < 3; ++squaring) power = fmod(power * power, n);
  const Tensor units = fmod(m * whole(power_of_two(gap - eighth * 8)) * power, n);
  const Tensor rest = times_power_of_two(cast(units, a.dtype), unit);
  const Tensor defined = select((dividend < kInfinity) & (divisor > 0), select(a < 0, -rest, rest), like(a, kNaN));
  return select(dividend < divisor, a, defined);
}

// Whether flooring and truncating the quotient differ, given the remainder of the latter.
Tensor floors_lower(const Tensor& rest, const Tensor& b) { return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)); }

Tensor floor_divide(const Tensor& a, const Tensor& b) {
  if (!is_float(a.dtype)) return elementwise("FLOOR_DIV", a, b);
  const Tensor rest = fmod(a, b);
  const Tensor quotient = (a - rest) / b - cast(floors_lower(rest, b), a.dtype);
  // As in PyTorch, it goes to the nearest whole number, and down from a half.
  const Tensor below = unary("FLOOR", quotient);
  return select(equal(b, 0), a / b, below + cast(quotient - below > 0.5, a.dtype));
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

Converter dividing(Tensor (*function)(const Tensor&, const Tensor&)) {
  return [=](Op& op) {
    const Tensor divisor = op.operand("other", op.dtype());
    const bool is_size = !op.is_tensor("other") && !op.number("other") && !is_float(divisor.dtype);
    if (!is_size || op.builder().bounds(op.size("other")).low <= 0) op.checks().require_divisor(divisor);
    return function(widened(op.operand("self", op.dtype())), widened(divisor));
  };
}

Results divide(Op& op) {
  if (!op.has("rounding_mode")) return binary("DIV")(op);
  if (op.string("rounding_mode") == "floor") return dividing(floor_divide)(op);
  return is_float(op.dtype()) ? truncate(binary("DIV")(op).front()) : dividing(net::operator/)(op);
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
  registry.add({"floor_divide", "floor_divide.Scalar"}, dividing(floor_divide));
  registry.add({"remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor"}, dividing(remainder));
  registry.add({"fmod.Tensor", "fmod.Scalar"}, dividing(fmod));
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
