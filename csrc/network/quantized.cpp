#include "network/quantized.h"

#include "network/rules.h"

namespace trtcore::net {

Tensor dequantized_constant(const Weights& elements, const Ints& shape, const Tensor& scale, int axis) {
  require_dtype("dequantize", scale, is_float(scale.dtype));
  const bool is_int4 = elements.dtype() == DType::UInt8;
  require(is_int4 || elements.dtype() == DType::Int8 || elements.dtype() == DType::Float8E4M3,
          "TensorRT does not dequantize ", elements.dtype());
  require(scale.shape.empty() || scale.shape == Shape{shape.at(axis)} || (is_int4 && scale.rank() == 2),
          "scales of shape ", scale.shape, " do not fit ", to_shape(shape));
  const std::string stored(is_int4 ? "int4" : name(elements.dtype()));
  return scale.builder->add_holding(elements, "dequantized_constant", {scale},
                                    {{"shape", shape}, {"axis", axis}, {"stored", stored}},
                                    {scale.dtype, to_shape(shape)});
}

Tensor round_to(const Tensor& x, Stored stored, DType dtype) {
  require_dtype("quantize", x, is_float(x.dtype));
  return x.builder->add(stored == Stored::Float8 ? "round_to_float8" : "round_to_int8", {x, like(x, 1)}, {},
                        {dtype, x.shape});
}

}  // namespace trtcore::net
