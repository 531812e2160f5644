#include "cpu/update.h"
#include "common/adagrad.h"

namespace SPEED_TARGET {

SPEED_TORCH_FORMATS(SPEED_UPDATE, adagrad, Update, Adagrad)

}  // namespace SPEED_TARGET
