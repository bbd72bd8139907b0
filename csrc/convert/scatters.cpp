#include "convert/families.h"

namespace trtcore::convert {

void add_scatters(Registry& /*registry*/) {}

}  // namespace trtcore::convert
