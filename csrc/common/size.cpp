#include "common/size.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <ostream>
#include <utility>

#include "common/errors.h"

namespace trtcore {
namespace {

// A size that overflows is Unsupported while compiling, and an InputError in a call.
template <class Failure = Unsupported>
std::int64_t plus(std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) throw Failure("a size does not fit in 64 bits");
  return sum;
}

template <class Failure = Unsupported>
std::int64_t times(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) throw Failure("a size does not fit in 64 bits");
  return product;
}

template <class Failure = Unsupported>
std::int64_t floor_quotient(std::int64_t a, std::int64_t b) {
  if (b == 0) throw InputError("these input sizes make the model divide a size by zero");
  if (b == -1) return times<Failure>(a, b);
  return a / b - ((a % b != 0 && (a < 0) != (b < 0)) ? 1 : 0);
}

// Bounds multiply up quickly, so they saturate far below the point of overflow.
std::int64_t saturated(long double value) {
  constexpr long double kLimit = 1LL << 61;
  return static_cast<std::int64_t>(std::clamp(value, -kLimit, kLimit));
}

template <class Combine>
Interval over_corners(Interval a, Interval b, Combine combine) {
  const auto at = [&](std::int64_t x, std::int64_t y) {
    return saturated(combine(static_cast<long double>(x), static_cast<long double>(y)));
  };
  const auto [low, high] = std::minmax({at(a.low, b.low), at(a.low, b.high), at(a.high, b.low), at(a.high, b.high)});
  return {low, high};
}

Interval atom_bounds(const Size::Atom& atom, const SymbolRanges& ranges) {
  if (atom.kind == Size::Kind::Symbol) return ranges.at(atom.text);
  const Interval a = atom.operands[0].bounds(ranges);
  const Interval b = atom.operands[1].bounds(ranges);
  if (atom.kind == Size::Kind::Min) return {std::min(a.low, b.low), std::min(a.high, b.high)};
  if (atom.kind == Size::Kind::Max) return {std::max(a.low, b.low), std::max(a.high, b.high)};
  if (b.low <= 0 && b.high >= 0) return over_corners(a, {b.low < 0 ? -1 : 0, 1}, std::multiplies<>());
  return over_corners(a, b, [](long double x, long double y) { return std::floor(x / y); });
}

std::int64_t atom_value(const Size::Atom& atom, const SymbolValues& values) {
  if (atom.kind == Size::Kind::Symbol) {
    const auto found = values.find(atom.text);
    if (found == values.end()) throw LoadError("no input gives the size '", atom.text, "'");
    return found->second;
  }
  const std::int64_t a = atom.operands[0].evaluate(values);
  const std::int64_t b = atom.operands[1].evaluate(values);
  if (atom.kind == Size::Kind::FloorDiv) return floor_quotient<InputError>(a, b);
  return atom.kind == Size::Kind::Min ? std::min(a, b) : std::max(a, b);
}

bool factors_before(const Size::Term& a, const Size::Term& b) {
  return std::ranges::lexicographical_compare(a.factors, b.factors, {}, &Size::Atom::text, &Size::Atom::text);
}

std::string call(std::string_view function, const std::string& a, const std::string& b) {
  return std::string(function) + "(" + a + "," + b + ")";
}

// The quotient by a symbol that is a factor of the one term of `a`, as a view with a size of -1 gives.
std::optional<Size> exact_quotient(const Size& a, const Size& b) {
  if (a.offset() != 0 || a.terms().size() != 1 || b.known()) return std::nullopt;
  Size quotient = a.terms().front().coefficient;
  bool divided = false;
  for (const auto& factor : a.terms().front().factors) {
    if (factor->kind != Size::Kind::Symbol) return std::nullopt;
    const Size symbol = Size::symbol(factor->text);
    if (symbol != b || std::exchange(divided, true)) quotient = quotient * symbol;
  }
  return divided ? std::optional(quotient) : std::nullopt;
}

}  // namespace

Size Size::atom(Kind kind, std::string text, std::vector<Size> operands) {
  Size result;
  result.add({1, {std::make_shared<const Atom>(Atom{kind, std::move(text), std::move(operands)})}});
  return result;
}

Size Size::symbol(std::string name) { return atom(Kind::Symbol, std::move(name), {}); }

void Size::add(Term term) {
  if (term.coefficient == 0) return;
  const auto place = std::ranges::lower_bound(terms_, term, factors_before);
  if (place == terms_.end() || factors_before(term, *place)) {
    terms_.insert(place, std::move(term));
    return;
  }
  place->coefficient = plus(place->coefficient, term.coefficient);
  if (place->coefficient == 0) terms_.erase(place);
}

std::int64_t Size::value() const {
  require(known(), "a size that must be fixed changes from call to call");
  return offset_;
}

std::int64_t Size::evaluate(const SymbolValues& values) const {
  std::int64_t sum = offset_;
  for (const Term& term : terms_) {
    std::int64_t product = term.coefficient;
    for (const auto& factor : term.factors) product = times<InputError>(product, atom_value(*factor, values));
    sum = plus<InputError>(sum, product);
  }
  return sum;
}

Interval Size::bounds(const SymbolRanges& ranges) const {
  Interval sum{offset_, offset_};
  for (const Term& term : terms_) {
    Interval product{term.coefficient, term.coefficient};
    for (const auto& factor : term.factors) {
      product = over_corners(product, atom_bounds(*factor, ranges), std::multiplies<>());
    }
    sum = over_corners(sum, product, std::plus<>());
  }
  return sum;
}

std::set<std::string> Size::symbols() const {
  std::set<std::string> names;
  for (const Term& term : terms_) {
    for (const auto& factor : term.factors) {
      if (factor->kind == Kind::Symbol) names.insert(factor->text);
      for (const Size& operand : factor->operands) names.merge(operand.symbols());
    }
  }
  return names;
}

std::string Size::str() const {
  std::string sum = offset_ != 0 || known() ? std::to_string(offset_) : "";
  for (const Term& term : terms_) {
    std::string product = term.coefficient == 1 ? "" : std::to_string(term.coefficient);
    for (const auto& factor : term.factors) {
      product = product.empty() ? factor->text : call("mul", product, factor->text);
    }
    sum = sum.empty() ? product : call("add", product, sum);
  }
  return sum;
}

bool operator==(const Size& a, const Size& b) {
  return a.offset_ == b.offset_ && std::ranges::equal(a.terms_, b.terms_, [](const Size::Term& x, const Size::Term& y) {
           return x.coefficient == y.coefficient && !factors_before(x, y) && !factors_before(y, x);
         });
}

Size operator+(const Size& a, const Size& b) {
  Size sum = a;
  sum.offset_ = plus(a.offset_, b.offset_);
  for (const Size::Term& term : b.terms_) sum.add(term);
  return sum;
}

Size operator*(const Size& a, const Size& b) {
  Size product(times(a.offset_, b.offset_));
  for (const Size::Term& y : b.terms_) product.add({times(a.offset_, y.coefficient), y.factors});
  for (const Size::Term& x : a.terms_) {
    product.add({times(x.coefficient, b.offset_), x.factors});
    for (const Size::Term& y : b.terms_) {
      Size::Term term{times(x.coefficient, y.coefficient), {}};
      std::ranges::merge(x.factors, y.factors, std::back_inserter(term.factors), {}, &Size::Atom::text,
                         &Size::Atom::text);
      product.add(std::move(term));
    }
  }
  return product;
}

Size floor_div(const Size& a, const Size& b) {
  if (const auto exact = exact_quotient(a, b)) return *exact;
  if (!b.known()) return Size::atom(Size::Kind::FloorDiv, call("div", a.str(), b.str()), {a, b});
  if (b.offset_ == -1) return -a;
  // Whole multiples of the divisor leave the division, which makes equal quotients look alike.
  Size whole(floor_quotient(a.offset_, b.offset_));
  const std::int64_t left = a.offset_ % b.offset_;
  Size rest(left != 0 && (left < 0) != (b.offset_ < 0) ? left + b.offset_ : left);
  for (const Size::Term& term : a.terms_) {
    if (term.coefficient % b.offset_ == 0) {
      whole.add({term.coefficient / b.offset_, term.factors});
    } else {
      rest.add(term);
    }
  }
  if (rest.known()) return whole;
  return whole + Size::atom(Size::Kind::FloorDiv, call("div", rest.str(), b.str()), {rest, b});
}

Size min(const Size& a, const Size& b) {
  if (a.known() && b.known()) return std::min(a.offset_, b.offset_);
  if (const Size gap = a - b; gap.known()) return gap.offset_ < 0 ? a : b;
  return Size::atom(Size::Kind::Min, call("min", a.str(), b.str()), {a, b});
}

Size max(const Size& a, const Size& b) {
  if (a.known() && b.known()) return std::max(a.offset_, b.offset_);
  if (const Size gap = a - b; gap.known()) return gap.offset_ > 0 ? a : b;
  return Size::atom(Size::Kind::Max, call("max", a.str(), b.str()), {a, b});
}

Size operator-(const Size& a) { return a * -1; }

Size operator-(const Size& a, const Size& b) { return a + -b; }

Size mod(const Size& a, const Size& b) { return a - floor_div(a, b) * b; }

Size ceil_div(const Size& a, const Size& b) { return floor_div(a + b - 1, b); }

Size is_less(const Size& a, const Size& b) { return min(max(b - a, 0), 1); }

bool known(const Shape& shape) { return std::ranges::all_of(shape, &Size::known); }

Ints values(const Shape& shape) {
  Ints result;
  for (const Size& size : shape) result.push_back(size.value());
  return result;
}

Ints evaluate(const Shape& shape, const SymbolValues& symbols) {
  Ints result;
  result.reserve(shape.size());
  for (const Size& size : shape) result.push_back(size.evaluate(symbols));
  return result;
}

Shape to_shape(const Ints& sizes) { return {sizes.begin(), sizes.end()}; }

Size volume(const Shape& shape) {
  Size product = 1;
  for (const Size& size : shape) product = product * size;
  return product;
}

std::ostream& operator<<(std::ostream& out, const Size& size) { return out << size.str(); }

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (std::size_t axis = 0; axis < shape.size(); ++axis) out << (axis > 0 ? ", " : "") << shape[axis];
  return out << ']';
}

}  // namespace trtcore
