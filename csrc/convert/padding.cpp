#include "convert/families.h"

namespace trtcore::convert {

void add_padding(Registry& /*registry*/) {}

}  // namespace trtcore::convert
