// Launches the product of kernels/tiles.h.
#pragma once

#include "ops/kernel_support.h"

namespace trtcore::ops {

// The matrices are dense and aligned. `elements` and `weights` have the type `stored`, and a row of `terms` for each
// row and each column of the result. The residual has the result's type and shape.
struct ProductOperands {
  void* elements = nullptr;
  void* weights = nullptr;
  void* residual = nullptr;
  const float* steps = nullptr;
  const float* scales = nullptr;
  const float* bias = nullptr;
  int rows = 0;
  int columns = 0;
  int terms = 0;
  DType stored = DType::Float16;
  DType dtype = DType::Float16;
  kernels::Activation activation = kernels::Activation::None;
};

Tensor product_in_tiles(const ProductOperands& given, runtime::Device device);

}  // namespace trtcore::ops
