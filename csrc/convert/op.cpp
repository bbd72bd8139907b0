#include "convert/op.h"

#include <algorithm>
#include <array>

namespace trtcore::convert {
namespace {

using graph::Argument;
using graph::ValueRef;

template <class T>
const T& as(const Argument& argument, const std::string& name) {
  const T* value = std::get_if<T>(&argument.value);
  require(value != nullptr, "the argument '", name, "' has a form that does not convert");
  return *value;
}

std::optional<Scalar> as_number(const Argument& argument) {
  if (const auto* flag = std::get_if<bool>(&argument.value)) return *flag;
  if (const auto* real = std::get_if<double>(&argument.value)) return *real;
  if (const auto* size = std::get_if<Size>(&argument.value); size != nullptr && size->known()) return size->value();
  return std::nullopt;
}

double as_real(const Argument& argument, const std::string& name) {
  if (const auto number = as_number(argument)) return number->real();
  throw Unsupported("the argument '", name, "' must be the same number in every call");
}

int as_axis(const Argument& argument, const std::string& name, int rank) {
  const std::int64_t axis = as<Size>(argument, name).value();
  return static_cast<int>(axis < 0 ? axis + std::max(rank, 1) : axis);
}

int category(DType dtype) { return is_float(dtype) ? 2 : static_cast<int>(dtype != DType::Bool); }

DType promote(DType a, DType b) {
  const auto [narrow, wide] = std::minmax(a, b);
  if (narrow == DType::UInt8 && wide == DType::Int8) return DType::Int16;
  if (narrow == DType::Float16 && wide == DType::BFloat16) return DType::Float32;
  return wide;
}

}  // namespace

DType carrier(DType dtype) { return dtype == DType::UInt8 || dtype == DType::Int8 ? DType::Int32 : dtype; }

DType math_dtype(DType dtype) { return is_half(dtype) ? DType::Float32 : carrier(dtype); }

Tensor convert_dtype(const Tensor& x, DType dtype) {
  Tensor carried = cast(x, carrier(dtype));
  if (carrier(dtype) == dtype || x.dtype == DType::Bool) return carried;
  if (const auto weights = x.builder->weights(carried)) {
    return x.builder->constant(weights->to(dtype).to(carrier(dtype)), values(x.shape));
  }
  const Tensor from_zero = dtype == DType::Int8 ? carried + 128 : carried;
  return carried - elementwise("FLOOR_DIV", from_zero, like(carried, 256)) * 256;
}

DType Op::dtype(int output) const { return graph_.values[node_.outputs.at(output)].dtype; }

const Shape& Op::shape(int output) const { return graph_.values[node_.outputs.at(output)].shape; }

bool Op::wants(int output) const { return output < output_count() && use_counts_[node_.outputs[output]] > 0; }

const Argument& Op::peek(const std::string& name) const {
  static const Argument none;
  const Argument* argument = node_.argument(name);
  return argument != nullptr ? *argument : none;
}

const Argument& Op::read(const std::string& name) {
  read_.insert(name);
  return peek(name);
}

Argument::List Op::list(const std::string& name) {
  const Argument& argument = read(name);
  if (const auto* items = std::get_if<Argument::List>(&argument.value)) return *items;
  return has(name) ? Argument::List{argument} : Argument::List{};
}

bool Op::has(const std::string& name) const { return !std::holds_alternative<std::monostate>(peek(name).value); }

bool Op::is_tensor(const std::string& name) const { return std::holds_alternative<ValueRef>(peek(name).value); }

DType Op::dtype_of(const std::string& name) const { return graph_.values[as<ValueRef>(peek(name), name).id].dtype; }

DType Op::promoted(std::initializer_list<std::string> names) const {
  // Tensors with axes, tensors without, then numbers: a later tier counts only with a higher category.
  std::array tiers{DType::Bool, DType::Bool, DType::Bool};
  for (const std::string& name : names) {
    const auto& value = peek(name).value;
    if (const auto* ref = std::get_if<ValueRef>(&value)) {
      const graph::Value& tensor = graph_.values[ref->id];
      DType& tier = tensor.shape.empty() ? tiers[1] : tiers[0];
      tier = promote(tier, tensor.dtype);
    } else if (std::holds_alternative<double>(value)) {
      tiers[2] = DType::Float32;
    } else if (std::holds_alternative<Size>(value)) {
      tiers[2] = promote(tiers[2], DType::Int64);
    }
  }
  DType result = DType::Bool;
  for (const DType tier : tiers) {
    if (category(tier) > category(result)) result = tier;
  }
  return result;
}

Tensor Op::tensor(const std::string& name) { return has(name) ? lookup_(as<ValueRef>(read(name), name).id) : Tensor{}; }

Tensor Op::operand(const std::string& name, DType dtype) {
  if (!has(name)) return {};
  if (is_tensor(name)) return dtype_of(name) == dtype ? tensor(name) : convert_dtype(tensor(name), dtype);
  if (const auto value = number(name)) return builder_.scalar(carrier(dtype), rounded_to(dtype, *value));
  return convert_dtype(builder_.size(size(name)), dtype);
}

const Weights& Op::weights(const std::string& name) {
  const auto& constant = graph_.values[as<ValueRef>(read(name), name).id].constant;
  if (!constant) throw Unsupported("the argument '", name, "' must be a constant");
  return *constant;
}

std::vector<Tensor> Op::tensors(const std::string& name) {
  std::vector<Tensor> result;
  for (const Argument& item : list(name)) {
    const bool none = std::holds_alternative<std::monostate>(item.value);
    result.push_back(none ? Tensor{} : lookup_(as<ValueRef>(item, name).id));
  }
  return result;
}

std::optional<Scalar> Op::number(const std::string& name) {
  const auto value = as_number(peek(name));
  if (value) read(name);
  return value;
}

bool Op::flag(const std::string& name) { return has(name) && real(name) != 0; }

Size Op::size(const std::string& name) { return as<Size>(read(name), name); }

double Op::real(const std::string& name) { return as_real(read(name), name); }

std::string Op::string(const std::string& name) { return as<std::string>(read(name), name); }

Shape Op::sizes(const std::string& name) {
  Shape result;
  for (const Argument& item : list(name)) result.push_back(as<Size>(item, name));
  return result;
}

std::vector<double> Op::reals(const std::string& name) {
  std::vector<double> result;
  for (const Argument& item : list(name)) result.push_back(as_real(item, name));
  return result;
}

Ints Op::integers(const std::string& name, std::size_t count) {
  Ints result = values(sizes(name));
  if (result.size() == 1) result.resize(count, result.front());
  require(result.size() == count, "the argument '", name, "' needs ", count, " values");
  return result;
}

int Op::axis(const std::string& name, int rank) { return as_axis(read(name), name, rank); }

Axes Op::axes(const std::string& name, int rank) {
  Axes result;
  for (const Argument& item : list(name)) result.push_back(as_axis(item, name, rank));
  return result;
}

void Op::ignore(std::initializer_list<std::string> names) { read_.insert(names); }

void Op::require_all_read() const {
  for (const auto& [name, argument] : node_.arguments) {
    require(!has(name) || read_.contains(name), "the argument '", name, "' is not supported");
  }
}

void Registry::add(std::initializer_list<std::string> overloads, const Converter& converter) {
  for (const std::string& overload : overloads) {
    if (!converters_.emplace("aten." + overload, converter).second) {
      throw std::logic_error("aten." + overload + " has two converters");
    }
  }
}

}  // namespace trtcore::convert
