#include "cuda/loops.h"
#include "common/adagrad.h"

using namespace gpu;
using Op = Update<Adagrad, SPEED_VARIANT>;

#include "cuda/update.h"
