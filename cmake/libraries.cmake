# What fulmen links with. An installed fulmen runs this file too.
find_package(Threads REQUIRED)
# at::parallel_for is a template, and runs on one thread unless its caller is built with OpenMP.
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(fmt 9 REQUIRED)
find_package(ZLIB REQUIRED)
find_package(ICU REQUIRED COMPONENTS uc)
# Not every distribution installs PCRE2's CMake package.
find_library(FULMEN_PCRE2_LIBRARY pcre2-8 REQUIRED)
if(NOT TARGET fulmen::pcre2)
  add_library(fulmen::pcre2 UNKNOWN IMPORTED)
  set_target_properties(fulmen::pcre2 PROPERTIES IMPORTED_LOCATION "${FULMEN_PCRE2_LIBRARY}")
endif()
find_package(yaml-cpp REQUIRED)
if(NOT TARGET yaml-cpp::yaml-cpp) # Before 0.8 the target has no namespace.
  add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
endif()

include("${CMAKE_CURRENT_LIST_DIR}/libtorch.cmake")
