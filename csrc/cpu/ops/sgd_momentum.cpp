#include "cpu/update.h"
#include "common/sgd.h"

namespace SPEED_TARGET {

SPEED_TORCH_FORMATS(SPEED_UPDATE, sgd_momentum, Update, SgdMomentum)

}  // namespace SPEED_TARGET
