# Defines fulmen::cuda: LibTorch's CUDA libraries, the toolkit, and NCCL's header.
find_package(CUDAToolkit REQUIRED)

find_library(FULMEN_TORCH_CUDA torch_cuda PATHS "${FULMEN_TORCH_ROOT}/lib" NO_DEFAULT_PATH)
if(NOT FULMEN_TORCH_CUDA)
  message(FATAL_ERROR "${FULMEN_TORCH_ROOT} is a LibTorch without CUDA. Use a CUDA build, or FULMEN_CUDA=OFF.")
endif()
find_library(FULMEN_C10_CUDA c10_cuda PATHS "${FULMEN_TORCH_ROOT}/lib" NO_DEFAULT_PATH REQUIRED)
# The layout of c10d's classes depends on NCCL's version, so the one beside LibTorch comes first.
find_path(FULMEN_NCCL_INCLUDE nccl.h
  HINTS "${FULMEN_TORCH_ROOT}/../nvidia/nccl/include" "${FULMEN_TORCH_ROOT}/include" ${CUDAToolkit_INCLUDE_DIRS}
  NO_CMAKE_PATH REQUIRED)

add_library(fulmen::cuda INTERFACE IMPORTED GLOBAL)
target_compile_definitions(fulmen::cuda INTERFACE FULMEN_CUDA)
target_include_directories(fulmen::cuda SYSTEM INTERFACE
  "${FULMEN_NCCL_INCLUDE}" ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(fulmen::cuda INTERFACE
  "${FULMEN_TORCH_CUDA}" "${FULMEN_C10_CUDA}" CUDA::cudart ${CMAKE_DL_LIBS})
# The linker may find the toolkit's older NCCL or cuBLAS, where at run time LibTorch finds its own.
target_link_options(fulmen::cuda INTERFACE LINKER:--allow-shlib-undefined)
