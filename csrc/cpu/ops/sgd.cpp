#include "cpu/update.h"
#include "common/sgd.h"

namespace SPEED_TARGET {

SPEED_TORCH_FORMATS(SPEED_UPDATE, sgd, Update, Sgd)

}  // namespace SPEED_TARGET
