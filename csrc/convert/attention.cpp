#include <cmath>

#include "convert/composed.h"
#include "convert/families.h"
#include "graph/precision.h"

namespace trtcore::convert {
namespace {

// True where the key is not after the query.
Tensor causal_mask(const Tensor& query, const Tensor& key) {
  net::Builder& builder = *query.builder;
  return !(unsqueeze(iota(builder, query.size(-2)), 1) < iota(builder, key.size(-2)));
}

// Repeats each head of keys or values for its group of query heads.
Tensor share_heads(const Tensor& x, const Size& heads) {
  const int axis = x.rank() - 3;
  if (x.size(axis) == heads) return x;
  const Tensor single = unsqueeze(x, axis + 1);
  Shape groups = single.shape;
  groups[axis + 1] = heads.value() / x.size(axis).value();
  Shape shape = x.shape;
  shape[axis] = heads;
  return reshape(expand(single, groups), shape);
}

// For other head sizes TensorRT has no fused kernel, and would hold the scores in the half type.
bool has_kernel(const Size& head) { return head.known() && head.value() > 8 && head.value() <= 256; }

bool fits_layer(const Tensor& query, const Tensor& key, const Tensor& value, bool grouped) {
  if (query.dtype == DType::Float16 && !has_kernel(query.size(-1))) return false;
  // The layer would get the faulty kernel for single rows.
  if (query.rank() >= 2 && query.size(-2) == 1) return false;
  return query.builder->has_layer("attention") && is_half(query.dtype) && query.rank() == 4 && key.rank() == 4 &&
         key.shape == value.shape && !key.empty() && query.size(0) == key.size(0) && query.size(1).known() &&
         key.size(1).known() && (grouped || query.size(1) == key.size(1));
}

Tensor written_out(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask) {
  // Scores of half types can overflow, and PyTorch's kernels hold them in float32.
  Tensor scores = matmul(widened(query), widened(key), true);
  if (mask.present()) {
    scores =
        mask.dtype == DType::Bool ? select(mask, scores, like(scores, -kInfinity)) : scores + cast(mask, scores.dtype);
  }
  return matmul(softmax(scores, scores.rank() - 1), widened(value));
}

// Brings a float32 mask to the type of the query. Softmax ignores what a whole row shares, so that is taken off. What
// the type still cannot hold masks as before, and leaves room for the score that it is added to.
void narrow_mask(Tensor& mask, Tensor& query) {
  // Added to a number this large, a score of ordinary size is lost in float32, and every key counts alike.
  constexpr double kDrownsScores = -0x1p28;
  mask = with_rank(mask, 1);
  const Tensor top = reduce(mask.empty() ? "SUM" : "MAX", mask, {mask.rank() - 1}, true);
  const Tensor shifted = select(equal(mask, -kInfinity), mask, mask - top);
  const Tensor floor = like(mask, query.dtype == DType::Float16 ? -0x1p15 : -0x1p126);
  mask = cast(select((shifted < floor) & !equal(mask, -kInfinity), floor, shifted), query.dtype);
  query = select(top < kDrownsScores, like(query, 0), query);
}

Tensor scaled_dot_product(Op& op) {
  require(op.real("dropout_p") == 0, "its dropout is random");
  Tensor query = op.tensor("query");
  Tensor key = op.tensor("key");
  Tensor value = op.tensor("value");
  Tensor mask = op.tensor("attn_mask");
  if (op.flag(std::string(graph::kNarrowMask))) narrow_mask(mask, query);
  const bool grouped = op.flag("enable_gqa");
  const bool fused = fits_layer(query, key, value, grouped) && !(mask.present() && mask.dtype == DType::Float32);
  bool causal = op.flag("is_causal");
  if (causal && (mask.present() || !fused)) {
    const Tensor allowed = causal_mask(query, key);
    const Tensor blocked = mask.present() ? like(mask, mask.dtype == DType::Bool ? 0 : -kInfinity) : Tensor{};
    mask = mask.present() ? select(allowed, mask, blocked) : allowed;
    causal = false;
  }

  const double scale = op.has("scale") ? op.real("scale") : 1 / std::sqrt(query.size(-1).value());
  const bool exact = rounded_to(query.dtype, scale).real() == scale;
  query = exact ? query * scale : cast(widened(query) * scale, query.dtype);

  // The form in which float16 is summed in float32 has no groups of heads.
  if (grouped && (!fused || query.dtype == DType::Float16)) {
    key = share_heads(key, query.size(-3));
    value = share_heads(value, query.size(-3));
  }
  Tensor result;
  if (fused) {
    const Tensor rows = mask.present() ? with_rank(mask, 4) : mask;
    const Tensor square =
        mask.present() ? expand(rows, {rows.size(0), rows.size(1), query.size(2), key.size(2)}) : mask;
    result = attention(query, key, value, square, causal);
  } else {
    result = written_out(query, key, value, mask);
  }
  if (!op.has("attn_mask")) return result;

  // PyTorch gives zeros for a query that may see no key.
  const Tensor visible = with_rank(mask.dtype == DType::Bool ? mask : !equal(mask, -kInfinity), 1);
  return select(any_along(visible, {visible.rank() - 1}, true), result, like(result, 0));
}

}  // namespace

void add_attention(Registry& registry) { registry.add({"scaled_dot_product_attention"}, scaled_dot_product); }

}  // namespace trtcore::convert
