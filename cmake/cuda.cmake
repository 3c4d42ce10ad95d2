# What FULMEN_CUDA adds: LibTorch's CUDA libraries, the toolkit, and NCCL's header.

# Machine code for Ampere and Hopper, and PTX, which the driver compiles for any card from Turing on.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90)
endif()
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

find_library(FULMEN_TORCH_CUDA torch_cuda PATHS "${torch_root}/lib" NO_DEFAULT_PATH)
if(NOT FULMEN_TORCH_CUDA)
  message(FATAL_ERROR "${torch_root} is a LibTorch without CUDA. Use a CUDA build, or FULMEN_CUDA=OFF.")
endif()
find_library(FULMEN_C10_CUDA c10_cuda PATHS "${torch_root}/lib" NO_DEFAULT_PATH REQUIRED)
# The layout of c10d's classes depends on NCCL's version, so the one beside LibTorch comes first.
find_path(FULMEN_NCCL_INCLUDE nccl.h
  HINTS "${torch_root}/../nvidia/nccl/include" "${torch_root}/include" ${CUDAToolkit_INCLUDE_DIRS}
  NO_CMAKE_PATH REQUIRED)

add_library(fulmen_cuda INTERFACE)
target_compile_definitions(fulmen_cuda INTERFACE FULMEN_CUDA)
target_include_directories(fulmen_cuda SYSTEM INTERFACE
  "${FULMEN_NCCL_INCLUDE}" ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(fulmen_cuda INTERFACE
  "${FULMEN_TORCH_CUDA}" "${FULMEN_C10_CUDA}" CUDA::cudart ${CMAKE_DL_LIBS})
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
set(FULMEN_CUDA_LIBRARIES fulmen_cuda)
