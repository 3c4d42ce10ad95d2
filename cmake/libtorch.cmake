# Defines fulmen::torch, and sets FULMEN_TORCH_ROOT and FULMEN_TORCH_VERSION. An installed fulmen
# runs this file too.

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

get_filename_component(FULMEN_TORCH_ROOT "${Torch_DIR}/../../.." ABSOLUTE)
add_library(fulmen::torch INTERFACE IMPORTED GLOBAL)
target_compile_features(fulmen::torch INTERFACE cxx_std_20)
if(TARGET torch) # The enclosing project has run find_package(Torch) itself.
  target_link_libraries(fulmen::torch INTERFACE torch)
else()
  target_include_directories(fulmen::torch SYSTEM INTERFACE
    "${FULMEN_TORCH_ROOT}/include" "${FULMEN_TORCH_ROOT}/include/torch/csrc/api/include")
  foreach(name torch_cpu c10)
    find_library(fulmen_library_${name} ${name} PATHS "${FULMEN_TORCH_ROOT}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
    target_link_libraries(fulmen::torch INTERFACE "${fulmen_library_${name}}")
  endforeach()
endif()

# conda-forge's LibTorch needs the standard library beside it, which is newer than most compilers'.
if(EXISTS "${FULMEN_TORCH_ROOT}/lib/libstdc++.so.6")
  target_link_libraries(fulmen::torch INTERFACE "${FULMEN_TORCH_ROOT}/lib/libstdc++.so.6")
endif()
