#pragma once

#include <cstdint>
#include <iosfwd>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

namespace trtcore {

// A closed range of integers.
struct Interval {
  std::int64_t low;
  std::int64_t high;

  bool operator==(const Interval&) const = default;
};

using SymbolValues = std::map<std::string, std::int64_t>;
using SymbolRanges = std::map<std::string, Interval>;

// An integer that is known now or computed from symbols at run time. It is kept as a canonical polynomial,
// so sizes that compare equal are equal in every call. Sizes that compare unequal may still coincide.
class Size {
 public:
  enum class Kind : std::uint8_t { Symbol, FloorDiv, Min, Max };
  // A symbol, or an operation on two sizes that a polynomial cannot express.
  struct Atom {
    Kind kind;
    std::string text;
    std::vector<Size> operands;
  };
  // A coefficient times a product of atoms.
  struct Term {
    std::int64_t coefficient;
    std::vector<std::shared_ptr<const Atom>> factors;
  };

  Size(std::int64_t value = 0) : offset_(value) {}  // NOLINT(google-explicit-constructor)
  static Size symbol(std::string name);

  // Whether the value needs no symbols.
  bool known() const { return terms_.empty(); }
  // The known value; Unsupported if it varies between calls.
  std::int64_t value() const;
  // The value in one call.
  std::int64_t evaluate(const SymbolValues& values) const;
  // A range that holds the value in every call. It may be wider than necessary.
  Interval bounds(const SymbolRanges& ranges) const;
  // The symbols that the value depends on.
  std::set<std::string> symbols() const;
  // Such as "add(mul(2,s0),1)".
  std::string str() const;

  // The value is the offset plus the sum of the terms.
  std::int64_t offset() const { return offset_; }
  const std::vector<Term>& terms() const { return terms_; }

  friend bool operator==(const Size& a, const Size& b);
  friend Size operator+(const Size& a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);
  friend Size floor_div(const Size& a, const Size& b);
  friend Size min(const Size& a, const Size& b);
  friend Size max(const Size& a, const Size& b);

 private:
  static Size atom(Kind kind, std::string text, std::vector<Size> operands);
  void add(Term term);

  std::int64_t offset_;
  std::vector<Term> terms_;
};

Size operator-(const Size& a);
Size operator-(const Size& a, const Size& b);
// The remainder with the divisor's sign, as in Python.
Size mod(const Size& a, const Size& b);
// The quotient rounded up, for a positive divisor.
Size ceil_div(const Size& a, const Size& b);
// 1 where a < b, else 0.
Size is_less(const Size& a, const Size& b);

using Shape = std::vector<Size>;
using Ints = std::vector<std::int64_t>;

// Whether every size is known.
bool known(const Shape& shape);
// The known sizes; Unsupported if one varies between calls.
Ints values(const Shape& shape);
// The sizes in one call.
Ints evaluate(const Shape& shape, const SymbolValues& symbols);
Shape to_shape(const Ints& sizes);
// The number of elements.
Size volume(const Shape& shape);

std::ostream& operator<<(std::ostream& out, const Size& size);
std::ostream& operator<<(std::ostream& out, const Shape& shape);

}  // namespace trtcore
