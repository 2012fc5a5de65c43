target_sources(ddp_core PRIVATE device.c driver.c memory.c module.c passes.c stream.c)

include(${PROJECT_SOURCE_DIR}/cmake/Nvcc.cmake)
ddp_find_nvcc()
if(NOT nvcc)
  set_target_properties(ddp_core PROPERTIES NVCC_VERSION 0)
  target_sources(ddp_core PRIVATE fatbin.c)
  return()
endif()

# nvcc is called directly, and not as a CMake language, because nothing of CUDA is linked.
ddp_choose_cuda_targets()
set_target_properties(ddp_core PROPERTIES NVCC_VERSION ${nvcc_version} CUDA_TARGETS "${cuda_targets}")
set(fatbin ${PROJECT_BINARY_DIR}/kernels.fatbin)
set(compile ${CMAKE_COMMAND} -DNVCC=${nvcc} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=${fatbin}
  "-DTARGETS=${cuda_targets}" -DWERROR=${DDP_WERROR} "-DCACHE_FOLDER=$ENV{DDP_FATBIN_CACHE}"
  -P ${CMAKE_CURRENT_SOURCE_DIR}/compile.cmake)
add_custom_command(OUTPUT ${fatbin} ${fatbin}.log COMMAND ${compile} VERBATIM
  DEPENDS compile.cmake kernels.cu threads.h elements.h launch.h ../rules.h ../transform.h
          ../reduce.h ${PROJECT_SOURCE_DIR}/include/ddp_abi.h
  COMMENT "Compiling the CUDA kernels for ${cuda_targets}")
add_custom_target(ddp_fatbin DEPENDS ${fatbin})

# A target of its own, so that the rest of the library need not wait for nvcc.
add_library(ddp_embedded OBJECT fatbin.c)
add_dependencies(ddp_embedded ddp_fatbin)
set_source_files_properties(fatbin.c PROPERTIES OBJECT_DEPENDS ${fatbin})
target_include_directories(ddp_embedded PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(ddp_embedded PRIVATE FATBIN_PATH="${fatbin}"
  FATBIN_TOOLKIT_VERSION=${nvcc_version} FATBIN_TARGETS="${cuda_targets}")
set_target_properties(ddp_embedded PROPERTIES C_COMPILER_LAUNCHER "") # a cache cannot see .incbin
target_sources(ddp_core PRIVATE $<TARGET_OBJECTS:ddp_embedded>)
