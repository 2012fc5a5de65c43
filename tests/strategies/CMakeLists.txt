ddp_add_test(strategies_test LIBRARIES layout_support SOURCES
  model.cpp sharded_refusals_test.cpp sharded_test.cpp
  servers.cpp servers_asynchronous_test.cpp servers_damage_test.cpp servers_failures_test.cpp
  servers_synchronous_test.cpp
  SANITIZED "-*NeverDeadlock*:*/a:*/aaaa:*/abc:*/abab:*/abcd:*/BytePs.*/aaa:*/BytePs.*/ab:*/ParameterServer.*:*MidPush*:*/TwoWays.*/aaa:*Paper*")
target_sources(strategies_test PRIVATE pipeline_test.cpp)
target_compile_options(strategies_test PRIVATE -Wno-dangling-else -O0)
