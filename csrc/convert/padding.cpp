#include "convert/composed.h"
#include "convert/families.h"

namespace trtcore::convert {
namespace {

// `amounts` holds pairs, from the last axis backward. A negative amount crops.
Tensor pad(const Tensor& x, const Shape& amounts, const std::string& mode, const Tensor& fill = {}) {
  Shape start(x.rank(), 0);
  Shape size = x.shape;
  bool grows = false;
  for (std::size_t pair = 0; pair < amounts.size() / 2; ++pair) {
    const std::size_t axis = x.shape.size() - 1 - pair;
    const Size& before = amounts[2 * pair];
    const Size& after = amounts[2 * pair + 1];
    start.at(axis) = -before;
    size.at(axis) = size[axis] + before + after;
    grows = grows || x.builder->bounds(before).high > 0 || x.builder->bounds(after).high > 0;
  }
  const Shape stride(x.rank(), 1);
  return grows ? slice(x, start, size, stride, mode, fill) : slice(x, start, size, stride);
}

Tensor pad_constant(Op& op, const Shape& amounts) {
  const Tensor x = op.tensor("self");
  return pad(x, amounts, "FILL", op.has("value") ? op.operand("value", op.dtype()) : like(x, 0));
}

// Unlike the other modes, this one repeats only what cropping has left.
Tensor pad_circular(const Tensor& x, const Shape& amounts) {
  Shape crops;
  Shape extensions;
  for (const Size& amount : amounts) {
    crops.push_back(x.builder->bounds(amount).low >= 0 ? 0 : min(amount, 0));
    extensions.push_back(amount - crops.back());
  }
  return pad(pad(x, crops, "STRICT_BOUNDS"), extensions, "WRAP");
}

Tensor pad_in_any_mode(Op& op) {
  const std::string mode = op.string("mode");
  const Shape amounts = op.sizes("pad");
  if (mode == "constant") return pad_constant(op, amounts);
  op.ignore({"value"});  // PyTorch allows only 0 here
  const Tensor x = op.tensor("self");
  return mode == "circular" ? pad_circular(x, amounts) : pad(x, amounts, mode == "reflect" ? "REFLECT" : "CLAMP");
}

}  // namespace

void add_padding(Registry& registry) {
  registry.add({"pad"}, pad_in_any_mode);
  registry.add({"constant_pad_nd"}, [](Op& op) { return pad_constant(op, op.sizes("pad")); });
  registry.add({"_pad_circular"}, [](Op& op) { return pad_circular(op.tensor("self"), op.sizes("pad")); });
  registry.add({"reflection_pad1d", "reflection_pad2d", "reflection_pad3d"},
               [](Op& op) { return pad(op.tensor("self"), op.sizes("padding"), "REFLECT"); });
  registry.add({"replication_pad1d", "replication_pad2d", "replication_pad3d"},
               [](Op& op) { return pad(op.tensor("self"), op.sizes("padding"), "CLAMP"); });
}

}  // namespace trtcore::convert
