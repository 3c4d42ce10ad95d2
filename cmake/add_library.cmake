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

# Makes fulmen::<name> of the folders that follow. It is shared, since LibTorch takes fulmen's
# kernels only once in a process.
function(fulmen_add_shared_library name file)
  set(FULMEN_SHARED fulmen_${name})
  add_library(${FULMEN_SHARED} SHARED)
  add_library(fulmen::${name} ALIAS ${FULMEN_SHARED})
  set_target_properties(${FULMEN_SHARED} PROPERTIES
    EXPORT_NAME ${name} OUTPUT_NAME ${file} LINKER_LANGUAGE CXX
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}"
    INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)
  target_include_directories(${FULMEN_SHARED} INTERFACE
    "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
  target_link_libraries(${FULMEN_SHARED}
    PUBLIC fulmen::torch
    PRIVATE ${FULMEN_FMT} ${FULMEN_CUDA_LIBRARIES} OpenMP::OpenMP_CXX)
  # LibTorch keeps pointers into it, so it must stay when a plugin is unloaded.
  target_link_options(${FULMEN_SHARED} PRIVATE LINKER:-z,nodelete)
  if(FULMEN_CUDA)
    target_link_options(${FULMEN_SHARED} INTERFACE LINKER:--allow-shlib-undefined)
  endif()
  if(FULMEN_INSTALL)
    install(TARGETS ${FULMEN_SHARED} EXPORT fulmen)
  endif()
  foreach(folder IN LISTS ARGN)
    add_subdirectory(${folder})
  endforeach()
endfunction()

# Makes the current folder, with the subfolders named in FOLDERS, the archive fulmen_<folder>. All
# its sources are compiled, but for those under EXCLUDE. Its headers are reached as <fulmen/path.h>
# through an include directory of its own, so a folder that is not under USES cannot be included.
function(fulmen_add_library)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "" "FOLDERS;EXCLUDE;USES;PRIVATE")
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME name)
  file(RELATIVE_PATH folder "${PROJECT_SOURCE_DIR}" "${CMAKE_CURRENT_SOURCE_DIR}")
  list(TRANSFORM arg_FOLDERS APPEND /*)
  file(GLOB files CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" * ${arg_FOLDERS})
  list(FILTER files INCLUDE REGEX "\\.(cpp|h)$")
  list(REMOVE_ITEM files ${arg_EXCLUDE})

  set(include_dir "${CMAKE_CURRENT_BINARY_DIR}/include")
  foreach(header IN LISTS files)
    if(header MATCHES "\\.h$")
      file(CONFIGURE OUTPUT "${include_dir}/fulmen/${folder}/${header}"
        CONTENT "#include \"${CMAKE_CURRENT_SOURCE_DIR}/${header}\"\n" @ONLY)
      set_property(GLOBAL APPEND PROPERTY FULMEN_HEADERS ${folder}/${header})
    endif()
  endforeach()

  add_library(fulmen_${name} STATIC ${files})
  list(TRANSFORM arg_USES PREPEND fulmen_)
  target_include_directories(fulmen_${name} SYSTEM PRIVATE ${FULMEN_JSON_INCLUDES})
  target_include_directories(fulmen_${name} PUBLIC "${include_dir}")
  # The layout of LibTorch's RecordFunction depends on it, and LibTorch is built with it.
  target_compile_definitions(fulmen_${name} PRIVATE $<$<NOT:$<CONFIG:Release>>:NDEBUG>)
  target_link_libraries(fulmen_${name}
    PUBLIC ${arg_USES} fulmen::torch
    PRIVATE ${FULMEN_FMT} ${arg_PRIVATE})
  set_target_properties(fulmen_${name} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    UNITY_BUILD ${FULMEN_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 0)
  fulmen_enable_warnings(fulmen_${name})

  add_dependencies(${FULMEN_SHARED} fulmen_${name})
  target_sources(${FULMEN_SHARED} PRIVATE $<TARGET_OBJECTS:fulmen_${name}>)
  target_include_directories(${FULMEN_SHARED} INTERFACE "$<BUILD_INTERFACE:${include_dir}>")
  target_link_libraries(${FULMEN_SHARED} PRIVATE ${arg_PRIVATE})
endfunction()

# Compiles the source that needs CUDA, or else the one that says that it is missing. It is an object
# file of its own, so that the tests can link a simulated GPU in its place.
function(fulmen_add_cuda_source target with without)
  set(source ${without})
  if(FULMEN_CUDA)
    set(source ${with})
  endif()
  target_sources(${target} PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(${target} PRIVATE ${FULMEN_CUDA_LIBRARIES})
endfunction()
