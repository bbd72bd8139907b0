#include "convert/segments.h"

#include <tuple>

#include "convert/composed.h"
#include "convert/indexing.h"
#include "convert/sorting.h"

namespace trtcore::convert {
namespace {

// Up to this many pairs of a place and an update, comparing them all is cheaper than sorting.
constexpr double kMostPairs = 1 << 22;

std::string layer_operation(const std::string& reduction) {
  if (reduction == "sum" || reduction == "mean" || reduction == "add") return "SUM";
  if (reduction == "prod" || reduction == "multiply") return "PROD";
  require(reduction == "amax" || reduction == "amin", "the reduction '", reduction, "' is not supported");
  return reduction == "amax" ? "MAX" : "MIN";
}

// Gathers the updates of each place, which is an axis of `length`.
class Segments {
 public:
  Segments(const Tensor& places, const Size& length, const Size& width) : places_(places), length_(length) {
    double pairs = 1;
    for (const Size& size : {places.size(0), places.size(1), length, width}) {
      pairs *= static_cast<double>(places.builder->bounds(size).high);
    }
    if (pairs > kMostPairs) std::tie(places_, order_) = sort_rows(places);
  }

  // A place without updates gets the operation's neutral value.
  Tensor combine(const std::string& operation, const Tensor& updates) const {
    return order_.present() ? by_scan(operation, updates) : by_pairs(operation, updates);
  }

 private:
  Tensor by_pairs(const std::string& operation, const Tensor& updates) const {
    const Tensor targets = along_axis(iota(*places_.builder, length_), 1, 4);
    const Tensor hit = equal(unsqueeze(unsqueeze(places_, 1), 3), targets);
    const Tensor terms = select(hit, unsqueeze(updates, 1), neutral(operation, updates));
    const bool picks = operation == "MAX" || operation == "MIN";
    return picks ? extreme_along(operation, terms, {2}, false) : reduce(operation, terms, {2}, false);
  }

  // In sorted order a scan leaves each place's result in its last update, and only that one is written.
  Tensor by_scan(const std::string& operation, const Tensor& updates) const {
    net::Builder& builder = *places_.builder;
    const Tensor places = unsqueeze(places_, 2);
    const auto same_place = [&](std::int64_t distance) {
      return equal(places, delayed(places, 1, distance, like(places, -1)));
    };
    const Tensor nothing = neutral(operation, updates);
    Tensor running = gather_elements(updates, expand(unsqueeze(order_, 2), updates.shape), 1);
    for (std::int64_t distance = 1; distance < builder.bounds(places.size(1)).high; distance *= 2) {
      const Tensor earlier = delayed(running, 1, distance, nothing);
      running = select(same_place(distance), combined(operation, earlier, running), running);
    }
    const Tensor spare = builder.size(length_);
    const Tensor targets = select(same_place(-1) | (places < 0) | (places > spare), spare, places);
    const Tensor blank = expand(nothing, {updates.size(0), length_ + 1, updates.size(2)});
    return narrow(scatter_elements(blank, expand(targets, updates.shape), running, 1), 1, 0, length_);
  }

  Tensor places_;
  Tensor order_;
  Size length_;
};

}  // namespace

Tensor scatter_reduce(const std::string& reduction, const Tensor& x, const Tensor& places, const Tensor& updates,
                      bool include_self) {
  const std::string operation = layer_operation(reduction);
  Tensor own = widened(numeric(x));
  if (updates.empty()) return own;
  const Segments segments(cast(places, DType::Int64), x.size(1), x.size(2));
  Tensor result = segments.combine(operation, cast(updates, own.dtype));
  if (include_self) result = combined(operation, own, result);
  if (include_self && reduction != "mean") return result;

  const Tensor ones = full(*x.builder, {places.size(0), places.size(1), 1}, DType::Int32, 1);
  const Tensor counts = segments.combine("SUM", ones);
  if (reduction == "mean") {
    const Tensor divisor = include_self ? counts + 1 : elementwise("MAX", counts, like(counts, 1));
    result = elementwise(is_float(own.dtype) ? "DIV" : "FLOOR_DIV", result, cast(divisor, own.dtype));
  }
  return select(counts > 0, result, own);
}

}  // namespace trtcore::convert
