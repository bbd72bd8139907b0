#include "convert/families.h"

namespace trtcore::convert {

void add_indexing(Registry& /*registry*/) {}

}  // namespace trtcore::convert
