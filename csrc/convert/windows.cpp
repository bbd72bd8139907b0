#include "convert/windows.h"

namespace trtcore::convert {

Tensor column(net::Builder& builder, const Size& count) { return unsqueeze(iota(builder, count), 1); }

Windows windows_from(const Tensor& starts, const Tensor& ends, const Size& length, std::int64_t step) {
  const Tensor places = starts + iota(*starts.builder, length) * step;
  return {places, (places > -1) & (places < ends)};
}

Tensor clamp_places(const Tensor& places, const Size& length) {
  return elementwise("MIN", elementwise("MAX", places, like(places, 0)), places.builder->size(length - 1));
}

Tensor per_window(const Tensor& table, const Tensor& x, int axis) {
  Shape shape = table.shape;
  shape.resize(shape.size() + x.rank() - axis - 1, 1);
  return reshape(table, shape);
}

Tensor unfold(const Tensor& x, int axis, const Windows& windows, Scalar fill) {
  const Tensor elements = gather(x, clamp_places(windows.places, x.size(axis)), axis);
  return select(per_window(windows.inside, x, axis), elements, like(x, fill));
}

}  // namespace trtcore::convert
