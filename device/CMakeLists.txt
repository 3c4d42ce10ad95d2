if(FULMEN_CUDA)
  set(gpu_source gpu_cuda.cpp)
else()
  set(gpu_source gpu_absent.cpp)
endif()
fulmen_add_room(device
  SOURCES ${gpu_source} stats.cpp transfer.cpp
  USES core
  PRIVATE ${FULMEN_CUDA_LIBRARIES})
