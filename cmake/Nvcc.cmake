# Finds the CUDA Toolkit's compiler, and chooses what it compiles for.

set(DDP_CUDA_KERNELS AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO if nvcc is found")
set(DDP_CUDA_ARCHITECTURES "" CACHE STRING "Such as 80;90. Default: each family from sm_80 on")

# The folders where pip put NVIDIA's wheels, also in an isolated build's environment.
function(ddp_nvidia_wheel_folders result)
  find_program(python NAMES ${Python_EXECUTABLE} python3 NO_CACHE)
  set(found "")
  if(python)
    execute_process(COMMAND ${python} -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
      OUTPUT_VARIABLE found ERROR_QUIET)
  endif()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# Gives the version of DDP_NVCC, or 0 and `nvcc_complaint` if it cannot even preprocess.
function(ddp_try_nvcc result)
  set(probe ${PROJECT_BINARY_DIR}/nvcc_probe.cu)
  file(WRITE ${probe} "version __CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10\n")
  execute_process(COMMAND ${DDP_NVCC} -E ${probe}
    OUTPUT_VARIABLE expanded ERROR_VARIABLE complaint RESULT_VARIABLE failure)
  set(version 0)
  if(NOT failure AND expanded MATCHES "\nversion ([0-9 *+]+)")
    math(EXPR version "${CMAKE_MATCH_1}")
  endif()
  set(${result} ${version} PARENT_SCOPE)
  set(nvcc_complaint "${complaint}" PARENT_SCOPE)
endfunction()

# Sets `nvcc`, or clears it, and `nvcc_version`, such as 13000.
function(ddp_find_nvcc)
  set(nvcc "" PARENT_SCOPE)
  # Sanitizers do not see into kernels, and nvcc would pick the wrong host compiler's headers.
  if(NOT DDP_CUDA_KERNELS OR (DDP_CUDA_KERNELS STREQUAL "AUTO" AND
                              (DDP_SANITIZE OR DDP_BUILD_FUZZERS OR CMAKE_CROSSCOMPILING)))
    return()
  endif()
  find_program(DDP_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin)
  if(NOT DDP_NVCC)
    ddp_nvidia_wheel_folders(wheels)
    find_program(DDP_NVCC nvcc PATHS /usr/local/cuda ${wheels} PATH_SUFFIXES bin cu13/bin)
  endif()
  set(problem "Found no nvcc on PATH, under CUDA_HOME or among NVIDIA's wheels.")
  if(DDP_NVCC)
    ddp_try_nvcc(version)
    if(version GREATER_EQUAL 12000)
      message(STATUS "CUDA kernels: built with ${DDP_NVCC}")
      set(nvcc ${DDP_NVCC} PARENT_SCOPE)
      set(nvcc_version ${version} PARENT_SCOPE)
      return()
    endif()
    set(problem "${DDP_NVCC} is older than CUDA 12.0, or does not accept this g++. ${nvcc_complaint}")
  endif()
  if(NOT DDP_CUDA_KERNELS STREQUAL "AUTO")
    message(FATAL_ERROR "${problem} Install the CUDA Toolkit, or set DDP_CUDA_KERNELS=OFF.")
  endif()
  message(STATUS "CUDA kernels: none. ${problem}")
endfunction()

# Sets `cuda_targets`, such as "sm_80 sm_90 compute_90". Code for sm_X0 runs on every sm_XY, and
# the driver compiles the PTX for later families.
function(ddp_choose_cuda_targets)
  set(numbers ${DDP_CUDA_ARCHITECTURES})
  if(NOT numbers)
    execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known)
    string(REGEX MATCHALL "[0-9]+" numbers "${known}")
    list(FILTER numbers INCLUDE REGEX "^([89]|[1-9][0-9])0$")
  endif()
  list(REMOVE_DUPLICATES numbers)
  list(SORT numbers COMPARE NATURAL)
  list(GET numbers -1 newest)
  list(JOIN numbers " sm_" joined)
  set(cuda_targets "sm_${joined} compute_${newest}" PARENT_SCOPE)
endfunction()
