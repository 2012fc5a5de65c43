# What `cmake --install` lays out. Every path in it is relative, so the tree may be moved.
include(CMakePackageConfigHelpers)

if(SKBUILD)
  install(TARGETS ddp EXPORT ddp LIBRARY NAMELINK_SKIP INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  set(pc_library :libddp.so.${PROJECT_VERSION_MAJOR})
else()
  install(TARGETS ddp ddp_static EXPORT ddp INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  set(pc_library ddp)
endif()
install(TARGETS ddp_cli EXPORT ddp)
install(FILES include/ddp_abi.h TYPE INCLUDE)
if(NOT SKBUILD)
  install(FILES src/cli/ddp.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
  install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/libddp RENAME copyright)
endif()

# find_package(ddp)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/ddp)
install(EXPORT ddp NAMESPACE ddp:: FILE ddp-targets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(ddp-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/ddp-config.cmake ${PROJECT_BINARY_DIR}/ddp-config-version.cmake
  DESTINATION ${package_folder})

# pkg-config ddp
file(RELATIVE_PATH pc_includedir ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/ddp.pc.in ddp.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/ddp.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
