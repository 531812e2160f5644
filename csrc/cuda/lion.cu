#include "cuda/loops.h"
#include "common/lion.h"

using namespace gpu;
using Op = Update<Lion, SPEED_VARIANT>;

#include "cuda/update.h"
