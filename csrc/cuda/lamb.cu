#include "cuda/loops.h"
#include "common/lamb.h"

using namespace gpu;
using Op = Update<Lamb, SPEED_VARIANT>;

#include "cuda/update.h"
