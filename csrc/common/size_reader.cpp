#include "common/size_reader.h"

#include <charconv>

#include "common/errors.h"

namespace trtcore {
namespace {

constexpr int kDeepest = 2000;
constexpr std::size_t kMostTerms = 1024;
constexpr std::size_t kMostWork = std::size_t{1} << 27;

// About the bytes of its text.
std::size_t weight(const Size& size) {
  constexpr std::size_t kAroundFactor = 16;
  std::size_t total = kAroundFactor;
  for (const Size::Term& term : size.terms()) {
    for (const auto& factor : term.factors) total += factor->text.size() + kAroundFactor;
  }
  return total;
}

void expect(std::string_view& rest, char wanted) {
  if (!rest.starts_with(wanted)) throw LoadError("a size expression lacks '", wanted, "' before '", rest, "'");
  rest.remove_prefix(1);
}

}  // namespace

Size SizeReader::read(std::string_view source) {
  try {
    Size result = next(source, 0);
    if (!source.empty()) throw LoadError("a size expression ends in '", source, "'");
    return result;
  } catch (const Unsupported& overflow) {
    throw LoadError(overflow.message());
  }
}

Size SizeReader::next(std::string_view& rest, int depth) {
  if (depth > kDeepest) throw LoadError("a size expression is nested more than ", kDeepest, " deep");
  const std::string_view word = rest.substr(0, rest.find_first_of("(),"));
  if (word.empty()) throw LoadError("a size expression is malformed");
  rest.remove_prefix(word.size());
  if (!rest.starts_with('(')) {
    std::int64_t number = 0;
    const auto [end, error] = std::from_chars(word.begin(), word.end(), number);
    return error == std::errc() && end == word.end() ? Size(number) : Size::symbol(std::string(word));
  }
  expect(rest, '(');
  const Size a = next(rest, depth + 1);
  expect(rest, ',');
  const Size b = next(rest, depth + 1);
  expect(rest, ')');
  return apply(word, a, b);
}

Size SizeReader::apply(std::string_view function, const Size& a, const Size& b) {
  const std::size_t left = a.terms().size();
  const std::size_t right = b.terms().size();
  const bool multiplies = function == "mul" || function == "mod";
  spent_ += (left + right + 1) * (weight(a) + weight(b));
  if (spent_ > kMostWork || left + right + (multiplies ? left * right : 0) > kMostTerms) {
    throw LoadError("the size expressions are too large");
  }
  if ((function == "div" || function == "mod") && b == 0) throw LoadError("a size expression divides by zero");
  if (function == "add") return a + b;
  if (function == "mul") return a * b;
  if (function == "div") return floor_div(a, b);
  if (function == "mod") return mod(a, b);
  if (function == "min") return min(a, b);
  if (function == "max") return max(a, b);
  throw LoadError("a size expression uses the unknown function '", function, "'");
}

}  // namespace trtcore
