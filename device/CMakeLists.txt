fulmen_add_room(device
  SOURCES index_check.cpp stats.cpp transfer.cpp
  USES core)
fulmen_add_cuda_source(device gpu_cuda.cpp gpu_absent.cpp)
