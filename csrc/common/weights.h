#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <vector>

#include "common/dtype.h"

namespace trtcore {

// A number that keeps all 64 bits if it is an integer.
class Scalar {
 public:
  template <std::integral T>
  Scalar(T value)  // NOLINT(google-explicit-constructor)
      : real_(static_cast<double>(value)), integer_(static_cast<std::int64_t>(value)) {}
  Scalar(double value);  // NOLINT(google-explicit-constructor)

  double real() const { return real_; }
  // The value rounded toward zero, and held within the range of int64.
  std::int64_t integer() const { return integer_; }

 private:
  double real_;
  std::int64_t integer_;
};

// The immutable elements of a constant, in row-major order. Copies share them.
class Weights {
 public:
  // Borrows `data`, whose owner lives as long as any copy.
  Weights(DType dtype, std::int64_t count, std::shared_ptr<const void> data)
      : dtype_(dtype), count_(count), data_(std::move(data)) {}

  // Stores the values, rounded to `dtype`.
  template <class Number>
  static Weights of(DType dtype, const std::vector<Number>& values) {
    const auto bytes = std::make_shared<std::vector<std::byte>>(values.size() * item_size(dtype));
    for (std::size_t i = 0; i < values.size(); ++i) store(dtype, values[i], &(*bytes)[i * item_size(dtype)]);
    return {dtype, static_cast<std::int64_t>(values.size()), {bytes, bytes->data()}};
  }

  // Takes over the values, as float32.
  static Weights owning(std::vector<float> values);
  // The elements of each part in turn. There is at least one, and all have one type.
  static Weights joined(const std::vector<Weights>& parts);

  DType dtype() const { return dtype_; }
  std::int64_t count() const { return count_; }
  const void* data() const { return data_.get(); }
  std::size_t bytes() const { return count_ * item_size(dtype_); }
  Scalar at(std::int64_t index) const;
  // All elements, rounded to float.
  std::vector<float> floats() const;
  // Whether no element is infinite or NaN.
  bool is_finite() const;
  // The same values, rounded to another type.
  Weights to(DType dtype) const;

 private:
  static void store(DType dtype, Scalar value, std::byte* place);

  DType dtype_;
  std::int64_t count_;
  std::shared_ptr<const void> data_;
};

// The value that a tensor of `dtype` would hold.
Scalar rounded_to(DType dtype, Scalar value);

}  // namespace trtcore
