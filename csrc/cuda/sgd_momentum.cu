#include "cuda/loops.h"
#include "common/sgd.h"

using namespace gpu;
using Op = Update<SgdMomentum, SPEED_VARIANT>;

#include "cuda/update.h"
