#include "cuda/loops.h"
#include "common/sgd.h"

using namespace gpu;
using Op = Update<Sgd, SPEED_VARIANT>;

#include "cuda/update.h"
