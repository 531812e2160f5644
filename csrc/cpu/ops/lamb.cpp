#include "cpu/update.h"
#include "common/lamb.h"

namespace SPEED_TARGET {

SPEED_MASTER_FORMATS(SPEED_UPDATE, lamb, Update, Lamb)

}  // namespace SPEED_TARGET
