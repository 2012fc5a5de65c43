ddp_add_test(core_test LIBRARIES ddp SANITIZED "-Ranks/Collectives.*/3:Ranks/Collectives.*/4" SOURCES
  arguments_test.cpp buckets_test.cpp collectives_test.cpp failure_test.cpp guest_test.cpp
  container_test.cpp sampler_test.cpp waiting_test.cpp work_test.cpp)
# GoogleTest's macros hide an else, and GCC 12 misreads an inlined vector's destructor.
target_compile_options(core_test PRIVATE -Wno-dangling-else -Wno-free-nonheap-object -O1)

# Sanitizers would multiply the one's memory, and have their own malloc in place of the other's.
if(NOT DDP_SANITIZE)
  ddp_add_test(large_test LIBRARIES ddp SOURCES large_test.cpp)
  ddp_add_test(allocation_test LIBRARIES ddp SOURCES allocation_test.cpp)
endif()

# The oracle, and ranks on simulated hosts.
add_library(layout_support STATIC layouts.cpp streams.cpp trial.cpp)
target_link_libraries(layout_support PUBLIC test_support ddp)

# Under sanitizers each test keeps one host and a mix of hosts, and the operations each algorithm.
string(JOIN ":" further_layouts
  */aaaaaaaa */ab_* */abcd */abcde* */abbcde_* */aabb_* */aabbc_latency */aaabbb* */abbb_* */abcab_* */abcbab_*
  *Operations*/aaaaa *Operations*/aabb *LostRanks*/abc *Groups*/ab *Mismatch*/ab *Traffic*/aabb
  *AThousandCycles*/aabb)
ddp_add_test(layouts_test LIBRARIES layout_support SANITIZED "-${further_layouts}" SOURCES
  buckets_across_hosts_test.cpp derived_test.cpp groups_test.cpp lost_ranks_test.cpp
  messages_test.cpp mismatch_test.cpp numbers_test.cpp operations_test.cpp refusals_test.cpp
  resources_test.cpp)
# Optimising these takes longer than it saves: the heavy loops are in layout_support.
target_compile_options(layouts_test PRIVATE -Wno-dangling-else -O0)

ddp_add_test(recovery_test LIBRARIES layout_support SANITIZED "-*/abcde" SOURCES
  drift_test.cpp insight_test.cpp shrink_test.cpp watch_test.cpp)
target_compile_options(recovery_test PRIVATE -Wno-dangling-else -O0)

ddp_add_test(ballot_test LIBRARIES ddp_core SOURCES ballot_test.cpp ballots.c)
target_compile_options(ballot_test PRIVATE -Wno-missing-field-initializers)

if(NOT DDP_SANITIZE)
  ddp_add_test(allocation_across_hosts_test LIBRARIES layout_support SOURCES
    allocation_across_hosts_test.cpp)
endif()
