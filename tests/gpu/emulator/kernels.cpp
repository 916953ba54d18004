#include "kernels/float8/casts.cu"
#include "kernels/optim/adam.cu"
#include "kernels/optim/measure.cu"
