# `cpack` in the build folder makes a tarball and, where dpkg is, a .deb of what is installed.

set(CPACK_GENERATOR TGZ)
find_program(DDP_DPKG_SHLIBDEPS dpkg-shlibdeps)
if(DDP_DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()

set(CPACK_PACKAGE_CONTACT "The libddp developers")
set(CPACK_PACKAGE_FILE_NAME libddp-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DESCRIPTION "The shared and static libraries, the header, and the launcher ddp.")
set(CPACK_STRIP_FILES ON)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libs)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libucx0 (>= 1.13)")
include(CPack)
