// Operations on bits. TensorRT has them for bool only, so on integers they are exact, wrapping arithmetic.
#include <algorithm>
#include <bit>
#include <utility>

#include "convert/composed.h"
#include "convert/families.h"

namespace trtcore::convert {
namespace {

int bit_count(DType dtype) { return static_cast<int>(item_size(dtype)) * 8; }

Tensor floor_quotient(const Tensor& x, std::int64_t divisor) { return elementwise("FLOOR_DIV", x, like(x, divisor)); }

// The mask as a power of two, if it is one constant of the form 0...01...1.
std::optional<std::int64_t> low_bits(const Tensor& mask) {
  const auto weights = mask.builder->weights(mask);
  if (!weights || weights->count() != 1) return std::nullopt;
  const std::uint64_t modulus = static_cast<std::uint64_t>(weights->at(0).integer()) + 1;
  if (!std::has_single_bit(modulus) || std::countr_zero(modulus) + 1 >= bit_count(mask.dtype)) return std::nullopt;
  return static_cast<std::int64_t>(modulus);
}

// a & b over the lowest `bits`, looked up one hexadecimal digit at a time.
Tensor common_bits(Tensor a, Tensor b, int bits) {
  if (const auto modulus = low_bits(b)) return a - floor_quotient(a, *modulus) * *modulus;
  Ints pairs;
  for (int pair = 0; pair < 256; ++pair) pairs.push_back((pair / 16) & (pair % 16));
  const Tensor table = a.builder->constant(Weights::of(a.dtype, pairs), {256});
  const auto take_digit = [](Tensor& x) {
    const Tensor whole = std::exchange(x, floor_quotient(x, 16));
    return whole - x * 16;
  };
  Tensor result = like(a, 0);
  for (int bit = 0; bit < bits; bit += 4) {
    const Tensor row = take_digit(a) * 16;
    result = result + gather(table, row + take_digit(b), 0) * (std::int64_t{1} << bit);
  }
  return result;
}

Converter combine(const std::string& operation) {
  return [=](Op& op) {
    const Tensor a = op.operand("self", op.dtype());
    const Tensor b = op.operand("other", op.dtype());
    if (a.dtype == DType::Bool) return elementwise(operation, a, b);
    const Tensor both = common_bits(a, b, bit_count(op.dtype()));
    return operation == "AND" ? both : a + b - both * (operation == "OR" ? 1 : 2);
  };
}

Tensor invert(Op& op) {
  const Tensor x = op.tensor("self");
  return x.dtype == DType::Bool ? !x : like(x, -1) - x;
}

// As in PyTorch, a count that is negative or too large shifts every bit out.
Converter shift(bool left) {
  return [=](Op& op) {
    const Tensor x = op.operand("self", op.dtype());
    const Tensor count = op.operand("other", op.dtype());
    require(is_integer(x.dtype), "only integers can be shifted");
    // The sign bit can be a factor, but not a divisor.
    const int limit = bit_count(x.dtype) - (left ? 0 : 1);
    Ints powers;
    for (int bit = 0; bit < limit; ++bit) powers.push_back(std::int64_t{1} << bit);
    const Tensor within = (count > -1) & (count < limit);
    const Tensor table = op.builder().constant(Weights::of(x.dtype, powers), {limit});
    const Tensor power = gather(table, select(within, count, like(count, 0)), 0);
    if (left) return select(within, x * power, like(x, 0));
    return select(within, elementwise("FLOOR_DIV", x, power), -cast(x < 0, x.dtype));
  };
}

// The same bytes as another integer type, least significant first.
Tensor reinterpret(Op& op) {
  op.ignore({"dtype"});
  const DType from = op.dtype_of("self");
  if (from == op.dtype()) return op.tensor("self");
  require(!is_float(from) && is_integer(op.dtype()), "TensorRT cannot reinterpret ", from, " as ", op.dtype());
  const Tensor x = cast(op.tensor("self"), DType::Int64);
  const auto [narrow, wide] = std::minmax({bit_count(from), bit_count(op.dtype())});
  if (narrow == wide) return op.tensor("self");
  Ints weights;
  for (int bit = 0; bit < wide; bit += narrow) weights.push_back(std::int64_t{1} << bit);
  const Tensor scales = op.builder().constant(Weights::of(DType::Int64, weights), {wide / narrow});
  const auto digit = [&, base = weights[1]](const Tensor& y) { return y - floor_quotient(y, base) * base; };
  if (bit_count(from) == wide) {
    return reshape(digit(elementwise("FLOOR_DIV", reshape(x, {volume(x.shape), 1}), scales)), op.shape());
  }
  const Tensor digits = digit(reshape(x, {volume(op.shape()), wide / narrow}));
  return reshape(reduce("SUM", digits * scales, {1}, false), op.shape());
}

}  // namespace

void add_bitwise(Registry& registry) {
  registry.add({"bitwise_and.Tensor", "bitwise_and.Scalar", "bitwise_and.Scalar_Tensor"}, combine("AND"));
  registry.add({"bitwise_or.Tensor", "bitwise_or.Scalar", "bitwise_or.Scalar_Tensor"}, combine("OR"));
  registry.add({"bitwise_xor.Tensor", "bitwise_xor.Scalar", "bitwise_xor.Scalar_Tensor"}, combine("XOR"));
  registry.add({"view.dtype"}, reinterpret);
  registry.add({"bitwise_not"}, invert);
  registry.add({"bitwise_left_shift.Tensor", "bitwise_left_shift.Tensor_Scalar", "bitwise_left_shift.Scalar_Tensor",
                "__lshift__.Tensor", "__lshift__.Scalar"},
               shift(true));
  registry.add({"bitwise_right_shift.Tensor", "bitwise_right_shift.Tensor_Scalar", "bitwise_right_shift.Scalar_Tensor",
                "__rshift__.Tensor", "__rshift__.Scalar"},
               shift(false));
}

}  // namespace trtcore::convert
