#include "kernels/cpu/set.h"

const kernel_set kernel_sets[] = {{.name = "scalar"}, {.name = NULL}};
