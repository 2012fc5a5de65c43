// The host build of libddp's kernels, which the double runs in their place.
#pragma once

#include "machine.h"

namespace cuda_double {

// Copies the kernel's argument, and gives the work that runs it.
using HostKernel = Work (*)(int device, unsigned blocks, unsigned threads, const void *argument);

// Null for an unknown name.
const HostKernel *find_host_kernel(const std::string &name);

} // namespace cuda_double
