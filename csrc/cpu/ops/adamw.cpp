#include "cpu/update.h"
#include "common/adamw.h"

namespace SPEED_TARGET {

SPEED_TORCH_FORMATS(SPEED_UPDATE, adamw, Update, Adam)

}  // namespace SPEED_TARGET
