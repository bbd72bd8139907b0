#include "convert/families.h"

namespace trtcore::convert {

void add_sorting(Registry& /*registry*/) {}

}  // namespace trtcore::convert
