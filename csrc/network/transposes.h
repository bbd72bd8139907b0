// Layers that do not care about the order of rows work on a tensor as it was before its transposition. Transpositions
// then meet and cancel, and none comes between a product and the layers that TensorRT can fuse into it.
#pragma once

#include <optional>

#include "network/layers.h"

namespace trtcore::net {

// Stands for permute(source, order).
struct Permuted {
  Tensor source;
  Axes order;
};

std::optional<Permuted> as_permuted(const Tensor& x);
// The same, if the last axis has stayed in its place.
std::optional<Permuted> as_permuted_rows(const Tensor& x);
// The same, if these rows are what a matrix product gave. Between convolutions, TensorRT does better by itself.
std::optional<Permuted> as_permuted_product(const Tensor& x);
// permute(x, order), if that makes an image of pixels that x normalises. TensorRT has one kernel for a norm along an
// image's channels, and needs two slow ones if a transposition follows the norm.
std::optional<Tensor> normalized_as_image(const Tensor& x, const Axes& order);
// The order that undoes this one.
Axes inverse(const Axes& order);

}  // namespace trtcore::net
