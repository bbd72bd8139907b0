#include "convert/families.h"

namespace trtcore::convert {

void add_resampling(Registry& /*registry*/) {}

}  // namespace trtcore::convert
