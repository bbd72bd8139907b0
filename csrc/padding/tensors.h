// The layers that tell true elements from padding, and that hide or move the padding.
#pragma once

#include "network/layers.h"
#include "padding/layout.h"

namespace trtcore::padding {

using net::Axes;
using net::Tensor;

// A tensor of the padded network. Its shape is that of the bucket, and its padding may hold anything.
struct Padded : Tensor {
  Layout layout;
};

class Padder {
 public:
  // `sizes` is the input that holds the true value of each of `symbols`.
  Padder(const Domain& domain, Tensor sizes, std::vector<std::string> symbols)
      : domain_(domain), sizes_(std::move(sizes)), symbols_(std::move(symbols)) {}

  const Domain& domain() const { return domain_; }
  net::Builder& builder() const { return *sizes_.builder; }

  bool has_padding(const Factors& factors) const { return !domain_.is_fixed(volume(factors)); }
  // Those of the axes that have padding.
  Axes padded_axes(const Padded& x, const Axes& axes) const;

  // The value of a size in the call, as int64 of rank 0. `net::Builder::size` gives its value in the bucket.
  Tensor true_size(const Size& size);
  // True where an element is not padding along any of these axes, one of which must have some. It broadcasts to x.
  Tensor is_true(const Padded& x, const Axes& axes);
  // With `fill`, of rank 0, in the padding along these axes.
  Padded masked(const Padded& x, const Axes& axes, const Tensor& fill);
  // With zeros in the padding along these axes.
  Padded zeroed(const Padded& x, const Axes& axes);

  // Where the true elements with these indices lie in an axis. An index past the true end stays out of range.
  Tensor places(const Tensor& indices, const Factors& factors);
  // Replaces an axis by the true elements with these indices, which are a vector that is laid out as `factors`.
  Padded picked(const Padded& x, int axis, const Tensor& indices, const Factors& factors);
  // The same true elements, with the axis laid out as `factors`.
  Padded rearranged(const Padded& x, int axis, const Factors& factors);
  // The same true elements, with no gaps along these axes.
  Padded compacted(Padded x, const Axes& axes);
  Padded compacted(const Padded& x) { return compacted(x, net::axis_range(0, x.rank())); }

 private:
  Tensor true_atom(const Size::Atom& atom);
  Tensor is_true(const Factors& factors);

  const Domain& domain_;
  Tensor sizes_;
  std::vector<std::string> symbols_;
  // What was made already, by its size or its factors.
  std::map<std::string, Tensor> true_sizes_;
  std::map<std::string, Tensor> masks_;
};

// A vector as a tensor of this rank, which broadcasts along every other axis.
Tensor along(const Tensor& vector, int axis, int rank);

}  // namespace trtcore::padding
