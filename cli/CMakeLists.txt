fulmen_add_library(EXCLUDE main.cpp USES callbacks exported images models report yaml
  PRIVATE ${CMAKE_DL_LIBS})

# The files of `fulmen init`, and the version, become part of the library.
file(GLOB starter_files CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/starter" starter/*)
foreach(name IN LISTS starter_files)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS starter/${name})
  file(READ starter/${name} text)
  string(APPEND STARTER_FILES "    {\"${name}\", R\"file(${text})file\"},\n")
endforeach()
configure_file(build_facts.h.in facts/build_facts.h @ONLY)
target_include_directories(fulmen_cli PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/facts")

add_executable(fulmen_program main.cpp)
add_executable(fulmen::program ALIAS fulmen_program)
target_link_libraries(fulmen_program PRIVATE fulmen::fulmen)
set_target_properties(fulmen_program PROPERTIES
  OUTPUT_NAME fulmen EXPORT_NAME program
  INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}" INSTALL_RPATH_USE_LINK_PATH ON
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
fulmen_enable_warnings(fulmen_program)

set(umbrella "${CMAKE_CURRENT_BINARY_DIR}/include/fulmen/fulmen.h")
file(CONFIGURE OUTPUT "${umbrella}" CONTENT "#include <fulmen/cli/fulmen.h>\n")
if(FULMEN_INSTALL)
  install(TARGETS fulmen_program EXPORT fulmen)
  install(FILES "${umbrella}" DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/fulmen")
endif()
