#include "common/dtype.h"

#include <algorithm>
#include <array>
#include <ostream>

namespace trtcore {
namespace {

struct Traits {
  std::string_view name;
  std::size_t item_size;
};

// In the order of the enumeration.
constexpr auto kTraits = std::to_array<Traits>({
    {"bool", 1},      {"uint8", 1},         {"int8", 1},        {"int16", 2},   {"int32", 4},
    {"int64", 8},     {"float16", 2},       {"bfloat16", 2},    {"float32", 4}, {"float64", 8},
    {"complex32", 4}, {"complex64", 8},     {"complex128", 16}, {"uint16", 2},  {"uint32", 4},
    {"uint64", 8},    {"float8_e4m3fn", 1}, {"float8_e5m2", 1}, {"other", 1},
});

}  // namespace

std::string_view name(DType dtype) { return kTraits.at(static_cast<std::size_t>(dtype)).name; }

DType parse_dtype(std::string_view name) {
  const auto* found = std::ranges::find(kTraits, name, &Traits::name);
  return found == kTraits.end() ? DType::Other : static_cast<DType>(found - kTraits.begin());
}

std::size_t item_size(DType dtype) { return kTraits.at(static_cast<std::size_t>(dtype)).item_size; }

bool is_float(DType dtype) { return dtype >= DType::Float16 && dtype <= DType::Float64; }

bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }

bool is_integer(DType dtype) { return dtype >= DType::UInt8 && dtype <= DType::Int64; }

bool fits_engine(DType dtype) { return dtype <= DType::Float32 && dtype != DType::Int16; }

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name(dtype); }

}  // namespace trtcore
