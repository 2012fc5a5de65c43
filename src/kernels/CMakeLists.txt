target_sources(ddp_core PRIVATE select.c cpu/reduce.c cpu/scalar.c)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(ddp_core PRIVATE cpu/x86_64/float_mode.c cpu/x86_64/sets.c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(ddp_core PRIVATE cpu/arm64/float_mode.c cpu/arm64/sets.c)
else()
  message(FATAL_ERROR "libddp runs on x86-64 and arm64, not on ${CMAKE_SYSTEM_PROCESSOR}.")
endif()
