# Run by the build: compiles kernels.cu into OUTPUT, and keeps ptxas's report in OUTPUT.log.
# With a CACHE_FOLDER, builds of the same sources share one compilation.
cmake_minimum_required(VERSION 3.22)

# --fmad=false: a fused multiply-add rounds once where the CPU reference rounds twice.
set(flags --fatbin -std=c++17 --fmad=false --threads 0 -Xptxas=-v -Xfatbin=-compress-all)
if(WERROR)
  set(strictness -Werror=all-warnings)
endif()
separate_arguments(TARGETS)
foreach(target IN LISTS TARGETS)
  string(REGEX MATCH "[0-9]+" number ${target})
  list(APPEND flags -gencode=arch=compute_${number},code=${target})
endforeach()

if(CACHE_FOLDER)
  execute_process(COMMAND ${NVCC} --version OUTPUT_VARIABLE inputs)
  file(GLOB sources ${ROOT}/include/*.h ${ROOT}/src/kernels/*.h ${CMAKE_CURRENT_LIST_DIR}/*.h
    ${CMAKE_CURRENT_LIST_DIR}/*.cu)
  foreach(source IN LISTS sources)
    file(SHA256 ${source} digest)
    string(APPEND inputs ${digest})
  endforeach()
  string(SHA256 key "${inputs}${flags}")
  set(cached ${CACHE_FOLDER}/${key}.fatbin)
  file(MAKE_DIRECTORY ${CACHE_FOLDER})
  file(LOCK ${cached}.lock)
  if(EXISTS ${cached}.log)
    file(COPY_FILE ${cached} ${OUTPUT})
    file(COPY_FILE ${cached}.log ${OUTPUT}.log)
    return()
  endif()
endif()

execute_process(
  COMMAND ${NVCC} ${flags} ${strictness} -I${ROOT}/include -I${ROOT}/src -o ${OUTPUT}
          ${CMAKE_CURRENT_LIST_DIR}/kernels.cu
  OUTPUT_VARIABLE report ERROR_VARIABLE report RESULT_VARIABLE result)
if(NOT result EQUAL 0)
  message(NOTICE "${report}")
  message(FATAL_ERROR "${NVCC} cannot compile the CUDA kernels. Choose another with "
    "-DDDP_NVCC=PATH, or build without kernels with -DDDP_CUDA_KERNELS=OFF.")
endif()
file(WRITE ${OUTPUT}.log "${report}")
if(CACHE_FOLDER)
  file(COPY_FILE ${OUTPUT} ${cached})
  file(COPY_FILE ${OUTPUT}.log ${cached}.log)
endif()
