function(fulmen_enable_warnings target)
  # Options structs are meant to be initialized by naming only some of their fields.
  set(warnings -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion
    -Wnon-virtual-dtor -Woverloaded-virtual -Wno-missing-field-initializers)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
  set_target_properties(${target} PROPERTIES
    COMPILE_WARNING_AS_ERROR ${FULMEN_WARNINGS_AS_ERRORS} CXX_EXTENSIONS OFF)
endfunction()

# Lets the compiler turn the target's loops into vector code. With `contraction` off, it fuses no
# multiplication with an addition, and every instruction set gives the same bits.
function(fulmen_has_kernels target contraction)
  set(options -fno-math-errno -fno-trapping-math -ffp-contract=${contraction})
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${options}>")
  target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
endfunction()

# Makes the current folder the library fulmen_<room>. Its headers are reached as
# <fulmen/<room>/name.h> through an include directory of its own, so that including a room which
# is not listed under USES does not compile.
function(fulmen_add_room room)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES;PRIVATE")
  set(include_dir "${CMAKE_CURRENT_BINARY_DIR}/include")
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.h)
  list(FILTER headers EXCLUDE REGEX "^starter/")
  foreach(header IN LISTS headers)
    file(CONFIGURE OUTPUT "${include_dir}/fulmen/${room}/${header}"
      CONTENT "#include \"${CMAKE_CURRENT_SOURCE_DIR}/${header}\"\n" @ONLY)
  endforeach()

  add_library(fulmen_${room} STATIC ${arg_SOURCES})
  list(TRANSFORM arg_USES PREPEND fulmen_)
  target_include_directories(fulmen_${room} PUBLIC
    "$<BUILD_INTERFACE:${include_dir}>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
  target_link_libraries(fulmen_${room}
    PUBLIC ${arg_USES} fulmen::torch
    PRIVATE ${FULMEN_FMT} ${arg_PRIVATE})
  set_target_properties(fulmen_${room} PROPERTIES
    EXPORT_NAME detail_${room} POSITION_INDEPENDENT_CODE ON
    UNITY_BUILD ${FULMEN_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 0)
  fulmen_enable_warnings(fulmen_${room})
  if(FULMEN_INSTALL)
    install(TARGETS fulmen_${room} EXPORT fulmen)
    foreach(header IN LISTS headers)
      fulmen_install_header(${header} ${room}/${header})
    endforeach()
  endif()
endfunction()

# Adds the source that needs CUDA, or else the one that says that it is missing. It is an object file
# of its own, so that the tests can link a simulated GPU in its place.
function(fulmen_add_cuda_source room with without)
  set(source ${without})
  if(FULMEN_CUDA)
    set(source ${with})
  endif()
  target_sources(fulmen_${room} PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(fulmen_${room} PRIVATE ${FULMEN_CUDA_LIBRARIES})
endfunction()

function(fulmen_install_header file include_path)
  cmake_path(GET include_path PARENT_PATH folder)
  install(FILES "${file}" DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/fulmen/${folder}")
endfunction()

# Makes <fulmen/ALIAS> another name for <fulmen/HEADER>. A public header keeps its include path
# wherever its code moves.
function(fulmen_alias_header alias header)
  set(file "${CMAKE_CURRENT_BINARY_DIR}/include/fulmen/${alias}")
  file(CONFIGURE OUTPUT "${file}" CONTENT "#include <fulmen/${header}>\n")
  if(FULMEN_INSTALL)
    fulmen_install_header("${file}" ${alias})
  endif()
endfunction()
