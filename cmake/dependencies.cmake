find_package(Threads REQUIRED)
# at::parallel_for is a template, and runs on one thread unless its caller is built with OpenMP.
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(fmt 9 REQUIRED)
if(FULMEN_TRAINER)
  include("${CMAKE_CURRENT_LIST_DIR}/trainer_dependencies.cmake")
endif()
include("${CMAKE_CURRENT_LIST_DIR}/libtorch.cmake")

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
