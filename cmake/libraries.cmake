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

# Only a oneDNN that lies beside LibTorch is sure to share its OpenMP threads. PyPI's has none.
find_library(FULMEN_ONEDNN_LIBRARY dnnl PATHS "${FULMEN_TORCH_ROOT}/lib" NO_DEFAULT_PATH)
if(FULMEN_ONEDNN_LIBRARY AND NOT TARGET fulmen::onednn)
  add_library(fulmen::onednn SHARED IMPORTED)
  set_target_properties(fulmen::onednn PROPERTIES IMPORTED_LOCATION "${FULMEN_ONEDNN_LIBRARY}")
endif()
