#include "convert/families.h"

namespace trtcore::convert {

void add_bitwise(Registry& /*registry*/) {}

}  // namespace trtcore::convert
