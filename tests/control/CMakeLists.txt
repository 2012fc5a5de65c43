ddp_add_test(control_test
  SOURCES address_and_store_test.cpp hosts_test.cpp joining.cpp launcher_test.cpp pretend.cpp
          token_test.cpp ways_test.cpp wire_test.cpp
  LIBRARIES ddp_core)
# For pretend.cpp.
target_link_options(control_test PRIVATE
  LINKER:--wrap=bind,--wrap=connect,--wrap=getaddrinfo,--wrap=getsockopt,--wrap=sendmsg)
target_compile_options(control_test PRIVATE -O0)
