fulmen_add_library(EXCLUDE cuda_kernels_absent.cpp USES precision)
fulmen_add_cuda_source(fulmen_optim cuda_kernels.cu cuda_kernels_absent.cpp)
fulmen_has_kernels(fulmen_optim off)

if(FULMEN_CUDA)
  # Without contraction, the rules give the bits that they give on a CPU. The standard is a flag
  # because CMake 3.25.1 does not know that nvcc has it.
  target_compile_options(fulmen_optim PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--fmad=false;--expt-relaxed-constexpr>")
endif()
