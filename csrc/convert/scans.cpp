// Running results along an axis. TensorRT has only the running sum; the others take one step for each doubling
// of the axis's length.
#include "convert/composed.h"
#include "convert/families.h"

namespace trtcore::convert {
namespace {

Ints distances(const Tensor& x, int axis) {
  Ints result;
  for (std::int64_t step = 1; step < x.builder->bounds(x.size(axis)).high; step *= 2) result.push_back(step);
  return result;
}

Tensor accumulated(Op& op) {
  op.ignore({"dtype"});
  return with_rank(widened(numeric(op.operand("self", op.dtype()))), 1);
}

Tensor cumsum(Op& op) {
  const Tensor x = accumulated(op);
  return reshape(cumulative_sum(x, op.axis("dim", x.rank())), op.shape());
}

Tensor cumprod(Op& op) {
  Tensor x = accumulated(op);
  const int axis = op.axis("dim", x.rank());
  for (const std::int64_t distance : distances(x, axis)) x = x * delayed(x, axis, distance, like(x, 1));
  return reshape(x, op.shape());
}

Tensor logcumsumexp(Op& op) {
  Tensor x = accumulated(op);
  const int axis = op.axis("dim", x.rank());
  for (const std::int64_t distance : distances(x, axis)) {
    const Tensor earlier = delayed(x, axis, distance, like(x, -kInfinity));
    // Equal infinities have no difference.
    const Tensor gap = select(equal(x, earlier), like(x, 0), unary("ABS", x - earlier));
    x = elementwise("MAX", x, earlier) + log1p(unary("EXP", -gap));
  }
  return reshape(x, op.shape());
}

// Of equal values, and of NaNs, the latest counts.
Converter running_extreme(const std::string& operation) {
  return [=](Op& op) -> Results {
    Tensor x = with_rank(numeric(op.tensor("self")), 1);
    const int axis = op.axis("dim", x.rank());
    Tensor places = expand(along_axis(iota(op.builder(), x.size(axis)), axis, x.rank()), x.shape);
    for (const std::int64_t distance : distances(x, axis)) {
      const Tensor earlier = delayed(x, axis, distance, neutral(operation, x));
      const Tensor stays = (operation == "MAX" ? x > earlier : x < earlier) | equal(x, earlier) | is_nan(x);
      places = select(stays, places, delayed(places, axis, distance, like(places, 0)));
      x = select(stays, x, earlier);
    }
    return {reshape(x, op.shape()), reshape(places, op.shape())};
  };
}

}  // namespace

void add_scans(Registry& registry) {
  registry.add({"cumsum"}, cumsum);
  registry.add({"cumprod"}, cumprod);
  registry.add({"logcumsumexp"}, logcumsumexp);
  registry.add({"cummax"}, running_extreme("MAX"));
  registry.add({"cummin"}, running_extreme("MIN"));
}

}  // namespace trtcore::convert
