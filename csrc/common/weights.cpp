#include "common/weights.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "common/errors.h"

namespace trtcore {
namespace {

constexpr std::uint16_t kHalfSign = 0x8000;
constexpr std::uint16_t kHalfInfinity = 0x7c00;
constexpr std::uint16_t kHalfNaN = 0x7e00;

// Drops the lowest bits, rounding to nearest and ties to even.
std::uint32_t shift_rounded(std::uint32_t bits, int shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1U)) >> shift;
}

// Every case is computed and one is picked, so that loops over it are vectorised.
inline std::uint16_t to_float16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const auto size = static_cast<std::int32_t>(bits & 0x7fffffffU);
  const auto bits_of = [](float number) { return std::bit_cast<std::int32_t>(number); };
  // Adding a half leaves the subnormal's digits, rounded, in the lowest bits.
  const std::uint32_t small = bits_of(std::bit_cast<float>(size) + 0.5F) - bits_of(0.5F);
  const std::uint32_t normal = shift_rounded(size - bits_of(0x1p-15F), 13);
  const std::uint32_t is_small = size < bits_of(0x1p-14F) ? ~0U : 0U;
  const std::uint32_t finite = (small & is_small) | (normal & ~is_small);
  const std::uint32_t number = ((bits >> 16) & kHalfSign) | (size < bits_of(65520.0F) ? finite : kHalfInfinity);
  return size > bits_of(std::numeric_limits<float>::infinity()) ? kHalfNaN : number;
}

float from_float16(std::uint16_t bits) {
  const std::uint32_t rest = bits & 0x7fffU;
  const float size = rest >= kHalfInfinity ? std::bit_cast<float>(0x7f800000U | (rest << 13))
                                           : std::bit_cast<float>(rest << 13) * 0x1p112F;
  return (bits & kHalfSign) != 0 ? -size : size;
}

std::uint16_t to_bfloat16(float value) {
  return std::isnan(value) ? 0x7fc0 : shift_rounded(std::bit_cast<std::uint32_t>(value), 16);
}

// E4M3, for a value within its range.
std::uint8_t to_float8(float value) {
  const std::uint32_t sign = std::signbit(value) ? 0x80 : 0;
  const float size = std::abs(value);
  if (size < 0x1p-6F) return sign | static_cast<std::uint32_t>(std::nearbyint(size * 0x1p9F));
  return sign | shift_rounded(std::bit_cast<std::uint32_t>(size * 0x1p-120F), 20);
}

template <class T>
T read(const void* data, std::int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(data) + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void write(std::byte* place, T value) {
  std::memcpy(place, &value, sizeof(T));
}

// Whether no element has all these bits set.
template <class Bits>
bool none_has_all(const void* data, std::int64_t count, Bits bits) {
  int found = 0;
  for (std::int64_t i = 0; i < count; ++i) found |= static_cast<int>((read<Bits>(data, i) & bits) == bits);
  return found == 0;
}

template <class Round>
void narrow_floats(const void* data, std::int64_t count, std::byte* result, const Round& round) {
  for (std::int64_t i = 0; i < count; ++i) write(result + (i * sizeof(std::uint16_t)), round(read<float>(data, i)));
}

// Asks for huge pages, since faults on small ones would take longer than filling them.
std::shared_ptr<std::vector<std::byte>> with_capacity(std::size_t bytes) {
  constexpr std::size_t kPage = 4096;
  constexpr std::size_t kLarge = std::size_t{1} << 20;
  auto result = std::make_shared<std::vector<std::byte>>();
  result->reserve(bytes);
  void* start = result->data();
  if (bytes >= kLarge && std::align(kPage, 1, start, bytes) != nullptr) madvise(start, bytes, MADV_HUGEPAGE);
  return result;
}

}  // namespace

Scalar::Scalar(double value) : real_(value), integer_(std::numeric_limits<std::int64_t>::min()) {
  if (value >= 0x1p63) {
    integer_ = std::numeric_limits<std::int64_t>::max();
  } else if (value > -0x1p63) {
    integer_ = static_cast<std::int64_t>(value);
  }
}

Scalar Weights::at(std::int64_t index) const {
  switch (dtype_) {
    case DType::Bool:
    case DType::UInt8:
      return read<std::uint8_t>(data(), index);
    case DType::Int8:
      return read<std::int8_t>(data(), index);
    case DType::Int16:
      return read<std::int16_t>(data(), index);
    case DType::Int32:
      return read<std::int32_t>(data(), index);
    case DType::Int64:
      return read<std::int64_t>(data(), index);
    case DType::Float16:
      return from_float16(read<std::uint16_t>(data(), index));
    case DType::BFloat16:
      return std::bit_cast<float>(std::uint32_t{read<std::uint16_t>(data(), index)} << 16);
    case DType::Float32:
      return read<float>(data(), index);
    case DType::Float64:
      return read<double>(data(), index);
    default:
      throw Unsupported("TensorRT has no ", dtype_);
  }
}

void Weights::store(DType dtype, Scalar value, std::byte* place) {
  const auto single = static_cast<float>(value.real());
  switch (dtype) {
    case DType::Bool:
      return write(place, value.real() != 0);
    case DType::UInt8:
    case DType::Int8:
      return write(place, static_cast<std::uint8_t>(value.integer()));
    case DType::Int32:
      return write(place, static_cast<std::int32_t>(value.integer()));
    case DType::Int64:
      return write(place, value.integer());
    case DType::Float16:
      return write(place, to_float16(single));
    case DType::BFloat16:
      return write(place, to_bfloat16(single));
    case DType::Float8E4M3:
      return write(place, to_float8(single));
    case DType::Float32:
      return write(place, single);
    default:
      throw Unsupported("TensorRT has no ", dtype);
  }
}

bool Weights::is_finite() const {
  if (dtype_ == DType::Float32) return none_has_all<std::uint32_t>(data(), count_, 0x7f800000U);
  if (dtype_ == DType::Float16) return none_has_all(data(), count_, kHalfInfinity);
  for (std::int64_t i = 0; i < count_; ++i) {
    if (!std::isfinite(at(i).real())) return false;
  }
  return true;
}

std::vector<float> Weights::floats() const {
  std::vector<float> values(count_);
  if (dtype_ == DType::Float16) {
    for (std::int64_t i = 0; i < count_; ++i) values[i] = from_float16(read<std::uint16_t>(data(), i));
  } else {
    for (std::int64_t i = 0; i < count_; ++i) values[i] = static_cast<float>(at(i).real());
  }
  return values;
}

Weights Weights::owning(std::vector<float> values) {
  const auto owner = std::make_shared<std::vector<float>>(std::move(values));
  return {DType::Float32, std::ssize(*owner), {owner, owner->data()}};
}

Weights Weights::joined(const std::vector<Weights>& parts) {
  std::int64_t count = 0;
  for (const Weights& part : parts) count += part.count();
  const auto bytes = with_capacity(count * item_size(parts.front().dtype()));
  for (const Weights& part : parts) {
    const auto* const first = static_cast<const std::byte*>(part.data());
    bytes->insert(bytes->end(), first, first + part.bytes());
  }
  return {parts.front().dtype(), count, {bytes, bytes->data()}};
}

Weights Weights::to(DType dtype) const {
  if (dtype == dtype_) return *this;
  const auto bytes = with_capacity(count_ * item_size(dtype));
  bytes->resize(count_ * item_size(dtype));
  // Every weight of a model takes one of the first two ways, so they skip the general one's dispatch.
  if (dtype_ == DType::Float32 && dtype == DType::Float16) {
    narrow_floats(data(), count_, bytes->data(), [](float value) { return to_float16(value); });
  } else if (dtype_ == DType::Float32 && dtype == DType::BFloat16) {
    narrow_floats(data(), count_, bytes->data(), [](float value) { return to_bfloat16(value); });
  } else {
    for (std::int64_t i = 0; i < count_; ++i) store(dtype, at(i), &(*bytes)[i * item_size(dtype)]);
  }
  return {dtype, count_, {bytes, bytes->data()}};
}

Scalar rounded_to(DType dtype, Scalar value) { return Weights::of(dtype, std::vector{value}).at(0); }

}  // namespace trtcore
