add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wno-dangling-else;-O0>")

ddp_add_test(guest_test LIBRARIES layout_support
  SANITIZED "*Fork*/aab:*Ending*/abc:*Interrupt*/aab:Late*"
  SOURCES ending_test.cpp endurance_test.cpp fork_test.cpp limits_test.cpp signals_test.cpp)

ddp_add_test(campaign_test LIBRARIES layout_support SOURCES
  campaign_test.cpp fault.cpp network.cpp tally.cpp workload.cpp)

# The library's own objects, linked so that their calls to libc pass through failing_calls.c. Where
# that lets UCX hook libc, ThreadSanitizer crashes.
if(NOT DDP_SANITIZE MATCHES thread)
  ddp_add_test(create_test LIBRARIES ddp_core SANITIZED "*/Alone:*/OneHost:*/TwoHosts"
    SOURCES create_test.cpp failing_calls.c $<TARGET_OBJECTS:ddp_api>)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS failing_calls.c)
  file(STRINGS failing_calls.c wrappers REGEX "^WRAP[A-Z_]*\\(")
  list(TRANSFORM wrappers REPLACE "^WRAP[A-Z_]*\\(([a-z0-9_]+).*" "LINKER:--wrap=\\1")
  target_link_options(create_test PRIVATE ${wrappers} LINKER:--wrap=free)
endif()
