#include "cuda/loops.h"
#include "common/adamw.h"

using namespace gpu;
using Op = Update<Adam, SPEED_VARIANT>;

#include "cuda/update.h"
