#include "convert/families.h"

namespace trtcore::convert {

void add_recurrent(Registry& /*registry*/) {}

}  // namespace trtcore::convert
