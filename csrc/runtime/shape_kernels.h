// The check on kernels that TensorRT-RTX compiles for one shape of a range. Nothing ran them when the engine was
// verified, and 1.6.1 has compiled wrong ones.
#pragma once

#include "common/weights.h"
#include "runtime/call.h"

namespace trtcore::runtime {

// Whether two results of one engine differ by no more than the order of its sums could explain.
bool agree(const Weights& a, const Weights& b);

// Takes a context with kernels for the call's shapes, which has just been enqueued on the stream. Gives it back if the
// profile's general kernels agree with it, and else a context with those. It blocks, and leaves their results.
std::unique_ptr<DriverContext> confirmed(std::unique_ptr<DriverContext> specialized, Driver& engine,
                                         std::size_t profile, const Call& bound, void* scratch, Stream stream);

}  // namespace trtcore::runtime
