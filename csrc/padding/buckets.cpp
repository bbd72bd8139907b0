#include "padding/buckets.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "network/workarounds.h"
#include "padding/cost.h"

namespace trtcore::padding {
namespace {

// Each bucket takes about as long to build and to warm up as an engine of a fixed shape. So a network gets as many as
// make up this number of layers, within these bounds.
constexpr std::size_t kLayersOfAllBuckets = 8000;
constexpr std::size_t kBucketsOfLargeNetwork = 4;
constexpr std::size_t kBucketsOfSmallNetwork = 8;
// A further bucket, or the general profile, must save this share of the average call's time.
constexpr double kLeastGain = 0.02;
// The general profile launches each kernel from the host, which multiplies the floor, and its kernels are slower.
constexpr double kGeneralFloor = 15;
constexpr double kGeneralWork = 1.5;
// So a bucket is worth taking unless it has over twice the call's work, and also over twice this many floors of it.
constexpr std::int64_t kSlack = 2;
constexpr std::int64_t kFreeFloors = 4;
// A bucket keeps memory for its inputs and outputs, even if no call is ever that large.
constexpr double kMostBytes = 1 << 28;
constexpr std::int64_t kMostWork = 1LL << 60;
constexpr int kSamples = 256;
// How far to look for a value that meets the guards.
constexpr std::int64_t kLongestSearch = 256;

bool holds(const SymbolValues& bucket, const SymbolValues& call) {
  return std::ranges::equal(bucket, call, [](const auto& a, const auto& b) { return a.second >= b.second; });
}

// The next number with at most three leading binary digits: 8, 10, 12, 14, 16, 20 and so on.
std::int64_t rounded_up(std::int64_t value) {
  const auto step = static_cast<std::int64_t>(std::max<std::uint64_t>(std::bit_floor<std::uint64_t>(value) / 4, 1));
  return (value + step - 1) / step * step;
}

// One layer for each pair of shapes that float16 products have.
std::vector<const net::Layer*> half_products(const net::Network& network) {
  std::set<int> widened;
  std::map<std::string, const net::Layer*> distinct;
  for (const net::Layer& layer : network.layers) {
    const auto type = [&](std::size_t input) { return network.tensors[layer.inputs[input]]; };
    if (layer.kind == "cast" && type(0).dtype == DType::Float16) widened.insert(layer.outputs.front());
    if (layer.kind != "matmul" || !widened.contains(layer.inputs.front())) continue;
    const bool transposed = std::get<bool>(layer.attributes.at("transpose_b"));
    // One that is always thin is a true float32 product.
    if (net::workaround::is_thin(type(0).shape, type(1).shape, transposed)) continue;
    distinct.emplace(text(type(0).shape, type(1).shape, transposed), &layer);
  }
  std::vector<const net::Layer*> products;
  products.reserve(distinct.size());
  for (const auto& [shapes, layer] : distinct) products.push_back(layer);
  return products;
}

// The changing numbers of rows of the layers that sum over a padded axis, as attention does.
Shape masked_rows(const net::Network& network, const Domain& domain) {
  Shape rows;
  for (const net::Layer& layer : network.layers) {
    if (layer.kind != "matmul" && layer.kind != "attention") continue;
    const Shape& first = network.tensors[layer.inputs[0]].shape;
    const Size& summed = layer.kind == "matmul" ? first.back() : network.tensors[layer.inputs[1]].shape[2];
    const Size& count = first.end()[-2];
    if (!domain.is_fixed(summed) && !domain.is_fixed(count)) rows.push_back(count);
  }
  return rows;
}

struct Point {
  SymbolValues values;
  double work;
  // What the runtime compares.
  std::int64_t price;
};

class Chooser {
 public:
  Chooser(const net::Network& network, const Domain& domain)
      : network_(network),
        domain_(domain),
        cost_(cost_of(network)),
        // The small second term keeps the lighter of two light buckets ahead.
        price_(max(cost_.work, cost_.floor * kFreeFloors) + floor_div(cost_.work, 64)),
        half_products_(half_products(network)),
        masked_rows_(masked_rows(network, domain)) {}

  Buckets choose(const std::vector<SymbolValues>& optima) {
    require(cost_.work.bounds(domain_.ranges()).high < kMostWork, "its largest sizes are too large to estimate");
    draw();
    for (const SymbolValues& optimum : optima) keep(bucket_for(optimum));
    const std::vector<Point> optimal = chosen_;
    const bool covers = cover();
    if (!covers) {
      chosen_ = optimal;
      add_best();
    }
    Buckets buckets{{}, price_, covers ? 0 : kSlack};
    for (const Point& bucket : chosen_) buckets.sizes.push_back(bucket.values);
    return buckets;
  }

 private:
  Point point(const SymbolValues& values) const {
    return {values, static_cast<double>(cost_.work.evaluate(values)), price_.evaluate(values)};
  }
  double floor() const { return static_cast<double>(cost_.floor); }

  // The nearest value at or above this one that the symbol may have.
  std::int64_t allowed(const std::string& name, std::int64_t value) const {
    const std::int64_t high = domain_.ranges().at(name).high;
    const std::int64_t last = std::min(high, value + kLongestSearch);
    while (value < last && !domain_.admits({{name, value}})) ++value;
    return std::min(value, high);
  }

  // Nothing is known of the calls, so half are drawn evenly from the range, and half evenly from its logarithm.
  void draw() {
    // The same model must get the same buckets.
    std::mt19937 generator;  // NOLINT(bugprone-random-generator-seed)
    std::set<SymbolValues> corners;
    for (int sample = 0; sample < kSamples; ++sample) {
      SymbolValues call;
      SymbolValues corner;
      for (const auto& [name, range] : domain_.ranges()) {
        const double share = static_cast<double>(generator()) / 0x1p32;
        const double low = static_cast<double>(std::max<std::int64_t>(range.low, 1));
        const double end = static_cast<double>(range.high + 1);
        const double value = sample % 2 == 0 ? std::lerp(low, end, share) : low * std::pow(end / low, share);
        call[name] = allowed(name, static_cast<std::int64_t>(value));
        corner[name] = allowed(name, rounded_up(call[name]));
      }
      if (domain_.admits(call)) calls_.push_back(point(call));
      corners.insert(corner);
    }
    for (const SymbolValues& corner : corners) {
      if (is_affordable(corner)) candidates_.push_back(point(corner));
    }
  }

  // The network has workarounds for a single query and for a thin product only where the sizes are fixed. In a profile
  // of one shape, TensorRT would meet them without.
  bool is_sound(const SymbolValues& values) const {
    if (std::ranges::any_of(masked_rows_, [&](const Size& rows) { return rows.evaluate(values) == 1; })) return false;
    return std::ranges::none_of(half_products_, [&](const net::Layer* layer) {
      const auto shape = [&](int input) {
        return to_shape(evaluate(network_.tensors[layer->inputs[input]].shape, values));
      };
      return net::workaround::is_thin(shape(0), shape(1), std::get<bool>(layer->attributes.at("transpose_b")));
    });
  }

  bool is_affordable(const SymbolValues& values) const {
    return domain_.admits(values) && static_cast<double>(cost_.bytes.evaluate(values)) <= kMostBytes &&
           is_sound(values);
  }

  // The optimum itself if it can be a bucket, or else the cheapest that holds it.
  Point bucket_for(const SymbolValues& optimum) const {
    if (is_sound(optimum)) return point(optimum);
    const Point* best = nullptr;
    for (const Point& each : candidates_) {
      if (holds(each.values, optimum) && (best == nullptr || each.work < best->work)) best = &each;
    }
    if (best == nullptr) throw Unsupported("a matrix multiplication is too thin for a profile of one shape");
    return *best;
  }

  bool has(const SymbolValues& values) const {
    return std::ranges::find(chosen_, values, &Point::values) != chosen_.end();
  }

  void keep(const Point& bucket) {
    if (!has(bucket.values)) chosen_.push_back(bucket);
  }

  // As the runtime decides it.
  static bool takes(const Point& bucket, const Point& call) {
    return bucket.price <= call.price * kSlack && holds(bucket.values, call.values);
  }

  // Plain times would neglect the small calls, and ratios to their own times the large ones. This lies between.
  double weighed(double time, const Point& call) const { return time / std::sqrt(floor() + call.work); }

  // The weighed time of each call in this bucket, or else in the general profile.
  std::vector<double> times(const Point* bucket) const {
    std::vector<double> result;
    result.reserve(calls_.size());
    for (const Point& call : calls_) {
      const double general = std::max(floor() * kGeneralFloor, floor() + (call.work * kGeneralWork));
      const double time = bucket != nullptr && takes(*bucket, call) ? floor() + bucket->work : general;
      result.push_back(weighed(time, call));
    }
    return result;
  }

  static double total(const std::vector<double>& a, const std::vector<double>& b) {
    const auto lesser = [](double x, double y) { return std::min(x, y); };
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus<>(), lesser);
  }

  std::vector<double> times_without(std::size_t left_out) const {
    std::vector<double> best = times(nullptr);
    for (std::size_t at = 0; at < chosen_.size(); ++at) {
      if (at == left_out) continue;
      std::ranges::transform(best, times(&chosen_[at]), best.begin(), std::ranges::min);
    }
    return best;
  }

  // Chooses buckets for every call, and says whether they do well enough without the general profile.
  bool cover() {
    SymbolValues largest;
    for (const auto& [name, range] : domain_.ranges()) largest[name] = range.high;
    if (!has(largest) && !is_affordable(largest)) return false;
    keep(point(largest));
    add_best();
    return !needs_general_profile();
  }

  // It takes as long to build and warm up as a bucket, so it must earn its place. Some bucket holds each call.
  bool needs_general_profile() const {
    double without = 0;
    for (const Point& call : calls_) {
      double least = HUGE_VAL;
      for (const Point& bucket : chosen_) {
        if (holds(bucket.values, call.values)) least = std::min(least, bucket.work);
      }
      without += weighed(floor() + least, call);
    }
    const std::vector<double> with = times_without(chosen_.size());
    return total(with, with) < without * (1 - kLeastGain);
  }

  // Adds the best candidate while that pays, and after each chooses the added ones again in the light of the others.
  void add_best() {
    std::vector<std::vector<double>> offers;
    offers.reserve(candidates_.size());
    for (const Point& each : candidates_) offers.push_back(times(&each));
    const auto best_for = [&](const std::vector<double>& now) {
      std::vector<double> totals;
      totals.reserve(offers.size());
      for (const auto& offer : offers) totals.push_back(total(now, offer));
      return std::ranges::min_element(totals) - totals.begin();
    };
    const std::size_t first_added = chosen_.size();
    const std::size_t affordable = kLayersOfAllBuckets / std::max<std::size_t>(network_.layers.size(), 1);
    while (!offers.empty() && chosen_.size() < std::clamp(affordable, kBucketsOfLargeNetwork, kBucketsOfSmallNetwork)) {
      const std::vector<double> now = times_without(chosen_.size());
      const auto best = best_for(now);
      if (total(now, offers[best]) >= total(now, now) * (1 - kLeastGain)) return;
      chosen_.push_back(candidates_[best]);
      for (std::size_t at = first_added; at < chosen_.size(); ++at) {
        chosen_[at] = candidates_[best_for(times_without(at))];
      }
    }
  }

  const net::Network& network_;
  const Domain& domain_;
  Cost cost_;
  Size price_;
  std::vector<const net::Layer*> half_products_;
  Shape masked_rows_;
  std::vector<Point> calls_;
  std::vector<Point> candidates_;
  std::vector<Point> chosen_;
};

}  // namespace

Buckets choose_buckets(const net::Network& network, const std::vector<SymbolValues>& optima, const Domain& domain) {
  return Chooser(network, domain).choose(optima);
}

}  // namespace trtcore::padding
