target_sources(ddp_core PRIVATE select.c cpu/tasks.c cpu/scalar.c cpu/update.c)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(ddp_core PRIVATE
    cpu/x86_64/avx2.c cpu/x86_64/avx512.c cpu/x86_64/float_mode.c cpu/x86_64/sets.c)
  # Only these files may use instructions that a CPU can lack; sets.c checks for the same ones.
  # A CPU that has those either has PREFETCHW or ignores it.
  set_source_files_properties(cpu/x86_64/avx2.c TARGET_DIRECTORY ddp_core
    PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c;-mprfchw")
  set_source_files_properties(cpu/x86_64/avx512.c TARGET_DIRECTORY ddp_core
    PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mprfchw")
  # These checks would make the unrolled loops take minutes to compile. The tests hold their results
  # to those of scalar.c, which has every check.
  if(DDP_SANITIZE MATCHES undefined)
    set_property(SOURCE cpu/x86_64/avx2.c cpu/x86_64/avx512.c TARGET_DIRECTORY ddp_core APPEND
      PROPERTY COMPILE_OPTIONS -fno-sanitize=undefined -fno-sanitize-address-use-after-scope)
    # The two are one text, so the addresses of one are enough.
    set_property(SOURCE cpu/x86_64/avx2.c TARGET_DIRECTORY ddp_core APPEND
      PROPERTY COMPILE_OPTIONS -fno-sanitize=address)
  endif()
  # Likewise. A race on a buffer also shows in the scalar rest of a pass, and in its copies.
  if(DDP_SANITIZE MATCHES thread)
    set_property(SOURCE cpu/x86_64/avx2.c cpu/x86_64/avx512.c TARGET_DIRECTORY ddp_core APPEND
      PROPERTY COMPILE_OPTIONS -fno-sanitize=thread)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(ddp_core PRIVATE cpu/arm64/float_mode.c cpu/arm64/neon.c cpu/arm64/sets.c)
else()
  message(FATAL_ERROR "libddp runs on x86-64 and arm64, not on ${CMAKE_SYSTEM_PROCESSOR}.")
endif()
