find_package(Threads REQUIRED)
# at::parallel_for is a template, and runs on one thread unless its caller is built with OpenMP.
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(ZLIB REQUIRED)
find_package(Iconv REQUIRED)
find_package(yaml-cpp REQUIRED)
if(NOT TARGET yaml-cpp::yaml-cpp) # Before 0.8 the target has no namespace.
  add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
endif()

# LibTorch is found where its own package file lies, but that file is not run: in a CUDA build,
# such as PyPI's wheel, it demands a CUDA toolkit even of a program that uses only the CPU.
find_path(Torch_DIR TorchConfig.cmake
  PATHS ${CMAKE_PREFIX_PATH} ${Torch_ROOT} ${CMAKE_SYSTEM_PREFIX_PATH} ENV CMAKE_PREFIX_PATH
  PATH_SUFFIXES share/cmake/Torch Torch
  NO_DEFAULT_PATH)
if(NOT Torch_DIR)
  message(FATAL_ERROR "LibTorch was not found. Pass -DCMAKE_PREFIX_PATH=<LibTorch's folder>. For "
    "PyPI's torch, that is: python -c 'import torch; print(torch.utils.cmake_prefix_path)'")
endif()

block(PROPAGATE FULMEN_TORCH_VERSION)
  include("${Torch_DIR}/TorchConfigVersion.cmake")
  set(FULMEN_TORCH_VERSION ${PACKAGE_VERSION})
endblock()
if(FULMEN_TORCH_VERSION VERSION_LESS 2.10)
  message(FATAL_ERROR "${Torch_DIR} is LibTorch ${FULMEN_TORCH_VERSION}; fulmen needs 2.10 to 2.14.")
elseif(FULMEN_TORCH_VERSION VERSION_GREATER_EQUAL 2.15)
  message(WARNING "LibTorch ${FULMEN_TORCH_VERSION} is untested; fulmen supports 2.10 to 2.14.")
endif()

get_filename_component(torch_root "${Torch_DIR}/../../.." ABSOLUTE)
add_library(fulmen_torch INTERFACE)
target_compile_features(fulmen_torch INTERFACE cxx_std_20)
if(TARGET torch) # The enclosing project has run find_package(Torch) itself.
  target_link_libraries(fulmen_torch INTERFACE torch)
else()
  target_include_directories(fulmen_torch SYSTEM INTERFACE
    "${torch_root}/include" "${torch_root}/include/torch/csrc/api/include")
  foreach(name torch_cpu c10)
    find_library(library_${name} ${name} PATHS "${torch_root}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
    target_link_libraries(fulmen_torch INTERFACE "${library_${name}}")
  endforeach()
endif()

# A wheel carries fmt headers of its own, which hide the installed ones and match no library.
if(EXISTS "${torch_root}/include/fmt" AND NOT EXISTS "${torch_root}/lib/cmake/fmt")
  set(FULMEN_FMT fmt::fmt-header-only)
else()
  set(FULMEN_FMT fmt::fmt)
endif()
