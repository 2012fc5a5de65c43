ddp_add_test(core_test LIBRARIES ddp SOURCES
  arguments_test.cpp buckets_test.cpp collectives_test.cpp failure_test.cpp guest_test.cpp
  container_test.cpp waiting_test.cpp work_test.cpp)
# GoogleTest's macros hide an else, and GCC 12 misreads an inlined vector's destructor.
target_compile_options(core_test PRIVATE -Wno-dangling-else -Wno-free-nonheap-object)

# Sanitizers would multiply the one's memory, and have their own malloc in place of the other's.
if(NOT DDP_SANITIZE)
  ddp_add_test(large_test LIBRARIES ddp SOURCES large_test.cpp)
  ddp_add_test(allocation_test LIBRARIES ddp SOURCES allocation_test.cpp)
endif()
