# libddp.a is one object in which only the header's functions are global. An archive of the plain
# objects would show inner names, such as gpu_free, which could clash with a program's own.

separate_arguments(merge_flags UNIX_COMMAND "${CMAKE_C_FLAGS}")
if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
  # With link-time optimisation the result would be bytecode, in which objcopy hides nothing.
  list(APPEND merge_flags -flinker-output=nolto-rel)
elseif(CMAKE_C_COMPILER_TARGET)
  list(APPEND merge_flags --target=${CMAKE_C_COMPILER_TARGET})
endif()

set(merged ${CMAKE_CURRENT_BINARY_DIR}/ddp.o)
add_custom_command(OUTPUT ${merged}
  COMMAND ${CMAKE_C_COMPILER} ${merge_flags} -r -nostdlib -o ${merged}
          $<TARGET_OBJECTS:ddp_api> $<TARGET_FILE:ddp_core>
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=ddp_* ${merged}
  DEPENDS ddp_api ddp_core $<TARGET_OBJECTS:ddp_api>
  COMMENT "Merging the objects of the static library"
  COMMAND_EXPAND_LISTS VERBATIM)

add_library(ddp_static STATIC ${merged})
add_library(ddp::static ALIAS ddp_static)
set_target_properties(ddp_static PROPERTIES OUTPUT_NAME ddp EXPORT_NAME static LINKER_LANGUAGE C
  ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
target_include_directories(ddp_static INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# By name, so that a project that has not enabled C need not find Threads.
target_link_libraries(ddp_static INTERFACE pthread ${CMAKE_DL_LIBS})
target_link_options(ddp_static INTERFACE LINKER:-z,nodelete)
