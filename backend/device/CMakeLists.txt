fulmen_add_library(EXCLUDE gpu_cuda.cpp gpu_absent.cpp USES core)
fulmen_add_cuda_source(fulmen_device gpu_cuda.cpp gpu_absent.cpp)
