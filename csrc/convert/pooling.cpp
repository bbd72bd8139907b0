#include "convert/families.h"

namespace trtcore::convert {

void add_pooling(Registry& /*registry*/) {}

}  // namespace trtcore::convert
