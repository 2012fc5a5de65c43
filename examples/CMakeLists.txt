if(NOT TARGET ddp)
  return()
endif()

add_executable(spirals spirals.c)
target_link_libraries(spirals PRIVATE ddp m)
