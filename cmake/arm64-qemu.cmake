# Cross-compiles for arm64 Linux with Debian's toolchain, and runs the tests under qemu-user.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)

# The emulator needs the folder whose lib/ holds arm64's C library. The compiler knows it.
execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=libc.so.6
  OUTPUT_VARIABLE arm64_libc OUTPUT_STRIP_TRAILING_WHITESPACE)
get_filename_component(arm64_prefix "${arm64_libc}/../.." ABSOLUTE)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L ${arm64_prefix})
