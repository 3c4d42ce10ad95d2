# `cmake --install`, the CPack archive, and find_package(fulmen) for both and for the build folder.
include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/fulmen")
install(TARGETS fulmen_program EXPORT fulmen)
install(FILES LICENSE README.md DESTINATION "${CMAKE_INSTALL_DOCDIR}")
install(DIRECTORY configs docs DESTINATION "${CMAKE_INSTALL_DOCDIR}" PATTERN distilgpt2 EXCLUDE)
install(EXPORT fulmen NAMESPACE fulmen:: FILE targets.cmake DESTINATION "${package_dir}")

set(staged "${PROJECT_BINARY_DIR}/package")
export(EXPORT fulmen NAMESPACE fulmen:: FILE "${staged}/targets.cmake")
configure_file(cmake/fulmen-config.cmake.in "${staged}/fulmen-config.cmake" @ONLY)
# A program that was written against one release works with every later one.
write_basic_package_version_file("${staged}/fulmen-config-version.cmake" COMPATIBILITY AnyNewerVersion)
set(package_files fulmen-config.cmake fulmen-config-version.cmake)
foreach(name cuda.cmake libraries.cmake libtorch.cmake)
  configure_file(cmake/${name} "${staged}/${name}" COPYONLY)
  list(APPEND package_files ${name})
endforeach()
list(TRANSFORM package_files PREPEND "${staged}/")
install(FILES ${package_files} DESTINATION "${package_dir}")

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME "fulmen-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR}")
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
