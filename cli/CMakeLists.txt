fulmen_add_room(cli
  SOURCES app.cpp arguments.cpp builtins.cpp commands.cpp compare.cpp comparison.cpp config.cpp
          heap.cpp help.cpp loss_chart.cpp memory_guard.cpp overrides.cpp tensor_memory.cpp yaml.cpp
          yaml_writer.cpp
  USES callbacks models
  PRIVATE yaml-cpp::yaml-cpp)
add_library(fulmen::fulmen ALIAS fulmen_cli)

add_executable(fulmen_program main.cpp)
target_link_libraries(fulmen_program PRIVATE fulmen::fulmen)
set_target_properties(fulmen_program PROPERTIES
  OUTPUT_NAME fulmen RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
fulmen_enable_warnings(fulmen_program)

file(CONFIGURE OUTPUT "${CMAKE_CURRENT_BINARY_DIR}/include/fulmen/fulmen.h"
  CONTENT "#include <fulmen/cli/fulmen.h>\n")
