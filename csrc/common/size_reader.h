#pragma once

#include <string_view>

#include "common/size.h"

namespace trtcore {

// Reads the form that `Size::str` writes, and also mod(a,b). A short text can stand for a huge polynomial, so
// one reader does a bounded amount of work over all that it reads.
class SizeReader {
 public:
  // Throws LoadError for text that is malformed or past a limit.
  Size read(std::string_view source);

 private:
  Size next(std::string_view& rest, int depth);
  Size apply(std::string_view function, const Size& a, const Size& b);

  std::size_t spent_ = 0;
};

}  // namespace trtcore
