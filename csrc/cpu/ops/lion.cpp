#include "cpu/update.h"
#include "common/lion.h"

namespace SPEED_TARGET {

SPEED_MASTER_FORMATS(SPEED_UPDATE, lion, Update, Lion)

}  // namespace SPEED_TARGET
