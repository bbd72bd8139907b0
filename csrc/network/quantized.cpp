#include "network/rules.h"

namespace trtcore::net {

Tensor dequantized_constant(const Weights& elements, const Ints& shape, const Tensor& scale, int axis) {
  require_dtype("dequantize", scale, is_float(scale.dtype));
  require(elements.dtype() == DType::Int8 || elements.dtype() == DType::Float8E4M3, "TensorRT does not dequantize ",
          elements.dtype());
  require(scale.shape == Shape{shape.at(axis)}, "scales of shape ", scale.shape, " do not fit ", to_shape(shape));
  const Attributes attributes{{"shape", shape}, {"axis", axis}, {"stored", std::string(name(elements.dtype()))}};
  return scale.builder->add_holding(elements, "dequantized_constant", {scale}, attributes,
                                    {scale.dtype, to_shape(shape)});
}

Tensor round_to_float8(const Tensor& x, double scale) {
  require_dtype("quantize", x, is_float(x.dtype));
  return x.builder->add("round_to_float8", {x, like(x, scale)}, {}, {x.dtype, x.shape});
}

}  // namespace trtcore::net
