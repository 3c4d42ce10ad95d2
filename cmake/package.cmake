# `cmake --install`, the CPack archive, and find_package(fulmen) for both and for the build folder.
include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/fulmen")
install(FILES LICENSE DESTINATION "${CMAKE_INSTALL_DOCDIR}")
install(EXPORT fulmen NAMESPACE fulmen:: FILE targets.cmake DESTINATION "${package_dir}")

file(STRINGS cmake/public_headers.txt public REGEX "^[^#]")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cmake/public_headers.txt)
get_property(built GLOBAL PROPERTY FULMEN_HEADERS)
install(CODE "include([[${PROJECT_SOURCE_DIR}/cmake/install_headers.cmake]])
  fulmen_install_headers([[${PROJECT_SOURCE_DIR}]] [[${PROJECT_BINARY_DIR}/headers]]
    [[${CMAKE_INSTALL_INCLUDEDIR}]] [[${public}]] [[${built}]])")

set(staged "${PROJECT_BINARY_DIR}/package")
export(EXPORT fulmen NAMESPACE fulmen:: FILE "${staged}/targets.cmake")
configure_file(cmake/fulmen-config.cmake.in "${staged}/fulmen-config.cmake" @ONLY)
write_basic_package_version_file("${staged}/fulmen-config-version.cmake" COMPATIBILITY SameMajorVersion)
configure_file(cmake/libtorch.cmake "${staged}/libtorch.cmake" COPYONLY)
# For find_package and `fulmen init`. A package for other machines leaves it out.
file(CONFIGURE OUTPUT "${staged}/built-with.txt" @ONLY
  CONTENT "@FULMEN_TORCH_ROOT@\n@CMAKE_COMMAND@\n@CMAKE_CXX_COMPILER@\n")
set(package_files fulmen-config.cmake fulmen-config-version.cmake libtorch.cmake built-with.txt)
list(TRANSFORM package_files PREPEND "${staged}/")
install(FILES ${package_files} DESTINATION "${package_dir}")

if(PROJECT_IS_TOP_LEVEL)
  install(FILES README.md CHANGELOG.md DESTINATION "${CMAKE_INSTALL_DOCDIR}")
  install(DIRECTORY configs docs examples DESTINATION "${CMAKE_INSTALL_DOCDIR}" PATTERN distilgpt2 EXCLUDE)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME "fulmen-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR}")
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
