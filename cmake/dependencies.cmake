include("${CMAKE_CURRENT_LIST_DIR}/libraries.cmake")
# Only our own sources include these. As part of a target, they would be asked of every user too.
find_package(nlohmann_json 3.10 REQUIRED)
get_target_property(FULMEN_JSON_INCLUDES nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
find_path(FULMEN_PCRE2_INCLUDES pcre2.h REQUIRED)

# A wheel carries fmt headers of its own, which hide the installed ones and match no library.
if(EXISTS "${FULMEN_TORCH_ROOT}/include/fmt" AND NOT EXISTS "${FULMEN_TORCH_ROOT}/lib/cmake/fmt")
  set(FULMEN_FMT fmt::fmt-header-only)
else()
  set(FULMEN_FMT fmt::fmt)
endif()

if(FULMEN_CUDA)
  # Machine code for Ampere and Hopper, and PTX, which the driver compiles for any card from Turing on.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90)
  endif()
  enable_language(CUDA)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  include("${CMAKE_CURRENT_LIST_DIR}/cuda.cmake")
  set(FULMEN_CUDA_LIBRARIES fulmen::cuda)
elseif(EXISTS "${FULMEN_TORCH_ROOT}/lib/libtorch_cuda.so")
  message(STATUS "This LibTorch has CUDA. To train on GPUs, pass -DFULMEN_CUDA=ON.")
endif()
