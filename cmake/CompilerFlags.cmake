set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_compile_definitions(_GNU_SOURCE)
add_compile_options(
  -Wall -Wextra -Wshadow
  "$<$<COMPILE_LANGUAGE:C>:-Wconversion;-Wno-sign-conversion;-Wmissing-prototypes;-Wvla>"
  # A fused multiply-add rounds once where the scalar reference rounds twice.
  -ffp-contract=off
  -fno-semantic-interposition)
if(DDP_WERROR)
  add_compile_options(-Werror)
endif()
if(DDP_SANITIZE)
  add_compile_options(-fsanitize=${DDP_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${DDP_SANITIZE})
endif()
