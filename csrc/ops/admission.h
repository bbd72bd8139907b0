// What a call's tensors must satisfy beyond their shapes and types.
#pragma once

#include <string>
#include <vector>

#include "ops/tensors.h"

namespace trtcore::ops {

// Throws InputError if converting the input would do more than round it: drop a fraction or an imaginary part, wrap,
// or overflow. Where the types leave that open it reads the values, and so waits for their device.
void require_convertible(const Tensor& input, DType dtype, const std::string& name);
// Throws InputError unless each input that the program writes can be written, and shares no memory with another.
void require_writable(const runtime::Signature& signature, const std::vector<Tensor>& inputs);

}  // namespace trtcore::ops
